"""Inflates and decodes the messages of every method.

gRPC has one size limit for all methods, and it would inflate up to that for any caller. So it is
told not to inflate. It then does not say which messages are compressed, but their first bytes do:
no protobuf message starts like gzip, and none of ours passes zlib's checksum by chance.
"""

import zlib
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from inferlane.core.errors import Code, InferenceError
from inferlane.server.transports import compression
from inferlane.server.transports.grpc.requests import undecodable
from inferlane.server.transports.grpc.status import Context, abort

M = TypeVar("M", bound=Message)

# The first byte of gzip, and those of zlib.
COMPRESSED_STARTS = frozenset(bytes([first]) for first in (0x1F, *range(0x08, 0x80, 0x10)))
# For the methods that carry no tensors and no files.
SMALL_LIMIT = 1 << 20


async def inflated(data: bytes, limit: int) -> bytes:
    """The message, whether it was compressed or not. Raises InferenceError."""
    if data[:1] not in COMPRESSED_STARTS:
        return data
    try:
        wbits = compression.GZIP if data[0] == 0x1F else compression.ZLIB
        message = await compression.inflate(data, wbits, limit)
    except zlib.error:
        return data  # if it is not plain either, protobuf will say so
    if message is None:
        advice = "" if limit == SMALL_LIMIT else ", or raise --grpc-max-input-size"
        raise InferenceError(
            Code.RESOURCE_EXHAUSTED,
            f"the decompressed message has more than the {limit} bytes that this method allows; "
            f"send it uncompressed{advice}",
        )
    return message


async def decode(kind: type[M], data: bytes, context: Context, limit: int = SMALL_LIMIT) -> M:
    """Ends the call if it cannot. gRPC's own decoding would answer UNKNOWN and log a traceback."""
    try:
        return kind.FromString(await inflated(data, limit))
    except DecodeError as error:
        await abort(context, undecodable(kind.__name__, error))
    except InferenceError as error:
        await abort(context, error)
