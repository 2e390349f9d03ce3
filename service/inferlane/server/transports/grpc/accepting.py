"""Makes a grpc.aio server that accepts several calls in one turn of the event loop.

grpc.aio asks its core for one call at a time, and each takes a trip through the polling thread and
several turns of the loop. This server keeps several such requests open. It overrides a private
method for that, so it is used only with the releases of grpcio that it was tried on.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import grpc
from grpc._cython import cygrpc  # type: ignore[attr-defined]

_RELEASES = ("1.84.", "1.85.", "1.86.")
_ACCEPTORS = 16

_AioServer: Any = cygrpc.AioServer

IS_POSSIBLE = grpc.__version__.startswith(_RELEASES) and hasattr(
    _AioServer, "_make_request_call_future"
)


def new_server(
    interceptors: Sequence[grpc.aio.ServerInterceptor], options: Sequence[tuple[str, int]]
) -> grpc.aio.Server:
    cygrpc.AioServer = _Server if IS_POSSIBLE else _AioServer
    try:
        return grpc.aio.server(interceptors=interceptors, options=options)
    finally:
        cygrpc.AioServer = _AioServer


class _NextCall(asyncio.Future[object]):
    """Once it is done, `asyncio.wait` returns it without giving up the loop's turn."""

    def add_done_callback(self, callback: Callable[[Any], object], /, **options: Any) -> None:
        if self.done():
            callback(self)
        else:
            super().add_done_callback(callback, **options)


class _Server(_AioServer):  # type: ignore[misc]
    """Its acceptors take calls from the core, and gRPC's own serving loop takes them from here."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._accepted: deque[object] = deque()
        self._awaited: _NextCall | None = None  # the serving loop's, if `_accepted` was empty
        self._acceptors: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        await super().start()
        self._acceptors = [asyncio.create_task(self._accept()) for _ in range(_ACCEPTORS)]

    def _make_request_call_future(self, method: None) -> _NextCall:
        """`method` would name a registered method, and this server has only generic handlers."""
        next_call = _NextCall()
        if self._accepted:
            next_call.set_result(self._accepted.popleft())
        else:
            self._awaited = next_call
        return next_call

    async def _accept(self) -> None:
        while self.is_running():
            try:
                self._accepted.append(await self._request_call())
            except cygrpc._RequestCallError:
                continue
            self._hand_over()
        # The server is stopping. It waits for the serving loop to wake, and for each call to go.
        self._accepted.clear()
        if awaited := self._take_awaited():
            awaited.set_exception(cygrpc._RequestCallError())

    def _hand_over(self) -> None:
        # Not in `_accept`, whose frame would keep the call alive until the next one came.
        if awaited := self._take_awaited():
            awaited.set_result(self._accepted.popleft())

    def _take_awaited(self) -> _NextCall | None:
        awaited, self._awaited = self._awaited, None
        return None if awaited is None or awaited.cancelled() else awaited
