"""Frees memory that model code has dropped, once no stream can still be using it."""

import contextlib
from collections import deque

from inferlane.worker.devices.base import Device
from inferlane.worker.devices.event_waiter import EventWaiter


class Reclaimer:
    """A model may use lent memory on any stream of any library, and DLPack does not say which.

    Nor can the model protect it, since torch's `record_stream` ignores memory that torch did not
    allocate. So the memory is held until all that was queued on the device before its drop is
    done. Only this object's thread waits, and one wait serves every drop that came before it.
    """

    def __init__(self, device: Device, name: str) -> None:
        self._device = device
        self._dropped: deque[object] = deque()
        self._thread = EventWaiter(f"{name} reclaim")

    def take(self, memory: object) -> None:
        """Safe to call from a finalizer."""
        self._dropped.append(memory)
        self._thread.then(None, self._free)

    def _free(self, _: object) -> None:
        if count := len(self._dropped):
            with contextlib.suppress(Exception):  # the memory then stays until a wait succeeds
                self._device.synchronize()
                for _ in range(count):
                    self._dropped.popleft()
