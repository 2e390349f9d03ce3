"""Between numpy arrays and the protocol's tensors."""

import math
import struct
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from inferlane_client._errors import ModelError
from inferlane_client._messages import Tensor

Array: TypeAlias = NDArray[Any]

BYTES, BF16 = "BYTES", "BF16"
DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
}
_DATATYPES = {(dtype.kind, dtype.itemsize): name for name, dtype in DTYPES.items()}
_LENGTH = struct.Struct("<I")


def datatype_of(array: Array) -> str | None:
    if array.dtype.kind in "OSUT":
        return BYTES
    # numpy has no such type of its own; this is the one from ml_dtypes.
    if array.dtype.kind == "V" and array.dtype.name == "bfloat16":
        return BF16
    return _DATATYPES.get((array.dtype.kind, array.dtype.itemsize))


def to_tensor(name: str, datatype: str, array: Array) -> Tensor:
    """Raises ValueError for an element of BYTES that is no string."""
    if datatype == BYTES:
        data = _pack(array)
    elif datatype == BF16:
        data = _round_to_bf16(array).tobytes()
    else:
        data = array.astype(DTYPES[datatype], copy=False).tobytes()
    return Tensor(name, datatype, array.shape, data)


def to_array(tensor: Tensor) -> Array:
    """A writable array. BF16 is widened to float32, which loses nothing."""
    try:
        if tensor.datatype == BYTES:
            flat = np.array(_unpack(bytes(tensor.data)), object)
        elif tensor.datatype == BF16:
            flat = (np.frombuffer(tensor.data, "<u2").astype(np.uint32) << 16).view(np.float32)
        else:
            flat = np.frombuffer(tensor.data, DTYPES[tensor.datatype]).copy()
        if flat.size != math.prod(tensor.shape):
            raise ValueError
        return flat.reshape(tensor.shape)
    except (KeyError, ValueError, struct.error):
        raise ModelError(
            f"the {len(tensor.data)} bytes of output {tensor.name!r} are not a {tensor.datatype} "
            f"tensor of shape {list(tensor.shape)}"
        ) from None


def _round_to_bf16(array: Array) -> Array:
    """To the nearest, and to even on a tie."""
    floats = array.astype(np.float32).reshape(-1)
    bits = floats.view(np.uint32)
    rounded = (bits + (bits >> 16 & 1) + 0x7FFF) >> 16
    return np.where(np.isnan(floats), 0x7FC0, rounded).astype("<u2")


def _pack(array: Array) -> bytes:
    parts: list[bytes | bytearray] = []
    for element in array.reshape(-1).tolist():
        data = element.encode() if isinstance(element, str) else element
        if not isinstance(data, bytes | bytearray):
            raise ValueError(f"expected str or bytes elements, got {type(element).__name__}")
        parts += (_LENGTH.pack(len(data)), data)
    return b"".join(parts)


def _unpack(data: bytes) -> list[bytes]:
    elements, position = [], 0
    while position < len(data):
        start = position + _LENGTH.size
        position = start + _LENGTH.unpack_from(data, position)[0]
        elements.append(data[start:position])
    if position > len(data):
        raise ValueError
    return elements
