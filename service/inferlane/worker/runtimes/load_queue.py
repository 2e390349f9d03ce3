"""Has the models of a shared worker load one at a time, unless one of them takes too long."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from inferlane.core.errors import LoadError
from inferlane.core.spec import DEFAULT_STUCK_TIMEOUT

_changed = threading.Condition()
_queue: list["Ticket"] = []  # the first has the turn, and the others wait


class Ticket:
    """One lane's place in the queue.

    Loads take turns because many libraries cannot load two models at once. But a load may hang,
    and a thread cannot be stopped. So a load loses its turn when it is cancelled, or when it has
    had the turn for longer than the timeout of the next in line. Its thread runs on regardless.

    Turns nest, since a torch load may import a `model.py`. The outermost `leave` ends the turn.
    """

    def __init__(self, timeout: float = DEFAULT_STUCK_TIMEOUT) -> None:
        self.cancelled = False
        self.on_cancel: Callable[[], None] = lambda: None
        self._timeout = timeout  # 0 waits for ever
        self._since = 0.0  # when its turn began
        self._depth = 0

    def wait_for_turn(self) -> None:
        """Also returns once the ticket is cancelled."""
        with _changed:
            self._depth += 1
            if not self.cancelled and self not in _queue:
                self._since = time.monotonic()
                _queue.append(self)
            while self in _queue[1:]:
                left = _queue[0]._since + self._timeout - time.monotonic()
                if self is not _queue[1] or not self._timeout:
                    _changed.wait()
                elif left > 0:
                    _changed.wait(min(left, threading.TIMEOUT_MAX))
                else:
                    _queue[0]._dequeue()

    def leave(self) -> None:
        with _changed:
            self._depth -= 1
            if not self._depth:
                self._dequeue()

    def cancel(self) -> None:
        self.cancelled = True
        self.on_cancel()
        self._dequeue()

    def _dequeue(self) -> None:
        with _changed:
            if self in _queue:
                if self is _queue[0] and len(_queue) > 1:
                    _queue[1]._since = time.monotonic()
                _queue.remove(self)
                _changed.notify_all()


# Set on a lane's thread, because the lane must be able to cancel before its runtime exists.
current_ticket: ContextVar[Ticket | None] = ContextVar("inferlane_ticket", default=None)


@contextlib.contextmanager
def turn_to_load() -> Iterator[None]:
    """Wait for the current lane's turn. Raises LoadError if its load is cancelled first."""
    ticket = current_ticket.get() or Ticket()
    token = current_ticket.set(ticket)  # a nested turn must use the same ticket
    try:
        ticket.wait_for_turn()
        if ticket.cancelled:
            raise LoadError("the load was cancelled")
        yield
    finally:
        ticket.leave()
        current_ticket.reset(token)
