"""Acts on device events without blocking the thread that queued the work."""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import TypeAlias

from inferlane.core.arrays import Event

Callback: TypeAlias = Callable[[Exception | None], object]


class EventWaiter:
    """A thread that waits for events, in the order given. Safe to call from a finalizer."""

    def __init__(self, name: str) -> None:
        self._waiting: SimpleQueue[tuple[Event | None, Callback] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def hold(self, event: Event, memory: object) -> None:
        """Keep `memory` from being freed and reused while queued work may still touch it."""
        self.then(event, lambda _: memory)  # the callback refers to it until then

    def then(self, event: Event | None, callback: Callback) -> None:
        """Call back after the event and all before it, with the device's error if it has one."""
        self._waiting.put((event, callback))

    def close(self) -> None:
        self._waiting.put(None)

    def join(self) -> None:
        """After `close`, wait until the thread has let go of all that it held."""
        self._thread.join()

    def _run(self) -> None:
        while item := self._waiting.get():
            _complete(*item)
            del item  # or its memory would be held until the next one comes


def _complete(event: Event | None, callback: Callback) -> None:
    try:
        if event is not None:
            event.synchronize()
    except Exception as error:
        callback(error)
    else:
        callback(None)
