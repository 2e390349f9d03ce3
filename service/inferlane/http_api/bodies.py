"""Reads bodies within limits, and compresses answers."""

import asyncio
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from inferlane.api.inference import MAX_REQUEST_BYTES
from inferlane.api.intake import LARGE_BYTES, Intake
from inferlane.core.errors import invalid
from inferlane.http_api.status import HttpError

# Parsed JSON takes many times its size, and a compressed body may take a thousand times.
_MAX_EXPANDING_BYTES = 256 << 20
_PIECE_BYTES = 1 << 20
# Above these, compressed and plain, the work would keep the event loop for over a millisecond.
_INFLATE_HERE_BYTES = 1 << 10
_DEFLATE_HERE_BYTES = 32 << 10
_GZIP, _ZLIB, _BARE = 31, 15, -15
_CODINGS = {"gzip": _GZIP, "x-gzip": _GZIP, "deflate": _ZLIB}
_ACCEPTED = re.compile(r"\b(gzip|deflate)\b(?!\s*;\s*q\s*=\s*0(?:\.0*)?\s*(?:,|$))", re.IGNORECASE)


class Bodies(NamedTuple):
    max_bytes: int | None  # the operator's, which replaces both defaults
    stall_seconds: float
    intake: Intake

    async def read(self, request: web.BaseRequest) -> bytes:
        """Raises InferenceError."""
        coding = request.headers.get("Content-Encoding", "identity").strip().lower()
        if coding not in _CODINGS and coding not in ("identity", ""):
            problem = f"unsupported Content-Encoding '{coding[:200]}'; use gzip or deflate"
            raise HttpError(415, problem)
        limit = self.max_bytes or MAX_REQUEST_BYTES
        _check_size("the body", request.content_length or 0, limit)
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
        limit = self.max_bytes or _MAX_EXPANDING_BYTES
        if len(data) <= _INFLATE_HERE_BYTES:
            return _inflate(data, coding, limit)
        return await asyncio.to_thread(_inflate, data, coding, limit)

    def check_json(self, size: int) -> None:
        _check_size("the JSON", size, self.max_bytes or _MAX_EXPANDING_BYTES)

    async def read_json(self, request: web.BaseRequest) -> bytes:
        self.check_json(request.content_length or 0)
        data = await self.read(request)
        self.check_json(len(data))
        return data

    async def _receive_in_turn(self, request: web.BaseRequest, limit: int) -> bytes:
        size, intake, data = request.content_length, self.intake, b""
        if size is not None and size < LARGE_BYTES // 4:
            return await self._receive(request, limit)
        intake.expect(size or 0)
        era = intake.try_enter() or await intake.enter(request.remote)
        try:
            data = await self._receive(request, limit)
        finally:
            intake.leave(era, len(data))
        return data

    async def _receive(self, request: web.BaseRequest, limit: int) -> bytes:
        expects = request.headers.get("Expect", "").lower() == "100-continue"
        if expects and request.version == HttpVersion11 and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        pieces, size = [], 0
        try:
            while not request.content.at_eof():
                async with asyncio.timeout(self.stall_seconds or None):
                    pieces.append(await request.content.readany())
                size += len(pieces[-1])
                _check_size("the body", size, limit)
        except TimeoutError:
            problem = f"the body stopped after {size} bytes for {self.stall_seconds:g} s"
            raise HttpError(408, problem) from None
        return b"".join(pieces)


async def compressed(
    request: web.BaseRequest, body: bytes, headers: Mapping[str, str]
) -> web.Response:
    """As the client asks. A list of codings is its library's habit, and no request to spend CPU."""
    wanted = request.headers.get("Accept-Encoding")
    codings = _ACCEPTED.findall(wanted) if wanted else ()
    is_worthwhile = len(body) > 1024 and headers["Content-Type"] == "application/json"
    if len(codings) == 1 or (codings and is_worthwhile):
        coding = codings[0].lower()
        if len(body) <= _DEFLATE_HERE_BYTES:
            body = zlib.compress(body, 1, _CODINGS[coding])
        else:
            body = await asyncio.to_thread(zlib.compress, body, 1, _CODINGS[coding])
        headers = {**headers, "Content-Encoding": coding}
    return web.Response(body=body, headers=headers)


def _check_size(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise HttpError(
            413, f"{what} has more than the {limit} bytes that --http-max-input-size allows"
        )


def _inflate(data: bytes, coding: str, limit: int) -> bytes:
    window = _CODINGS[coding]
    # Some clients mean deflate without its zlib header.
    if window == _ZLIB and (data[0] & 0x0F != 8 or int.from_bytes(data[:2]) % 31):
        window = _BARE
    try:
        # It is measured first, so that a refusal costs no memory.
        size = 0
        for piece in _pieces(data, window):
            size += len(piece)
            _check_size("the decompressed body", size, limit)
        return b"".join(_pieces(data, window))
    except zlib.error as error:
        raise invalid(f"the body is not valid {coding}: {error}") from None


def _pieces(data: bytes, window: int) -> Iterator[bytes]:
    inflater = zlib.decompressobj(window)
    for start in range(0, len(data), _DEFLATE_HERE_BYTES):
        rest = data[start : start + _DEFLATE_HERE_BYTES]
        while rest:
            if inflater.eof:  # gzip files may follow each other
                inflater = zlib.decompressobj(window)
            yield inflater.decompress(rest, _PIECE_BYTES)
            rest = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
    yield inflater.flush()
    if not inflater.eof:
        raise zlib.error("it is cut short")
