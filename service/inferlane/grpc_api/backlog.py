"""Tells `inferlane models` how long a queue is. The protocol's statistics have no such field."""

import contextlib
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from inferlane.core.errors import InferenceError
from inferlane.core.request import Catalog
from inferlane.grpc_api.status import Context
from inferlane_protocol.inference_pb2 import ModelStatisticsRequest

WAITING = "inferlane-waiting-requests"

_Handler: TypeAlias = Callable[[bytes, Context], Awaitable[bytes]]


def with_trailer(statistics: _Handler, catalog: Catalog) -> _Handler:
    async def handle(data: bytes, context: Context) -> bytes:
        answer = await statistics(data, context)
        asked = ModelStatisticsRequest.FromString(data)
        if asked.name and asked.version:
            with contextlib.suppress(InferenceError):
                waiting = catalog.find(asked.name, asked.version).backlog().requests
                context.set_trailing_metadata(((WAITING, str(waiting)),))
        return answer

    return handle
