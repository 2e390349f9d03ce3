"""The standard gRPC health service: for the server (""), the service and each model by name."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from inferlane.grpc_api.status import Context
from inferlane.repository.repository import Repository

# A model's own `is_ready` announces no change, so watchers also ask this often.
_POLL_SECONDS = 1.0
# For a liveness probe, which must pass while models load or are down.
_LIVE = "inferlane.Live"


class Health:
    def __init__(self, repository: Repository, service: str) -> None:
        self._repository = repository
        self._whole_server = ("", service)

    async def Check(self, request: HealthCheckRequest, context: Context) -> HealthCheckResponse:
        response = await self._status(request.service)
        if response.status == HealthCheckResponse.SERVICE_UNKNOWN:
            details = f"no service or model is named {request.service[:200]!r}"
            await context.abort(grpc.StatusCode.NOT_FOUND, details)
        return response

    async def Watch(
        self, request: HealthCheckRequest, context: Context
    ) -> AsyncIterator[HealthCheckResponse]:
        last = None
        while True:
            change, closing = self._repository.next_change(), self._repository.closing
            if (response := await self._status(request.service)) != last:
                yield (last := response)
            if closing:  # an open call would hold the shutdown up
                return
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(change.wait(), _POLL_SECONDS)

    async def _status(self, name: str) -> HealthCheckResponse:
        repository = self._repository
        if name in self._whole_server:
            ready = await repository.is_ready()
        elif name == _LIVE:
            ready = True
        elif name in repository:
            ready = not repository.leaving and await repository.is_model_ready(name, "")
        else:
            return HealthCheckResponse(status=HealthCheckResponse.SERVICE_UNKNOWN)
        status = HealthCheckResponse.SERVING if ready else HealthCheckResponse.NOT_SERVING
        return HealthCheckResponse(status=status)
