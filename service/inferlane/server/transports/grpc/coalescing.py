"""Lets a stream's messages that are ready together share a write to the socket.

gRPC has a flag for that, but grpc.aio sets no flag other than the one against compression. That
one is of no use here, so it is given the other's value. Should a later gRPC not heed the change,
messages are merely written one by one.
"""

import sys
from typing import Any

from inferlane.server.transports.grpc.status import Context

# Each takes some tens of microseconds, so none is held for more than about a millisecond.
MAX_SHARING = 32
# A few messages go one by one, since a client with few requests in flight is waiting for each.
MIN_WAITING = 4

_FLAGS: Any = getattr(sys.modules.get("grpc._cython.cygrpc"), "WriteFlag", None)
_IS_POSSIBLE = hasattr(_FLAGS, "buffer_hint")
if _IS_POSSIBLE:
    _FLAGS.no_compress = _FLAGS.buffer_hint


def hold_next_message(context: Context) -> None:
    """Until the one after it, which must follow at once."""
    if _IS_POSSIBLE:
        context.disable_next_message_compression()
