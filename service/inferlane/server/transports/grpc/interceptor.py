"""Checks a call's token and notes its trace headers, before its request is read."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

import grpc

from inferlane.server.api.access import HEADER, Scope
from inferlane.server.api.service import Service
from inferlane.server.observability.observing import note_headers
from inferlane.server.transports.grpc.status import Context, abort
from inferlane.server.transports.headers import header_value

Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any] | None"
Continuation: TypeAlias = Callable[[grpc.HandlerCallDetails], Awaitable[Handler]]

_V2 = "/inference.GRPCInferenceService/"
_PROBES = ("ServerLive", "ServerReady", "ModelReady")
_USES = (
    *("ModelInfer", "ModelStreamInfer", "RepositoryIndex"),
    *("ServerMetadata", "ModelMetadata", "ModelConfig", "ModelStatistics"),
)


class Interceptor(grpc.aio.ServerInterceptor):
    def __init__(self, service: Service) -> None:
        self._service = service

    async def intercept_service(
        self, continuation: Continuation, details: grpc.HandlerCallDetails
    ) -> Handler:
        access = self._service.access
        refusal = access.admit(_scope(details.method), _header(details, HEADER)) if access else None
        if refusal is None:
            if self._service.is_observed:
                note_headers(lambda name: _header(details, name))
            return await continuation(details)

        async def refuse(requests: object, context: Context) -> None:
            await abort(context, refusal)

        return grpc.stream_stream_rpc_method_handler(refuse)


def _header(details: grpc.HandlerCallDetails, name: str) -> str:
    metadata = details.invocation_metadata or ()
    return header_value(name, [str(value) for key, value in metadata if key == name])


def _scope(method: str) -> Scope:
    """A method of the protocol is a control call unless it is listed."""
    name = method.removeprefix(_V2)
    if name == method:
        return Scope.NONE if method.startswith("/grpc.health.v1.Health/") else Scope.USE
    return Scope.NONE if name in _PROBES else Scope.USE if name in _USES else Scope.CONTROL
