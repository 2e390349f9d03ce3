"""Reused pinned buffers. Pinning memory for each copy would cost more than the copy."""

import math
import threading
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from inferlane.core.arrays import HostArray, Lease, view_memory
from inferlane.core.datatypes import STORAGE
from inferlane.core.spec import Shape
from inferlane.worker.devices.base import Device

_MIN_BYTES = 4 << 10
_MAX_IDLE_BYTES = 1 << 30


class Staging:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._idle: defaultdict[int, list[NDArray[np.uint8]]] = defaultdict(list)
        self._idle_bytes = 0
        self._lock = threading.RLock()  # a finalizer may run while its own thread holds it

    def take(self, datatype: str, shape: Shape) -> HostArray:
        """A pinned array with stale contents. Its buffer comes back when it is dropped."""
        size = max(math.prod(shape) * STORAGE[datatype].itemsize, _MIN_BYTES)
        capacity = 1 << (size - 1).bit_length()
        with self._lock:
            buffer = self._idle[capacity].pop() if self._idle[capacity] else None
            if buffer is not None:
                self._idle_bytes -= capacity
        if buffer is None:
            buffer = self._device.allocate_pinned(capacity)
        lease = Lease(buffer, self.give_back)
        return HostArray(datatype, view_memory(buffer.ctypes.data, datatype, shape, lease))

    def give_back(self, buffer: NDArray[np.uint8]) -> None:
        with self._lock:
            if self._idle_bytes + buffer.size <= _MAX_IDLE_BYTES:
                self._idle_bytes += buffer.size
                self._idle[buffer.size].append(buffer)
