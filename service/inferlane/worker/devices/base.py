"""The little that inferlane needs of an accelerator. `tests/worker/devices` has the contract."""

from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from inferlane.core.arrays import Array, DeviceArray, Event
from inferlane.core.spec import Shape


class Stream(Protocol):
    """A queue of device work. It runs in order, later, and in no order with other streams."""

    handle: int  # the stream's number in DLPack

    def record(self) -> Event:
        """The point after everything that is queued so far."""

    def wait(self, event: Event) -> None:
        """Hold later work back until the event is done. Does not block the caller."""

    def copy(self, target: Array, source: Array) -> None:
        """Queue a copy. A host side must be pinned; both must live until it has run."""

    def activate(self) -> AbstractContextManager[object]:
        """Make this the calling thread's current stream, and its device the current one."""


class IpcEvent(Protocol):
    """An event that other processes can open."""

    def record(self, stream: Stream) -> None:
        """Move it to the point after everything that is queued on the stream so far."""

    def query(self) -> bool:
        """Whether its latest record has been passed."""


class Ipc(Protocol):
    """Memory and events that pass between processes as handles.

    A process cannot open its own handle. What it has opened is undefined once the exporter has
    died, and is closed when it is dropped. Methods raise MemoryError or RuntimeError.
    """

    def allocate(self, size: int) -> tuple[DeviceArray, bytes]:
        """Flat bytes that are an allocation of their own, and their handle."""

    def open_memory(self, handle: bytes) -> DeviceArray:
        """The whole allocation, as flat bytes."""

    def new_event(self) -> tuple[IpcEvent, bytes]: ...

    def open_event(self, handle: bytes) -> IpcEvent: ...


class Device(Protocol):
    def open_ipc(self) -> Ipc: ...

    def new_stream(self) -> Stream: ...

    def current_stream(self) -> Stream: ...

    def make_current(self) -> None:
        """Make this the device on which the calling thread's libraries work by default."""

    def synchronize(self) -> None:
        """Block this thread until what any library has queued so far, on any stream, is done."""

    def allocate(self, datatype: str, shape: Shape, stream: Stream) -> DeviceArray:
        """Memory for work on `stream`. Once dropped it is reused with no regard for others."""

    def allocate_pinned(self, size: int) -> NDArray[np.uint8]: ...


class Platform(Protocol):
    """All the devices of a worker."""

    def open(self, device_id: int) -> Device: ...

    def fault(self) -> str | None:
        """What has made the devices unusable for this process, if anything has."""

    def release_memory(self) -> None:
        """Give the driver the freed memory that libraries keep for reuse.

        It may change the calling thread's current device.
        """
