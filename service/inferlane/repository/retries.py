"""Finds which of several loading models ended their shared worker, by loading them in turns."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

from inferlane.core.errors import LoadError
from inferlane.pool.lane import Lane
from inferlane.pool.output import log_for_model

T = TypeVar("T")

# A turn runs out, since its model may be waiting for one that is further back in the line.
_TURN_SECONDS = (5.0, 20.0, 80.0, 320.0)


class Retries:
    def __init__(self) -> None:
        self._line = asyncio.Lock()

    async def run(
        self, place: Callable[[], list[Lane]], load: Callable[[list[Lane]], Awaitable[T]]
    ) -> T:
        """A model is blamed for its worker's end only if no other was loading there."""
        turn: contextlib.AbstractAsyncContextManager[None] = contextlib.nullcontext()
        turns = iter(_TURN_SECONDS)
        while True:
            lanes = place()
            try:
                async with turn:
                    return await load(lanes)
            except LoadError as error:
                seconds = next(turns, None)
                if seconds is None or not any(lane.lost_among_others for lane in lanes):
                    raise
                text = f"will load again, since another model may be the cause: {error.summary}"
                log_for_model(lanes[0].spec.name, logging.WARNING, text)
            await asyncio.gather(*(lane.stop() for lane in lanes))
            turn = self._turn(seconds)

    @contextlib.asynccontextmanager
    async def _turn(self, seconds: float) -> AsyncIterator[None]:
        await self._line.acquire()
        with contextlib.ExitStack() as held:
            held.callback(self._line.release)
            held.callback(asyncio.get_running_loop().call_later(seconds, held.close).cancel)
            yield
