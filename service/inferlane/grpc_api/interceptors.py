"""What looks at a gRPC call before its request is read. Each is there only if it is needed."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

import grpc

from inferlane.api.access import HEADER, Access, Need
from inferlane.api.observing import note_headers
from inferlane.api.service import Service
from inferlane.grpc_api.status import Context, abort

Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any] | None"
Continuation: TypeAlias = Callable[[grpc.HandlerCallDetails], Awaitable[Handler]]

_V2 = "/inference.GRPCInferenceService/"
_PROBES = ("ServerLive", "ServerReady", "ModelReady")
_USES = (
    *("ModelInfer", "ModelStreamInfer", "RepositoryIndex"),
    *("ServerMetadata", "ModelMetadata", "ModelConfig", "ModelStatistics"),
)


def needed_by(service: Service) -> list[grpc.aio.ServerInterceptor]:
    guards = [_Guard(service.access)] if service.access else []
    return [*guards, *([_NoteHeaders()] if service.observer else [])]


class _NoteHeaders(grpc.aio.ServerInterceptor):
    async def intercept_service(
        self, continuation: Continuation, details: grpc.HandlerCallDetails
    ) -> Handler:
        note_headers(lambda name: _header(details, name))
        return await continuation(details)


class _Guard(grpc.aio.ServerInterceptor):
    def __init__(self, access: Access) -> None:
        self._access = access

    async def intercept_service(
        self, continuation: Continuation, details: grpc.HandlerCallDetails
    ) -> Handler:
        refusal = self._access.admit(_need(details.method), _header(details, HEADER))
        if refusal is None:
            return await continuation(details)

        async def refuse(requests: object, context: Context) -> None:
            await abort(context, refusal)

        return grpc.stream_stream_rpc_method_handler(refuse)


def _header(details: grpc.HandlerCallDetails, name: str) -> str:
    return next((str(value) for key, value in details.invocation_metadata or () if key == name), "")


def _need(method: str) -> Need:
    """A method of the protocol is a control call unless it is listed."""
    name = method.removeprefix(_V2)
    if name == method:
        return Need.NOTHING if method.startswith("/grpc.health.v1.Health/") else Need.USE
    return Need.NOTHING if name in _PROBES else Need.USE if name in _USES else Need.CONTROL
