"""Acts on device events without blocking the thread that queued the work."""

import queue
import threading
from collections.abc import Callable
from typing import TypeAlias

from inferlane.core.arrays import Event

Callback: TypeAlias = Callable[[Exception | None], None]


class Completions:
    """A thread that waits for events, in the order given. Safe to call from a finalizer."""

    def __init__(self, name: str) -> None:
        self._waiting: queue.SimpleQueue[tuple[Event | None, Callback | None, object] | None] = (
            queue.SimpleQueue()
        )
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def hold(self, event: Event, memory: object) -> None:
        """Keep `memory` from being freed and reused while queued work may still touch it."""
        self._waiting.put((event, None, memory))

    def then(self, event: Event | None, callback: Callback) -> None:
        """Call back after the event and all before it, with the device's error if it has one."""
        self._waiting.put((event, callback, None))

    def close(self) -> None:
        self._waiting.put(None)

    def _run(self) -> None:
        while item := self._waiting.get():
            _complete(item[0], item[1])
            del item  # or its memory would be held until the next one comes


def _complete(event: Event | None, callback: Callback | None) -> None:
    try:
        if event is not None:
            event.synchronize()
    except Exception as error:
        if callback:
            callback(error)
    else:
        if callback:
            callback(None)
