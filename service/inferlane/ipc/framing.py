"""Messages as bytes on a stream socket: a length, then every message that was ready."""

import marshal
import struct
from collections.abc import Iterable
from typing import Any, get_args

from inferlane.ipc.messages import Message

READ_SIZE = 256 << 10

_LENGTH = struct.Struct("<Q")
_MARSHAL_VERSION = 4  # read by every Python 3 that a worker may run on
_TYPES: tuple[Any, ...] = get_args(Message)
_NUMBERS = {kind: number for number, kind in enumerate(_TYPES)}


def encode(messages: Iterable[Message]) -> bytes:
    body = marshal.dumps([(_NUMBERS[type(m)], m[:]) for m in messages], _MARSHAL_VERSION)
    return _LENGTH.pack(len(body)) + body


class Decoder:
    """Turns a byte stream, split anywhere, back into messages."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes | memoryview) -> list[Message]:
        buffer = self._buffer
        if not buffer and len(data) > _LENGTH.size == len(data) - _LENGTH.unpack_from(data)[0]:
            whole = marshal.loads(data[_LENGTH.size :])  # the usual case: one frame
            return [tuple.__new__(_TYPES[number], fields) for number, fields in whole]
        buffer += data
        messages: list[Message] = []
        position, size = 0, len(buffer)
        while (start := position + _LENGTH.size) <= size:
            end = start + _LENGTH.unpack_from(buffer, position)[0]
            if end > size:
                break
            for number, fields in marshal.loads(buffer[start:end]):
                messages.append(tuple.__new__(_TYPES[number], fields))
            position = end
        del buffer[:position]
        return messages
