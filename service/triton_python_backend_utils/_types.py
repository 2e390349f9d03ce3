"""Conversions between Triton's names for types and numpy's."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferlane.core import datatypes, strings

TRITON_STRING_TO_NUMPY: dict[str, type] = {
    datatypes.to_config_name(name): bool if name == "BOOL" else dtype.type
    for name, dtype in datatypes.STORAGE.items()
    if name != datatypes.BF16
}
_BY_NUMBER: dict[int, type] = {
    datatypes.NUMBERS[name]: dtype.type
    for name, dtype in datatypes.STORAGE.items()
    if name != datatypes.BF16
}


def triton_string_to_numpy(triton_type_string: str) -> type:
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> type | None:
    return _BY_NUMBER.get(data_type)


def numpy_to_triton_type(data_type: Any) -> int | None:
    if not isinstance(data_type, type | np.dtype):
        return None
    name = datatypes.from_dtype(np.dtype(data_type))
    return datatypes.NUMBERS[name] if name else None


def serialize_byte_tensor(input_tensor: NDArray[Any]) -> bytes | None:
    """The wire form of an array of strings; None for any other array."""
    if input_tensor.dtype.kind not in "OS":
        return None
    return strings.pack(input_tensor.ravel().tolist())


def deserialize_bytes_tensor(encoded_tensor: Any) -> NDArray[np.object_]:
    """A flat array of the `bytes` in a BYTES tensor's wire form."""
    return np.array(strings.unpack(bytes(encoded_tensor)), dtype=np.object_)
