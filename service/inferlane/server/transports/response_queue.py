"""A call's responses, for a transport that reads them from a coroutine."""

import asyncio
from collections import deque
from collections.abc import Callable, Collection

from inferlane.core.errors import Code, InferenceError
from inferlane.core.request import Call, Deliver, Pauser, Response
from inferlane.core.window import Window

# The window between the server and a client, for the responses of decoupled models.
CLIENT_WINDOW_BYTES = 4 << 20


def stalled(seconds: float) -> InferenceError:
    return InferenceError(
        Code.CANCELLED,
        f"the client read nothing for {seconds:g} s while a model waited to send, "
        "so its requests were cancelled (--stream-stall-timeout-secs)",
    )


class ResponseQueue:
    """The constructor submits the request. Leaving the `with` block cancels it if unfinished."""

    __slots__ = ("_call", "_ended", "_queue", "_stall", "_timer", "_waiter", "_window")

    def __init__(self, submit: Callable[[Deliver], Call], stall_seconds: float) -> None:
        self._queue: deque[tuple[Response, int]] = deque()
        self._window = Window(CLIENT_WINDOW_BYTES)
        self._waiter: asyncio.Future[None] | None = None
        self._stall = stall_seconds
        self._timer: asyncio.TimerHandle | None = None
        self._ended = False
        self._call = submit(self._deliver)

    def __enter__(self) -> "ResponseQueue":
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._ended:
            self._ended = True
            self._restart_timer()
            self._call.cancel()

    async def next(self) -> Response:
        """Must not be called again after the final response."""
        if not self._queue:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        response, cost = self._queue.popleft()
        if cost:
            was_open = self._window.is_open
            self._window.drain(cost)
            if not was_open:
                self._on_window()
        return response

    def has_next(self) -> bool:
        return bool(self._queue)

    def peek(self) -> Response:
        """What `next` will give. Must be called only if `has_next`."""
        return self._queue[0][0]

    @staticmethod
    async def wait_for_any(queues: Collection["ResponseQueue"]) -> None:
        """Wait until one of them has a response."""
        if not any(queue._queue for queue in queues):
            waiter = asyncio.get_running_loop().create_future()
            for queue in queues:
                queue._waiter = waiter
            await waiter

    def _deliver(self, response: Response) -> None:
        cost = 0 if response.final else response.cost
        self._queue.append((response, cost))
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
        if response.final:
            self._ended = True
            self._restart_timer()
            return
        was_open = self._window.is_open
        self._window.fill(cost)
        if was_open and not self._window.is_open:
            self._on_window()

    def _on_window(self) -> None:
        self._restart_timer()
        self._call.set_paused(None if self._window.is_open else Pauser.CLIENT)

    def _restart_timer(self) -> None:
        """The stall timer runs only while the model waits for the client to read."""
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._stall and not (self._window.is_open or self._ended):
            self._timer = asyncio.get_running_loop().call_later(self._stall, self._give_up)

    def _give_up(self) -> None:
        self._call.cancel()
        self._deliver(Response(error=stalled(self._stall)))
