"""DLPack import and export without torch and without a copy.

numpy makes and consumes the capsules, and so owns their deleters. It knows neither bfloat16
nor devices, so those fields of a capsule are rewritten on the way in and out. numpy never reads
the memory, which is why a device address can pass through it.
"""

import ctypes
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from inferlane.core.arrays import Array, DeviceArray, HostArray, view_memory
from inferlane.core.datatypes import BF16, BYTES, STORAGE
from inferlane.core.spec import Shape

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13

_INT, _UINT, _FLOAT, _BFLOAT, _BOOL = 0, 1, 2, 4, 6
_CODES = {"i": _INT, "u": _UINT, "f": _FLOAT, "b": _BOOL}
_ELEMENTS = {
    name: (_BFLOAT if name == BF16 else _CODES[dtype.kind], dtype.itemsize * 8)
    for name, dtype in STORAGE.items()
    if name != BYTES
}
_DATATYPES = {element: name for name, element in _ELEMENTS.items()}
_CAPSULE_NAME = b"dltensor"

# Models match on these texts, which are Triton's.
NO_STRINGS = "DLPack does not have support for string tensors."
NOT_CONTIGUOUS = (
    "DLPack tensor is not contiguous. Only contiguous DLPack tensors that are stored "
    "in C-Order are supported."
)


class DLPackError(Exception):
    """The tensor cannot cross by DLPack."""


class _Header(ctypes.Structure):
    """`DLTensor`, with which a capsule's `DLManagedTensor` begins."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


# Our own prototypes: those on `ctypes.pythonapi` are shared with the model's libraries.
_is_valid = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Offer:
    """Makes a bare capsule acceptable to `np.from_dlpack`."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, /, **options: object) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return (CPU, 0)


def device_of(array: Array) -> tuple[int, int]:
    return (CUDA, array.device_id) if isinstance(array, DeviceArray) else (CPU, 0)


def export(array: Array) -> Any:
    """A legacy capsule over the array's memory. Ordering device work is the caller's job."""
    if array.datatype == BYTES:
        raise DLPackError(NO_STRINGS)
    owner = array.owner if isinstance(array, DeviceArray) else array.values
    capsule = view_memory(array.address, array.datatype, array.shape, owner).__dlpack__()
    header = _header(capsule)
    header.code, header.bits = _ELEMENTS[array.datatype]
    header.device_type, header.device_id = device_of(array)
    if isinstance(array, DeviceArray):
        header.data = array.address or None
    return capsule


def adopt(capsule: object) -> Array:
    """Consume a legacy capsule. A refused one is left as it was."""
    header = _header(capsule)
    datatype = _DATATYPES.get((header.code, header.bits)) if header.lanes == 1 else None
    if datatype is None:
        raise DLPackError(
            f"DLPack type code {header.code} with {header.bits} bits and {header.lanes} lanes "
            "has no Triton datatype."
        )
    device_type, device_id = header.device_type, header.device_id
    if device_type not in (CPU, CUDA, CUDA_HOST, CUDA_MANAGED):
        raise DLPackError(f"DLPack device type {device_type} is not supported; use CPU or CUDA.")
    shape = tuple(header.shape[: header.ndim]) if header.ndim else ()
    if header.strides and not _is_contiguous(shape, tuple(header.strides[: header.ndim])):
        raise DLPackError(NOT_CONTIGUOUS)
    address = (header.data or 0) + header.byte_offset

    header.code, header.device_type, header.device_id = _UINT, CPU, 0
    owner = _Opaque(np.from_dlpack(_Offer(capsule)))
    # The producer's deleter may read these fields.
    header.code = _ELEMENTS[datatype][0]
    header.device_type, header.device_id = device_type, device_id

    if device_type in (CUDA, CUDA_MANAGED):
        return DeviceArray(datatype, shape, address, device_id, owner)
    return HostArray(datatype, view_memory(address, datatype, shape, owner))


@dataclass(slots=True, repr=False)
class _Opaque:
    """Hides an array from `repr`, which would read a device address as host memory."""

    array: object


def _header(capsule: object) -> _Header:
    if not _is_valid(capsule, _CAPSULE_NAME):
        raise DLPackError(
            "expected an unused DLPack capsule or an object with __dlpack__, "
            f"got {type(capsule).__name__}. A capsule can be consumed only once."
        )
    return _Header.from_address(_get_pointer(capsule, _CAPSULE_NAME))


def _is_contiguous(shape: Shape, strides: Shape) -> bool:
    return 0 in shape or all(
        size == 1 or stride == math.prod(shape[axis + 1 :])
        for axis, (size, stride) in enumerate(zip(shape, strides, strict=True))
    )
