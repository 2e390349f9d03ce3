"""Tensor contents as a worker holds them: in host memory or on a device."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from inferlane.core import strings
from inferlane.core.datatypes import BYTES, STORAGE
from inferlane.core.request import TensorParameters
from inferlane.core.spec import Shape

T = TypeVar("T")


class Event(Protocol):
    """A point in a device stream."""

    def synchronize(self) -> None:
        """Block this thread until the stream has passed the point."""


@dataclass(slots=True)
class HostArray:
    datatype: str
    values: NDArray[Any]  # C-contiguous
    shared: bool = False  # somebody else reads this memory
    # Sent with an output. An input's stay with its task, so that an echo does not return them.
    parameters: TensorParameters = ()

    @property
    def shape(self) -> Shape:
        return self.values.shape

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    @property
    def address(self) -> int:
        return self.values.ctypes.data

    def reshaped(self, shape: Shape) -> "HostArray":
        return HostArray(self.datatype, self.values.reshape(shape), self.shared)

    def rows(self, start: int, stop: int) -> "HostArray":
        return HostArray(self.datatype, self.values[start:stop], self.shared)


@dataclass(slots=True)
class DeviceArray:
    datatype: str
    shape: Shape  # C-contiguous
    address: int
    device_id: int
    owner: object  # keeps the memory alive
    ready: Event | None = None  # readers on any stream must wait for it
    shared: bool = False
    parameters: TensorParameters = ()

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * STORAGE[self.datatype].itemsize

    def reshaped(self, shape: Shape) -> "DeviceArray":
        return replace(self, shape=shape)

    def rows(self, start: int, stop: int) -> "DeviceArray":
        row_bytes = math.prod(self.shape[1:]) * STORAGE[self.datatype].itemsize
        shape = (stop - start, *self.shape[1:])
        return replace(self, shape=shape, address=self.address + start * row_bytes)


Array: TypeAlias = HostArray | DeviceArray


@dataclass(slots=True, repr=False)
class Lease(Generic[T]):
    """The owner of borrowed memory. It calls `release(buffer)` when its last user drops it."""

    buffer: T
    release: Callable[[T], None]

    def __del__(self) -> None:
        self.release(self.buffer)


def view_memory(address: int, datatype: str, shape: Shape, owner: object) -> NDArray[Any]:
    """A writable array over existing memory. `owner` lives until the last view of it is gone."""
    if 0 in shape:  # its address may be null
        return np.empty(shape, STORAGE[datatype])
    interface = {
        "version": 3,
        "data": (address, False),
        "shape": shape,
        "typestr": STORAGE[datatype].str,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def from_bytes(datatype: str, shape: Shape, data: bytes) -> NDArray[Any]:
    """A private, writable array. Raises ValueError if the data does not fill the shape."""
    if datatype != BYTES:
        return np.ndarray(shape, STORAGE[datatype], bytearray(data))
    elements = strings.unpack(data, math.prod(shape))
    values = np.empty(len(elements), np.object_)
    values[:] = elements
    return values.reshape(shape)


def as_bytes(values: NDArray[Any]) -> NDArray[np.uint8]:
    """The memory of a contiguous numeric array, flat and without a copy."""
    return values.reshape(-1).view(np.uint8)
