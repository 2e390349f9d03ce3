"""Asks a server about its models, with the client's way of connecting."""

from collections.abc import Callable
from typing import Any

from inferlane.grpc_api.backlog import WAITING
from inferlane_client import InvalidRequest, Tls
from inferlane_client import _grpc_wire as wire
from inferlane_client._base import ModelBase
from inferlane_client._grpc_sync import GrpcTransport
from inferlane_protocol import inference_pb2 as pb
from inferlane_protocol.model_config_pb2 import ModelConfig


class Inquiry(ModelBase):
    """Each method raises RemoteError."""

    def __init__(self, url: str, timeout: float, token: str | None, tls: Tls | None) -> None:
        super().__init__(url, timeout, token, None, tls)
        if not self._endpoint.is_grpc:
            raise InvalidRequest(f"this command needs the server's gRPC port, got {url}")
        self._transport = GrpcTransport(self._endpoint)
        self._stub = self._transport._stub

    def index(self) -> list[pb.RepositoryIndexResponse.ModelIndex]:
        return list(self._call(self._stub.RepositoryIndex, pb.RepositoryIndexRequest()).models)

    def config(self, name: str, version: str) -> ModelConfig:
        asked = pb.ModelConfigRequest(name=name, version=version)
        config: ModelConfig = self._call(self._stub.ModelConfig, asked).config
        return config

    def metadata(self, name: str, version: str) -> pb.ModelMetadataResponse:
        asked = pb.ModelMetadataRequest(name=name, version=version)
        metadata: pb.ModelMetadataResponse = self._call(self._stub.ModelMetadata, asked)
        return metadata

    def statistics(self, name: str, version: str) -> tuple[pb.ModelStatistics, int | None]:
        """With the number of requests that wait, if the server tells."""
        asked = pb.ModelStatisticsRequest(name=name, version=version)
        answer, call = self._call(self._stub.ModelStatistics.with_call, asked)
        waiting = dict(call.trailing_metadata() or ()).get(WAITING)
        return answer.model_stats[0], None if waiting is None else int(waiting)

    def close(self) -> None:
        self._transport.close()

    def _call(self, method: Callable[..., Any], request: object) -> Any:
        with wire.own_errors():
            return method(request, **wire.call_options(self._options))
