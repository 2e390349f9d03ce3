"""The admin client's calls over HTTP. Answers become the messages that gRPC would give."""

import json
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import quote

from google.protobuf import json_format
from google.protobuf.message import Message

from inferlane_client._errors import InvalidRequest
from inferlane_client._http_async import model_path
from inferlane_client._http_sync import HttpTransport
from inferlane_client._messages import Options
from inferlane_protocol import inference_pb2 as pb
from inferlane_protocol.model_config_pb2 import ModelConfig

_T = TypeVar("_T")
_M = TypeVar("_M", bound=Message)


class HttpAdmin(HttpTransport):
    def is_live(self, options: Options) -> bool:
        return self._probe("/health/live", options)

    def is_ready(self, options: Options) -> bool:
        return self._probe("/health/ready", options)

    def is_model_ready(self, name: str, version: str, options: Options) -> bool:
        return self._probe(f"{model_path(name, version)}/ready", options)

    def index(self, options: Options) -> pb.RepositoryIndexResponse:
        def read(body: bytes) -> pb.RepositoryIndexResponse:
            return _parse({"models": json.loads(body)}, pb.RepositoryIndexResponse())

        return self._call("/repository/index", options, read, b"{}")

    def config(self, name: str, version: str, options: Options) -> ModelConfig:
        return self._get(f"{model_path(name, version)}/config", options, ModelConfig())

    def statistics(
        self, name: str, version: str, options: Options
    ) -> tuple[pb.ModelStatisticsResponse, None]:
        """The second value is the number of queued requests, which HTTP does not report."""
        path = f"{model_path(name, version)}/stats"
        return self._get(path, options, pb.ModelStatisticsResponse()), None

    def load(self, name: str, options: Options) -> None:
        self._call(f"/repository/models/{quote(name, safe='')}/load", options, bytes, b"{}")

    def unload(self, name: str, options: Options) -> None:
        self._call(f"/repository/models/{quote(name, safe='')}/unload", options, bytes, b"{}")

    def _probe(self, path: str, options: Options) -> bool:
        try:
            self._call(path, options, bytes)
        except InvalidRequest:  # the protocol says "no" with status 400
            return False
        return True

    def _get(self, path: str, options: Options, message: _M) -> _M:
        return self._call(path, options, lambda body: _parse(json.loads(body), message))

    def _call(
        self, path: str, options: Options, read: Callable[[bytes], _T], body: bytes = b""
    ) -> _T:
        loop = self._running_loop()
        return loop.run(lambda: loop.transport.call(path, options, read, body))


def _parse(document: Any, message: _M) -> _M:
    try:
        return json_format.ParseDict(document, message, ignore_unknown_fields=True)
    except json_format.ParseError as error:
        raise ValueError(error) from None  # which the transport reports as a bad answer
