"""Inflates what a client has compressed, within a limit."""

import asyncio
import zlib
from collections.abc import Iterator

GZIP, ZLIB, BARE = 31, 15, -15  # the formats, as zlib's `wbits`
# A compressed request may take a thousand times its size.
MAX_INFLATED_BYTES = 256 << 20

# One that is larger, or inflates to over a piece, would block the event loop and goes to a thread.
_INLINE_BYTES = 32 << 10
_STEP_BYTES = 32 << 10
_PIECE_BYTES = 1 << 20
_KEPT_BYTES = 16 << 20


async def inflate(data: bytes, wbits: int, limit: int) -> bytes | None:
    """None if it would pass the limit. Raises zlib.error."""
    small = _inflate(data, wbits, min(limit, _PIECE_BYTES)) if len(data) <= _INLINE_BYTES else None
    if small is not None:
        return small
    return await asyncio.to_thread(_inflate, data, wbits, limit)


def _inflate(data: bytes, wbits: int, limit: int) -> bytes | None:
    """A large one is measured first and inflated again, so that a refusal costs little memory."""
    kept, size = [], 0
    for piece in _pieces(data, wbits):
        size += len(piece)
        if size > limit:
            return None
        if size <= _KEPT_BYTES:
            kept.append(piece)
    return b"".join(kept if size <= _KEPT_BYTES else _pieces(data, wbits))


def _pieces(data: bytes, wbits: int) -> Iterator[bytes]:
    inflater = zlib.decompressobj(wbits)
    for start in range(0, len(data), _STEP_BYTES):
        rest = data[start : start + _STEP_BYTES]
        while rest:
            if inflater.eof:  # gzip files may follow each other
                inflater = zlib.decompressobj(wbits)
            yield inflater.decompress(rest, _PIECE_BYTES)
            rest = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
    yield inflater.flush()
    if not inflater.eof:
        raise zlib.error("it is cut short")
