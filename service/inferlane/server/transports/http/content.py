"""A successful answer that is all in memory, and the short way to write it.

Building and writing a `web.Response` is a tenth of what a small request costs the front end. Most
of that is for cases that cannot arise here, such as cookies, chunks and HEAD.
"""

import functools
import time
from collections.abc import Mapping
from email.utils import formatdate
from typing import NamedTuple

from aiohttp import HttpVersion11, hdrs, web
from aiohttp.http import SERVER_SOFTWARE
from multidict import CIMultiDict


class Content(NamedTuple):
    """What a handler may return for a POST, in place of a response with the status 200."""

    body: bytes
    headers: Mapping[str, str]


class _Written(web.StreamResponse):
    """Tells aiohttp that the answer has gone out, and that the connection stays open."""

    keep_alive = True

    async def prepare(self, request: web.BaseRequest) -> None:
        return

    async def write_eof(self, data: bytes = b"") -> None:
        return


_WRITTEN = _Written()


def as_response(answer: web.StreamResponse | Content) -> web.StreamResponse:
    if isinstance(answer, Content):
        return web.Response(body=answer.body, headers=answer.headers)
    return answer


def can_write(http: web.BaseRequest) -> bool:
    """Whether the answer needs no `Connection` header."""
    return http.keep_alive and http.version == HttpVersion11


async def write(http: web.BaseRequest, content: Content) -> web.StreamResponse:
    """Returns what aiohttp must be given as the response."""
    body, writer = content.body, http.writer
    headers = CIMultiDict(content.headers)
    headers[hdrs.CONTENT_LENGTH] = str(len(body))
    headers[hdrs.DATE] = _date(int(time.time()))
    headers[hdrs.SERVER] = SERVER_SOFTWARE
    try:
        await writer.write_headers("HTTP/1.1 200 OK", headers)
        await writer.write_eof(body)
    except ConnectionError:  # the client left
        http.protocol.force_close()
    return _WRITTEN


@functools.lru_cache(maxsize=1)
def _date(second: int) -> str:
    return formatdate(second, usegmt=True)
