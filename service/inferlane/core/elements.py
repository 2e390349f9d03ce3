"""Converts between a tensor's bytes and its elements as JSON values."""

import itertools
import math
import struct
from typing import Any

import numpy as np

from inferlane.core import strings
from inferlane.core.datatypes import BF16, BYTES, STORAGE, widen_bf16
from inferlane.core.documents import overflowed, shown
from inferlane.core.spec import Shape

_FORMATS = dict(zip(STORAGE, "?BHIQbhiqefd", strict=False))
MAX_RANK = 64
_TOO_DEEP = f"it is nested more than {MAX_RANK} deep"
# Triton's phrases, which clients match.
NOT_A_STRING = "attempt to access JSON non-string as string"
_NOT_A_BOOL = "attempt to access JSON non-boolean as boolean"


def flatten(data: list[Any]) -> tuple[list[Any], Shape | None]:
    """The elements in order, and the shape of their nesting if it is regular."""
    shape: Shape | None = (len(data),)
    for depth in range(1, MAX_RANK + 1):
        kinds = set(map(type, data))
        if list not in kinds:
            return data, shape
        if len(kinds) > 1:
            return _gather(data, depth, []), None
        if shape:
            shape = (*shape, len(data[0])) if len(set(map(len, data))) == 1 else None
        data = list(itertools.chain.from_iterable(data))
    raise ValueError(_TOO_DEEP)


def _gather(data: list[Any], depth: int, found: list[Any]) -> list[Any]:
    """Visits each element once. Level by level, one deep list would cost 64 passes over all."""
    if depth > MAX_RANK:
        raise ValueError(_TOO_DEEP)
    for item in data:
        if type(item) is list:
            _gather(item, depth + 1, found)
        else:
            found.append(item)
    return found


def pack(datatype: str, elements: list[Any]) -> bytes:
    """Raises ValueError if one of them is not of the datatype, or outside its range."""
    if datatype == BYTES:
        _require(elements, {str}, "strings", NOT_A_STRING)
        try:
            return strings.pack(elements)
        except UnicodeEncodeError:
            raise ValueError("it has a lone surrogate, which is not text") from None
    if datatype == BF16:  # rounded to the nearest, ties to even
        bits = np.frombuffer(pack("FP32", elements), np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).tobytes()
    kind, code = STORAGE[datatype].kind, _FORMATS[datatype]
    if kind == "f":
        _require(elements, {int, float}, "numbers")
    elif kind == "b":
        _require(elements, {bool}, "true or false", _NOT_A_BOOL)
    else:
        _require(elements, {int}, "integers")
    try:
        data = struct.pack(f"<{len(elements)}{code}", *elements)
        if kind != "f" or math.isfinite(sum(elements)):
            return data
    except (struct.error, OverflowError):
        data = b""
    for element in elements:
        if not _fits(code, element):
            value = "a number" if overflowed(element) else None
            raise ValueError(f"{value or shown(element)} is outside the range of {datatype}")
    return data or struct.pack(f"<{len(elements)}{code}", *elements)


def unpack(datatype: str, data: bytes | memoryview) -> list[Any]:
    """A flat list. Raises UnicodeDecodeError for BYTES that are not text."""
    if datatype == BYTES:
        return [element.decode() for element in strings.unpack(bytes(data))]
    elements: list[Any] = widen_bf16(datatype, np.frombuffer(data, STORAGE[datatype])).tolist()
    return elements


def _require(elements: list[Any], kinds: set[type], name: str, phrase: str = "") -> None:
    if not kinds.issuperset(map(type, elements)):
        stray = next(element for element in elements if type(element) not in kinds)
        raise ValueError(f"expected {name}, got {shown(stray)}" + (phrase and f" ({phrase})"))


def _fits(code: str, element: float) -> bool:
    try:
        struct.pack(f"<{code}", element)
    except (struct.error, OverflowError):
        return False
    return not overflowed(element)
