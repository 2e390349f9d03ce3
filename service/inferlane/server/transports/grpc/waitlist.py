"""Keeps those of a stream's requests that wait for a model to be loaded on demand."""

import asyncio
import math
import time
from collections import deque
from typing import NamedTuple, TypeAlias

from inferlane.core.errors import InferenceError
from inferlane.core.request import Demand, OnReady, Request
from inferlane.server.repository.directory import Directory
from inferlane.server.repository.on_demand.line import timed_out

_Key: TypeAlias = tuple[str, int | str]  # a model and a sequence


class _Waiter(NamedTuple):
    demand: Demand
    on_ready: OnReady
    deadline: float


class Waitlist:
    """The stream is read on meanwhile, since its later requests may be what frees the room.

    The requests of one model and one sequence keep their order, and share the first one's turn.
    """

    def __init__(self, catalog: Directory) -> None:
        self._catalog = catalog
        self._queues: dict[_Key, deque[_Waiter]] = {}
        self._tasks: dict[_Key, asyncio.Task[None]] = {}

    def __bool__(self) -> bool:
        return bool(self._queues)

    def must_wait(self, name: str, request: Request) -> bool:
        key = (name, request.header.correlation_id)
        return key in self._queues or self._catalog.must_wait(name, Demand.of(request))

    def add(self, name: str, request: Request, on_ready: OnReady) -> None:
        if (key := (name, request.header.correlation_id)) not in self._queues:
            self._queues[key] = deque()
            self._tasks[key] = asyncio.create_task(self._serve(key, self._queues[key]))
        demand = Demand.of(request)
        deadline = time.monotonic() + (demand.timeout_us / 1e6 or math.inf)
        self._queues[key].append(_Waiter(demand, on_ready, deadline))

    def cancel(self) -> None:
        while self._queues:
            key, queue = self._queues.popitem()
            queue.clear()
            self._tasks.pop(key).cancel()

    async def _serve(self, key: _Key, queue: deque[_Waiter]) -> None:
        while queue:
            demand, _, deadline = queue[0]
            if demand.timeout_us:  # the time behind the others counts
                left = max(1, int((deadline - time.monotonic()) * 1e6))
                demand = demand._replace(timeout_us=min(left, demand.timeout_us))
            try:
                await self._catalog.bring_in(key[0], demand)
            except InferenceError as error:
                queue.popleft().on_ready(error.with_traceback(None))
            else:
                while queue:
                    _, on_ready, deadline = queue.popleft()
                    on_ready(timed_out(key[0]) if deadline < time.monotonic() else None)
        self._queues.pop(key, None)
        self._tasks.pop(key, None)
