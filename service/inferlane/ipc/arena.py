"""Shared memory for large tensors: one anonymous, sparse file that every process inherits.

A buffer is just an offset, so handing one on passes no descriptor. Each process allocates from
a region of its own and needs no other's consent. Only touched pages take memory, and the kernel
frees the file when the last process ends, however it ends.
"""

import ctypes
import mmap
import os
import threading
from collections import defaultdict

# Below this size, a copy through the socket is cheaper than a buffer's bookkeeping.
MIN_SHARED_BYTES = 32 << 10
REGION_BYTES = 1 << 40

_SLAB_BYTES = 64 << 20
_MAX_IDLE_BYTES = 128 << 20
_PUNCH_HOLE = 0x03  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE


def _capacity(size: int) -> int:
    return 1 << (size - 1).bit_length()


class Arena:
    """One process's window on the file."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._slabs: dict[tuple[int, int], tuple[memoryview, int]] = {}
        self._fallocate = ctypes.CDLL(None).fallocate
        self._fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)

    def view(self, offset: int, size: int) -> memoryview:
        memory, _, start = self._locate(offset, size)
        return memory[start : start + size]

    def address(self, offset: int, size: int) -> int:
        _, base, start = self._locate(offset, size)
        return base + start

    def discard(self, offset: int, size: int) -> None:
        """Give the pages back to the system."""
        self._fallocate(self.fd, _PUNCH_HOLE, offset, size)

    def _locate(self, offset: int, size: int) -> tuple[memoryview, int, int]:
        # Buffers are aligned to their capacity, so none straddles two slabs. A mapping holds a
        # descriptor, which is why there is one for a slab and not one for a buffer.
        length = _SLAB_BYTES if size <= _SLAB_BYTES else _capacity(size)
        start = offset % length
        key = (offset - start, length)
        if (slab := self._slabs.get(key)) is None:
            memory = memoryview(mmap.mmap(self.fd, length, offset=key[0]))
            base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
            slab = self._slabs.setdefault(key, (memory, base))
        return slab[0], slab[1], start


class Allocator:
    """Hands out and recycles the buffers of one region. Safe from threads and finalizers."""

    def __init__(self, arena: Arena, region: int) -> None:
        self._arena = arena
        self._next = region * REGION_BYTES
        self._end = self._next + REGION_BYTES
        self._warm: defaultdict[int, list[int]] = defaultdict(list)
        self._cold: defaultdict[int, list[int]] = defaultdict(list)
        self._idle_bytes = 0
        self._lock = threading.RLock()

    def store(self, data: bytes | memoryview) -> int:
        """Copy flat bytes into a buffer and return its offset."""
        offset = self._take(_capacity(len(data)))
        self._arena.view(offset, len(data))[:] = data
        return offset

    def free(self, offset: int, size: int) -> None:
        capacity = _capacity(size)
        with self._lock:
            if self._idle_bytes + capacity <= _MAX_IDLE_BYTES or self._make_room(capacity):
                self._idle_bytes += capacity
                self._warm[capacity].append(offset)
            else:
                self._discard(offset, capacity)

    def _make_room(self, capacity: int) -> bool:
        """Idle buffers of other sizes give way, or one burst would fill the cache for good."""
        if (len(self._warm[capacity]) + 1) * capacity > _MAX_IDLE_BYTES:
            return False
        for other in sorted(self._warm.keys() - {capacity}, reverse=True):
            warm = self._warm[other]
            while warm and self._idle_bytes + capacity > _MAX_IDLE_BYTES:
                self._idle_bytes -= other
                self._discard(warm.pop(), other)
        return True

    def _discard(self, offset: int, capacity: int) -> None:
        self._arena.discard(offset, capacity)
        self._cold[capacity].append(offset)

    def _take(self, capacity: int) -> int:
        with self._lock:
            if warm := self._warm[capacity]:
                self._idle_bytes -= capacity
                return warm.pop()
            if cold := self._cold[capacity]:
                return cold.pop()
            offset = -(-self._next // capacity) * capacity
            if offset + capacity > self._end:
                raise MemoryError(f"no shared buffer of {capacity} bytes is left")
            self._next = offset + capacity
            return offset


def create_arena(regions: int) -> Arena | None:
    """None where the system has no such file; tensors then travel inside the messages."""
    try:
        fd = os.memfd_create("inferlane-tensors")
    except (AttributeError, OSError):
        return None
    try:
        os.ftruncate(fd, regions * REGION_BYTES)
    except OSError:  # a limit on file size
        os.close(fd)
        return None
    return Arena(fd)
