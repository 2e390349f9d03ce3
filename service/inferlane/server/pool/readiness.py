"""Asks an instance's `is_ready` hook, without letting a slow one hold up health checks."""

import asyncio
import logging
import time

from inferlane.core.errors import LoadError
from inferlane.ipc.messages import Probe
from inferlane.server.pool.instance import Instance

_TIMEOUT_SECONDS = 5.0
# A model that computes may keep its hook from running. Its last answer stands in after this long.
_BUSY_SECONDS = 0.04


class ReadinessProbe:
    def __init__(self, instance: Instance) -> None:
        self.instance = instance
        self._asking: asyncio.Task[bool] | None = None
        self._deadline = 0.0
        self._was_ready = True

    async def is_ready(self) -> bool:
        # One question at a time, so that a hook that hangs does not pile up threads.
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self._ask())
            self._deadline = time.monotonic() + _TIMEOUT_SECONDS
        asking, listener = self._asking, self.instance.listener
        left = self._deadline - time.monotonic()
        wait = min(left, _BUSY_SECONDS) if listener and listener.is_busy else left
        await asyncio.wait([asking], timeout=max(wait, 0))
        return asking.result() if asking.done() else wait < left and self._was_ready

    async def _ask(self) -> bool:
        instance = self.instance
        try:
            self._was_ready = instance.is_up and await instance.connection.ask(
                Probe, instance.lane_id
            )
        except LoadError as error:
            instance.log(logging.WARNING, f"is_ready failed: {error}")
            self._was_ready = False
        return self._was_ready
