"""Opens an aiohttp port, for HTTP or for metrics."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeAlias

from aiohttp import web

from inferlane.server.transports.address import Address, Port, cannot_listen
from inferlane.server.transports.tls import reloading_context

Handler: TypeAlias = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

# So that a client whose stream was cancelled for not reading can still read why.
_GRACE_SECONDS = 5.0
# Longer than a proxy keeps an idle connection, so that the proxy is the one to close it.
_IDLE_SECONDS = 3630.0
_MAX_MILLISECONDS = (1 << 31) - 1


@contextlib.asynccontextmanager
async def listen(kind: str, port: Port, handle: Handler, **options: Any) -> AsyncIterator[Address]:
    """Yields the address that was bound. `kind` is the word that the port's flags start with."""
    server = _Server(handle, port.stall_seconds, **options)
    runner = web.ServerRunner(server, shutdown_timeout=0.1)
    await runner.setup()
    address, context = port.address, reloading_context(port.tls) if port.tls else None
    try:
        if address.path:
            await web.UnixSite(runner, address.path, backlog=1024, ssl_context=context).start()
        else:
            is_shared = port.front_ends > 1
            await web.TCPSite(
                runner, *address, backlog=1024, ssl_context=context, reuse_port=is_shared
            ).start()
            address = address._replace(port=runner.addresses[0][1])
    except OSError as error:
        raise cannot_listen(kind, address, error) from None
    try:
        yield address
    finally:
        await runner.cleanup()


class _Server(web.Server):
    """Drops the connections that would hold a descriptor or a response for ever.

    Those are the ones that read nothing, or send no first request, for over `stall_seconds`.
    """

    def __init__(self, handle: Handler, stall_seconds: float, **options: Any) -> None:
        super().__init__(handle, access_log=None, keepalive_timeout=_IDLE_SECONDS, **options)
        self._timeout = stall_seconds and stall_seconds + _GRACE_SECONDS
        self._silent: dict[web.RequestHandler, asyncio.TimerHandle] = {}
        make = self.request_factory

        def make_request(message: Any, body: Any, handler: Any, *rest: Any) -> web.BaseRequest:
            self._stop_waiting(handler)
            return make(message, body, handler, *rest)

        self.request_factory = make_request

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        if not self._timeout:
            return
        loop = asyncio.get_running_loop()
        self._silent[handler] = loop.call_later(self._timeout, transport.abort)
        # Socket buffers hold megabytes, so only the kernel can tell a slow reader from a stuck one.
        with contextlib.suppress(AttributeError, OSError):
            milliseconds = int(min(self._timeout * 1000, _MAX_MILLISECONDS))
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
