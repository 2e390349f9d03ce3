"""Holds each response of a request back until its copies to and from CUDA shared memory end."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable

from inferlane.core.errors import InferenceError
from inferlane.core.request import Call, Deliver, Pauser, Response, Tensor

_running: set[asyncio.Task[None]] = set()  # the loop holds its tasks only weakly


class CudaDelivery:
    """Implements `Call`. Responses keep their order, and the model pauses while several wait.

    Its task is never cancelled, since a copy that has begun must keep its region open.
    """

    def __init__(
        self,
        submit: Callable[[Deliver], Call],
        finish: Callable[[Tensor], Awaitable[Tensor]],
        deliver: Deliver,
    ) -> None:
        self._waiting: deque[Response] = deque()
        self._paused_by: Pauser | None = None
        self._cancelled = False
        self._call: Call | None = None  # until it has ended

        def on_response(response: Response) -> None:  # so that only the job refers to the regions
            if response.final:
                self._call = None
            self._waiting.append(response)
            if len(self._waiting) == 1:
                _running.add(task := asyncio.create_task(self._drain(finish, deliver)))
                task.add_done_callback(_running.discard)
            self._update_pause()

        self._call = submit(on_response)

    def cancel(self) -> None:
        self._cancelled = True
        if call := self._call:
            self._call = None
            call.cancel()

    def set_paused(self, by: Pauser | None) -> None:
        self._paused_by = by
        self._update_pause()

    def _update_pause(self) -> None:
        if self._call:
            own = Pauser.MODEL if len(self._waiting) > 1 else None
            self._call.set_paused(self._paused_by or own)

    async def _drain(self, finish: Callable[[Tensor], Awaitable[Tensor]], deliver: Deliver) -> None:
        while self._waiting and not self._cancelled:
            response = self._waiting[0]
            try:
                if response.outputs:
                    response.outputs = [await finish(tensor) for tensor in response.outputs]
            except InferenceError as error:
                response = Response(error=error.with_traceback(None), final=response.final)
            if not self._cancelled:
                deliver(response)
            self._waiting.popleft()
            if len(self._waiting) == 1:
                self._update_pause()
        self._waiting.clear()
