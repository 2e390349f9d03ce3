"""Reads bodies within limits, and compresses answers."""

import asyncio
import re
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from aiohttp import HttpVersion11, hdrs, web
from aiohttp.http import HttpProcessingError

from inferlane.core.errors import invalid
from inferlane.server.api.inference import MAX_REQUEST_BYTES
from inferlane.server.transports import compression
from inferlane.server.transports.http.content import Content
from inferlane.server.transports.http.status import HttpError
from inferlane.server.transports.intake import LARGE_BYTES, Intake

_MAX_JSON_BYTES = 256 << 20  # parsed, it takes many times its size
# Larger bodies go to a thread, since they would block the event loop for over a millisecond.
_DEFLATE_INLINE_BYTES = 32 << 10
_BEGUN_BYTES = 16 << 10
_CODINGS = {"gzip": compression.GZIP, "x-gzip": compression.GZIP, "deflate": compression.ZLIB}
_ACCEPTED = re.compile(r"\b(gzip|deflate)\b(?!\s*;\s*q\s*=\s*0(?:\.0*)?\s*(?:,|$))", re.IGNORECASE)


class BodyReader(NamedTuple):
    max_bytes: int | None  # --http-max-input-size, which replaces both default limits
    stall_seconds: float
    intake: Intake

    async def read(self, request: web.BaseRequest) -> bytes:
        """Raises InferenceError."""
        coding = request.headers.get(hdrs.CONTENT_ENCODING, "").strip().lower()
        if coding and coding not in _CODINGS and coding != "identity":
            problem = f"unsupported Content-Encoding '{coding[:200]}'; use gzip or deflate"
            raise HttpError(415, problem)
        limit = self.max_bytes or MAX_REQUEST_BYTES
        try:
            if request.content.is_eof():
                data = request.content.read_nowait()
                _check_size("the body", len(data), limit)
            else:
                data = await self._receive_in_turn(request, limit)
        except (HttpProcessingError, web.RequestPayloadError) as error:
            raise invalid(f"the body cannot be read: {error}") from None
        if not data or coding not in _CODINGS:
            return data
        return await _inflate(data, coding, self.max_bytes or compression.MAX_INFLATED_BYTES)

    def check_json(self, size: int) -> None:
        _check_size("the JSON", size, self.max_bytes or _MAX_JSON_BYTES)

    async def read_json(self, request: web.BaseRequest) -> bytes:
        self.check_json(request.content_length or 0)
        data = await self.read(request)
        self.check_json(len(data))
        return data

    async def _receive_in_turn(self, request: web.BaseRequest, limit: int) -> bytes:
        size, intake, data = request.content_length, self.intake, b""
        _check_size("the body", size or 0, limit)
        expects = request.headers.get("Expect", "").lower() == "100-continue"
        if expects and request.version == HttpVersion11 and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if size is not None and size < LARGE_BYTES // 4:
            return await self._receive(request, limit)
        # Only a body that has begun asks for a turn, so a caller that stalls early never holds one.
        start = await self._receive(request, limit, until=_BEGUN_BYTES)
        if request.content.at_eof():
            return start
        intake.expect(size or 0)
        # The peer is the connection, as on gRPC, since behind a proxy all have one address.
        ticket = intake.try_enter() or await intake.enter(request.protocol)
        try:
            data = await self._receive(request, limit, start)
        finally:
            intake.leave(ticket, len(data))
        return data

    async def _receive(
        self, request: web.BaseRequest, limit: int, start: bytes = b"", until: int = 0
    ) -> bytes:
        content, pieces, size = request.content, [start], len(start)
        try:
            while not content.at_eof() and not 0 < until <= size:
                async with asyncio.timeout(self.stall_seconds or None):
                    pieces.append(await (content.read(until) if until else content.readany()))
                size += len(pieces[-1])
                _check_size("the body", size, limit)
        except TimeoutError:
            problem = f"the body stopped after {size} bytes for {self.stall_seconds:g} s"
            raise HttpError(408, problem) from None
        return b"".join(pieces)


async def compressed(request: web.BaseRequest, body: bytes, headers: Mapping[str, str]) -> Content:
    """Libraries list several codings by default, so for a list only large JSON is compressed."""
    if not (wanted := request.headers.get(hdrs.ACCEPT_ENCODING)):
        return Content(body, headers)
    codings = _ACCEPTED.findall(wanted)
    is_worthwhile = len(body) > 1024 and headers["Content-Type"] == "application/json"
    if len(codings) == 1 or (codings and is_worthwhile):
        coding = codings[0].lower()
        if len(body) <= _DEFLATE_INLINE_BYTES:
            body = zlib.compress(body, 1, _CODINGS[coding])
        else:
            body = await asyncio.to_thread(zlib.compress, body, 1, _CODINGS[coding])
        headers = {**headers, "Content-Encoding": coding}
    return Content(body, headers)


def _check_size(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise _too_large(what, limit)


def _too_large(what: str, limit: int) -> HttpError:
    problem = f"{what} has more than the {limit} bytes that --http-max-input-size allows"
    return HttpError(413, problem)


async def _inflate(data: bytes, coding: str, limit: int) -> bytes:
    wbits = _CODINGS[coding]
    # Some clients mean deflate without its zlib header.
    if wbits == compression.ZLIB and (data[0] & 0x0F != 8 or int.from_bytes(data[:2]) % 31):
        wbits = compression.BARE
    try:
        body = await compression.inflate(data, wbits, limit)
    except zlib.error as error:
        raise invalid(f"the body is not valid {coding}: {error}") from None
    if body is None:
        raise _too_large("the decompressed body", limit)
    return body
