"""Writes a call's responses as one chunked body."""

import contextlib
from collections.abc import Callable

from aiohttp import web

from inferlane.core.request import Response
from inferlane.server.transports.response_queue import ResponseQueue

_MAX_COALESCED_BYTES = 64 << 10


async def relay(
    http: web.BaseRequest,
    stream: web.StreamResponse,
    response: Response,
    queue: ResponseQueue,
    encode: Callable[[Response], bytes],
) -> Response:
    """Writes `response` and the rest, joining those that are ready. Returns the last one."""
    with contextlib.suppress(ConnectionError):  # the client left, which cancels the call
        await stream.prepare(http)
        while True:
            chunk = bytearray(encode(response))
            while queue.has_next() and len(chunk) < _MAX_COALESCED_BYTES:
                response = await queue.next()
                chunk += encode(response)
            if chunk:
                await stream.write(chunk)
            if response.final:
                break
            response = await queue.next()
    return response
