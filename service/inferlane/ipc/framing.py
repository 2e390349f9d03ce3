"""Messages as bytes on a stream socket: a length, then every message that was ready."""

import marshal
import struct
from collections.abc import Iterable
from typing import Any, get_args

from inferlane.ipc.messages import Message

READ_SIZE = 256 << 10

_LENGTH = struct.Struct("<Q")
_LENGTH_BYTES = _LENGTH.size
_MARSHAL_VERSION = 4  # read by every Python 3 that a worker may run on
_TYPES: tuple[Any, ...] = get_args(Message)
_NUMBERS = {kind: number for number, kind in enumerate(_TYPES)}


def encode(messages: Iterable[Message]) -> bytes:
    numbered = []
    for message in messages:
        numbered.append((_NUMBERS[type(message)], message[:]))
    body = marshal.dumps(numbered, _MARSHAL_VERSION)
    return _LENGTH.pack(len(body)) + body


class Decoder:
    """Turns a byte stream, split anywhere, back into messages."""

    def __init__(self) -> None:
        self._partial = bytearray()  # the start of a frame

    def feed(self, data: bytes | memoryview | bytearray) -> list[Message]:
        if partial := self._partial:
            partial += data
            data = partial
        messages: list[Message] = []
        position, size = 0, len(data)
        while (start := position + _LENGTH_BYTES) <= size:
            end = start + _LENGTH.unpack_from(data, position)[0]
            if end > size:
                break
            for number, fields in marshal.loads(data[start:end]):
                messages.append(tuple.__new__(_TYPES[number], fields))
            position = end
        if partial:
            del partial[:position]
        elif position < size:
            partial += data[position:]
        return messages
