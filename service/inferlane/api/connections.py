"""Drops the HTTP connections that would hold a descriptor or an answer for ever."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

# So that a client whose stream was cancelled for not reading can still read why.
_GRACE_SECONDS = 5.0
# Between requests. Longer than a proxy's, which must be the one to close.
_IDLE_SECONDS = 3630.0
_MAX_MILLISECONDS = (1 << 31) - 1


class WatchfulServer(web.Server):
    """A client may read nothing, or ask nothing at first, for a little over `stall_seconds`."""

    def __init__(
        self,
        handle: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]],
        stall_seconds: float,
        **options: Any,
    ) -> None:
        super().__init__(handle, access_log=None, keepalive_timeout=_IDLE_SECONDS, **options)
        self._patience = stall_seconds and stall_seconds + _GRACE_SECONDS
        self._silent: dict[web.RequestHandler, asyncio.TimerHandle] = {}
        make = self.request_factory

        def make_request(message: Any, body: Any, handler: Any, *rest: Any) -> web.BaseRequest:
            self._stop_waiting(handler)
            return make(message, body, handler, *rest)

        self.request_factory = make_request

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        if not self._patience:
            return
        loop = asyncio.get_running_loop()
        self._silent[handler] = loop.call_later(self._patience, transport.abort)
        # Only the kernel can tell a slow reader from none, as its buffers hide megabytes.
        with contextlib.suppress(AttributeError, OSError):
            milliseconds = int(min(self._patience * 1000, _MAX_MILLISECONDS))
            connection = transport.get_extra_info("socket")
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)

    def connection_lost(
        self, handler: web.RequestHandler, exc: BaseException | None = None
    ) -> None:
        self._stop_waiting(handler)
        super().connection_lost(handler, exc)

    def _stop_waiting(self, handler: web.RequestHandler) -> None:
        if timer := self._silent.pop(handler, None):
            timer.cancel()
