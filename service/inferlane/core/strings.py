"""The wire form of a BYTES tensor: each element follows its little-endian 32-bit length."""

import struct
from collections.abc import Iterable

_LENGTH = struct.Struct("<I")
PREFIX_SIZE = _LENGTH.size


def pack(elements: Iterable[object]) -> bytes:
    """Bytes are kept; anything else is sent as its `str`, as Triton does."""
    parts: list[bytes] = []
    for element in elements:
        data = element if isinstance(element, bytes) else str(element).encode()
        parts += (_LENGTH.pack(len(data)), data)
    return b"".join(parts)


def unpack(data: bytes, count: int | None = None) -> list[bytes]:
    """Split `data`, raising ValueError unless it is whole and holds `count` elements."""
    elements: list[bytes] = []
    position, size = 0, len(data)
    while position < size:
        if len(elements) == count:
            raise ValueError(f"got {size - position} more bytes after the last one")
        start = position + PREFIX_SIZE
        if start > size:
            raise ValueError(f"the data ends inside the length of element {len(elements)}")
        position = start + _LENGTH.unpack_from(data, position)[0]
        if position > size:
            raise ValueError(
                f"element {len(elements)} claims {position - start} bytes "
                f"but only {size - start} remain"
            )
        elements.append(data[start:position])
    if count is not None and len(elements) != count:
        raise ValueError(f"got {len(elements)}")
    return elements


def count_mismatch(name: str, count: int, cause: object) -> str:
    return f"expected {count} string elements for inference input '{name}', {cause}"
