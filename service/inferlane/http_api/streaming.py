"""Writes a call's responses as one chunked body."""

import contextlib
from collections.abc import Callable

from aiohttp import web

from inferlane.api.answers import Answers
from inferlane.core.request import Response

_MAX_COALESCED_BYTES = 64 << 10


async def relay(
    http: web.BaseRequest,
    stream: web.StreamResponse,
    response: Response,
    answers: Answers,
    encode: Callable[[Response], bytes],
) -> Response:
    """From `response` on. Those that are ready share a write. Returns the last one."""
    with contextlib.suppress(ConnectionError):  # the client left, which cancels the call
        await stream.prepare(http)
        while True:
            chunk = bytearray(encode(response))
            while answers.has_next() and len(chunk) < _MAX_COALESCED_BYTES:
                response = await answers.next()
                chunk += encode(response)
            if chunk:
                await stream.write(chunk)
            if response.final:
                break
            response = await answers.next()
    return response
