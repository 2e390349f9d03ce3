"""The little that inferlane needs of an accelerator. `tests/devices` has the contract."""

from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from inferlane.core.arrays import Array, DeviceArray, Event
from inferlane.core.spec import Shape


class Stream(Protocol):
    """A queue of device work. It runs in order, later, and in no order with other streams."""

    @property
    def handle(self) -> int:
        """The stream's number in DLPack."""

    def record(self) -> Event:
        """The point after everything that is queued so far."""

    def wait(self, event: Event) -> None:
        """Hold later work back until the event is done. Does not block the caller."""

    def copy(self, target: Array, source: Array) -> None:
        """Queue a copy. A host side must be pinned; both must live until it has run."""

    def activate(self) -> AbstractContextManager[object]:
        """Make this the calling thread's current stream, and its device the current one."""


class Device(Protocol):
    def new_stream(self) -> Stream: ...

    def current_stream(self) -> Stream: ...

    def stream_for(self, handle: int) -> Stream: ...

    def allocate(self, datatype: str, shape: Shape, stream: Stream) -> DeviceArray:
        """Memory for work on `stream`. Once dropped it is reused with no regard for others."""

    def allocate_pinned(self, size: int) -> NDArray[np.uint8]: ...


class Platform(Protocol):
    """All the devices of a worker."""

    def open(self, device_id: int) -> Device: ...

    def fault(self) -> str | None:
        """What has made the devices unusable for this process, if anything has."""
