"""The admin client's calls over gRPC."""

from collections.abc import Callable
from typing import TypeVar

from inferlane_client import _grpc_wire as wire
from inferlane_client._grpc_sync import GrpcTransport
from inferlane_client._messages import Options
from inferlane_protocol import inference_pb2 as pb
from inferlane_protocol.model_config_pb2 import ModelConfig

_T = TypeVar("_T")

# The protocol's statistics have no queue length, so inferlane sends it as a trailer.
_WAITING = "inferlane-waiting-requests"


class GrpcAdmin(GrpcTransport):
    def is_live(self, options: Options) -> bool:
        return _call(self._stub.ServerLive, pb.ServerLiveRequest(), options).live

    def is_ready(self, options: Options) -> bool:
        return _call(self._stub.ServerReady, pb.ServerReadyRequest(), options).ready

    def is_model_ready(self, name: str, version: str, options: Options) -> bool:
        request = pb.ModelReadyRequest(name=name, version=version)
        return _call(self._stub.ModelReady, request, options).ready

    def index(self, options: Options) -> pb.RepositoryIndexResponse:
        return _call(self._stub.RepositoryIndex, pb.RepositoryIndexRequest(), options)

    def config(self, name: str, version: str, options: Options) -> ModelConfig:
        request = pb.ModelConfigRequest(name=name, version=version)
        return _call(self._stub.ModelConfig, request, options).config

    def statistics(
        self, name: str, version: str, options: Options
    ) -> tuple[pb.ModelStatisticsResponse, int | None]:
        """With the number of queued requests, if the server reports it."""
        request = pb.ModelStatisticsRequest(name=name, version=version)
        response, call = _call(self._stub.ModelStatistics.with_call, request, options)
        trailers = dict(call.trailing_metadata() or ())
        return response, int(trailers[_WAITING]) if _WAITING in trailers else None

    def load(self, name: str, options: Options) -> None:
        request = pb.RepositoryModelLoadRequest(model_name=name)
        _call(self._stub.RepositoryModelLoad, request, options)

    def unload(self, name: str, options: Options) -> None:
        request = pb.RepositoryModelUnloadRequest(model_name=name)
        _call(self._stub.RepositoryModelUnload, request, options)


def _call(method: Callable[..., _T], request: object, options: Options) -> _T:
    with wire.translate_errors():
        return method(request, **wire.call_options(options))
