"""The standard gRPC health service: for the server (""), the service and each model by name."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from inferlane.server.api.service import Service
from inferlane.server.transports.grpc.messages import decode
from inferlane.server.transports.grpc.status import Context

# A model's own `is_ready` announces no change, so watchers also ask this often.
_POLL_SECONDS = 1.0
# For a liveness probe, which must pass while models load or are down.
_LIVE = "inferlane.Live"


class Health:
    def __init__(self, service: Service, name: str) -> None:
        self._catalog = service.catalog
        self._control = service.control
        self._whole_server = ("", name)

    def handler(self, name: str) -> grpc.GenericRpcHandler:
        encode = HealthCheckResponse.SerializeToString
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Check": grpc.unary_unary_rpc_method_handler(self._check, None, encode),
            "Watch": grpc.unary_stream_rpc_method_handler(self._watch, None, encode),
        }
        return grpc.method_handlers_generic_handler(name, methods)

    async def _check(self, data: bytes, context: Context) -> HealthCheckResponse:
        request = await decode(HealthCheckRequest, data, context)
        response = await self._status(request.service)
        if response.status == HealthCheckResponse.SERVICE_UNKNOWN:
            details = f"no service or model is named {request.service[:200]!r}"
            await context.abort(grpc.StatusCode.NOT_FOUND, details)
        return response

    async def _watch(self, data: bytes, context: Context) -> AsyncIterator[HealthCheckResponse]:
        request = await decode(HealthCheckRequest, data, context)
        last = None
        while True:
            change, closing = self._catalog.next_change(), self._catalog.closing
            if (response := await self._status(request.service)) != last:
                yield (last := response)
            if closing:  # an open call would hold the shutdown up
                return
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(change.wait(), _POLL_SECONDS)

    async def _status(self, name: str) -> HealthCheckResponse:
        catalog = self._catalog
        if name in self._whole_server:
            ready = await catalog.is_ready()
        elif name == _LIVE:
            ready = await self._control.is_live()
        elif name in catalog:
            ready = not catalog.leaving and await catalog.is_model_ready(name, "")
        else:
            return HealthCheckResponse(status=HealthCheckResponse.SERVICE_UNKNOWN)
        status = HealthCheckResponse.SERVING if ready else HealthCheckResponse.NOT_SERVING
        return HealthCheckResponse(status=status)
