"""Finds which of several loading models ended their shared worker, by loading them in turns."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

from inferlane.core.errors import LoadError
from inferlane.server.model_log import log_for_model
from inferlane.server.pool.instance import Instance

T = TypeVar("T")

# A turn runs out, since its model may be waiting for one that is further back in the line.
_TURN_SECONDS = (5.0, 20.0, 80.0, 320.0)


class Retries:
    def __init__(self) -> None:
        self._line = asyncio.Lock()

    async def run(
        self, place: Callable[[], list[Instance]], load: Callable[[list[Instance]], Awaitable[T]]
    ) -> T:
        """A model is blamed for its worker's end only if no other was loading there."""
        turn: contextlib.AbstractAsyncContextManager[None] = contextlib.nullcontext()
        turns = iter(_TURN_SECONDS)
        while True:
            instances = place()
            try:
                async with turn:
                    return await load(instances)
            except LoadError as error:
                seconds = next(turns, None)
                if seconds is None or not any(instance.lost_among_others for instance in instances):
                    raise
                text = f"will load again, since another model may be the cause: {error.summary}"
                log_for_model(instances[0].spec.name, logging.WARNING, text)
            await asyncio.gather(*(instance.close() for instance in instances))
            turn = lease(self._line, seconds)


@contextlib.asynccontextmanager
async def lease(lock: asyncio.Lock | asyncio.Semaphore, seconds: float) -> AsyncIterator[None]:
    """Hold the lock until the block ends, or for `seconds` if that is sooner."""
    await lock.acquire()
    with contextlib.ExitStack() as held:
        held.callback(lock.release)
        held.callback(asyncio.get_running_loop().call_later(seconds, held.close).cancel)
        yield
