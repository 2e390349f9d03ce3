"""Reads from an ONNX file what ONNX Runtime does not tell. A worker may not import protobuf."""

import contextlib
import mmap
from collections.abc import Iterator
from pathlib import Path

# Field numbers in onnx.proto.
_GRAPH_INPUT = (7, 11)
_NAME = 1
_TENSOR_SHAPE = (2, 1, 2)


def inputs_of_unknown_rank(file: Path) -> set[str]:
    """ONNX Runtime shows these as it shows scalars. Empty for a file in its own `.ort` format."""
    names: set[str] = set()
    with (
        file.open("rb") as stream,
        mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data,
        contextlib.suppress(IndexError, KeyError),
    ):
        for tensor in _find(data, slice(0, len(data)), *_GRAPH_INPUT):
            if not any(_find(data, tensor, *_TENSOR_SHAPE)):
                names.update(data[at].decode(errors="replace") for at in _find(data, tensor, _NAME))
    return names


def _find(data: mmap.mmap, message: slice, number: int, *deeper: int) -> Iterator[slice]:
    """Where the fields are that these numbers lead to."""
    at = message.start
    while at < message.stop:
        tag, at = _varint(data, at)
        if tag & 7 == 0:
            _, at = _varint(data, at)
            continue
        size, at = _varint(data, at) if tag & 7 == 2 else ({1: 8, 5: 4}[tag & 7], at)
        field, at = slice(at, at + size), at + size
        if tag >> 3 == number:
            yield from _find(data, field, *deeper) if deeper else [field]


def _varint(data: mmap.mmap, at: int) -> tuple[int, int]:
    value = shift = 0
    while data[at] & 0x80:
        value, shift, at = value | (data[at] & 0x7F) << shift, shift + 7, at + 1
    return value | data[at] << shift, at + 1
