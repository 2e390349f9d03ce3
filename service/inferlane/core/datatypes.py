"""The protocol's datatypes, which travel under their v2 names."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

BYTES = "BYTES"
BF16 = "BF16"

# How elements are held in memory. numpy has no bfloat16, so BF16 is held as its bits.
STORAGE: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    "UINT8": np.dtype(np.uint8),
    "UINT16": np.dtype(np.uint16),
    "UINT32": np.dtype(np.uint32),
    "UINT64": np.dtype(np.uint64),
    "INT8": np.dtype(np.int8),
    "INT16": np.dtype(np.int16),
    "INT32": np.dtype(np.int32),
    "INT64": np.dtype(np.int64),
    "FP16": np.dtype(np.float16),
    "FP32": np.dtype(np.float32),
    "FP64": np.dtype(np.float64),
    BYTES: np.dtype(np.object_),
    BF16: np.dtype(np.uint16),
}

# Triton's type numbers follow the order above.
NUMBERS = {name: number for number, name in enumerate(STORAGE, start=1)}

_BY_DTYPE = {dtype: name for name, dtype in STORAGE.items() if name != BF16}


def from_dtype(dtype: np.dtype[Any]) -> str | None:
    """The datatype that carries this numpy dtype, if there is one."""
    if name := _BY_DTYPE.get(dtype):
        return name
    if dtype.kind == "S":
        return BYTES
    return BF16 if dtype.name == "bfloat16" else None


def widen_bf16(datatype: str, values: NDArray[Any]) -> NDArray[Any]:
    """BF16 bits as float32, which numpy can compute with. Other datatypes pass unchanged."""
    return (values.astype(np.uint32) << 16).view(np.float32) if datatype == BF16 else values


def from_config_name(name: str) -> str:
    return BYTES if name == "TYPE_STRING" else name.removeprefix("TYPE_")


def to_config_name(datatype: str) -> str:
    return "TYPE_STRING" if datatype == BYTES else f"TYPE_{datatype}"
