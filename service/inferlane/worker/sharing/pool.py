"""The memory and events that a worker lets others open, on one GPU."""

import threading
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from inferlane.core.arrays import DeviceArray, Lease
from inferlane.worker.devices.base import Ipc, IpcEvent

_MIN_SEGMENT_BYTES = 64 << 20
_MAX_BYTES = 1 << 30
_MAX_SLOTS = 256
_ALIGNMENT = 512


class Slot(NamedTuple):
    memory: DeviceArray  # the slot returns to the pool when this is dropped
    memory_handle: bytes
    offset: int
    event: IpcEvent
    event_handle: bytes


@dataclass(slots=True)
class _Segment:
    memory: DeviceArray
    handle: bytes
    used: dict[int, int] = field(default_factory=dict)  # the end of each slot, by its start

    def first_fit(self, size: int) -> int | None:
        offset = 0
        for start, end in sorted(self.used.copy().items()):
            if offset + size <= start:
                break
            offset = -(-end // _ALIGNMENT) * _ALIGNMENT
        return offset if offset + size <= self.memory.nbytes else None


class ExportPool:
    """It frees nothing while the worker lives, so a reader may keep what it has opened.

    Each new segment doubles the pool, so there are few handles to open.
    """

    def __init__(self, ipc: Ipc) -> None:
        self._ipc = ipc
        self._segments: list[_Segment] = []
        self._idle_events: list[tuple[IpcEvent, bytes]] = []
        self._lock = threading.Lock()  # a slot returns without it, since a finalizer does that

    @property
    def slots_in_use(self) -> int:
        return sum(len(segment.used) for segment in self._segments)

    def take(self, size: int) -> Slot:
        """Raises MemoryError if the pool or the GPU is full."""
        with self._lock:
            if self.slots_in_use >= _MAX_SLOTS:
                raise MemoryError(f"{_MAX_SLOTS} tensors are exported already")
            segment, offset = self._find_room(size)
            event = self._idle_events.pop() if self._idle_events else self._ipc.new_event()
            segment.used[offset] = offset + size

        def give_back(offset: int) -> None:
            self._idle_events.append(event)
            del segment.used[offset]

        memory = replace(segment.memory.rows(offset, offset + size), owner=Lease(offset, give_back))
        return Slot(memory, segment.handle, offset, *event)

    def _find_room(self, size: int) -> tuple[_Segment, int]:
        for segment in self._segments:
            if (offset := segment.first_fit(size)) is not None:
                return segment, offset
        total = sum(segment.memory.nbytes for segment in self._segments)
        wanted = max(_MIN_SEGMENT_BYTES, total, 1 << (size - 1).bit_length())
        if (capacity := min(wanted, _MAX_BYTES - total)) < size:
            raise MemoryError(f"the {_MAX_BYTES} bytes for exported tensors are in use")
        self._segments.append(_Segment(*self._ipc.allocate(capacity)))
        return self._segments[-1], 0
