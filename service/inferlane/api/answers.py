"""A call's responses, for a transport that reads them from a coroutine."""

import asyncio
from collections import deque
from collections.abc import Callable

from inferlane.core.errors import Code, InferenceError
from inferlane.core.request import Call, Deliver, Response

# Above this much unread, a decoupled model waits in `send`.
PAUSE_BYTES = 4 << 20
RESPONSE_OVERHEAD = 128


def stalled(seconds: float) -> InferenceError:
    return InferenceError(
        Code.CANCELLED,
        f"the client read nothing for {seconds:g} s while a model waited to send, "
        "so its requests were cancelled (--stream-stall-timeout-secs)",
    )


class Answers:
    """Constructing it submits the request. Leaving its `with` cancels whatever is left."""

    __slots__ = ("_call", "_ended", "_nbytes", "_paused", "_queue", "_stall", "_timer", "_waiter")

    def __init__(self, submit: Callable[[Deliver], Call], stall_seconds: float) -> None:
        self._queue: deque[tuple[Response, int]] = deque()
        self._nbytes = 0
        self._waiter: asyncio.Future[None] | None = None
        self._stall = stall_seconds
        self._timer: asyncio.TimerHandle | None = None
        self._paused = self._ended = False
        self._call = submit(self._deliver)

    def __enter__(self) -> "Answers":
        return self

    def __exit__(self, *exception: object) -> None:
        self._watch(False)
        if not self._ended:
            self._call.cancel()

    async def next(self) -> Response:
        """Not to be called again after a final one."""
        if not self._queue:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        response, cost = self._queue.popleft()
        self._nbytes -= cost
        if self._paused:
            self._paused = self._nbytes > PAUSE_BYTES // 2
            self._watch(self._paused)
            if not self._paused:
                self._call.resume()
        return response

    def has_next(self) -> bool:
        return bool(self._queue)

    def _deliver(self, response: Response) -> None:
        cost = 0
        if response.final:
            self._ended = True
            self._watch(False)
        else:
            cost = RESPONSE_OVERHEAD + sum([tensor.nbytes for tensor in response.outputs or ()])
        self._queue.append((response, cost))
        self._nbytes += cost
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
        if self._nbytes > PAUSE_BYTES and not self._paused:
            self._paused = True
            self._watch(True)
            self._call.pause()

    def _watch(self, watch: bool) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if watch and self._stall and not self._ended:
            self._timer = asyncio.get_running_loop().call_later(self._stall, self._give_up)

    def _give_up(self) -> None:
        self._call.cancel()
        self._deliver(Response(error=stalled(self._stall)))
