"""CUDA devices, through torch. Imported only by a worker that meets one.

A thread starts on GPU 0, and many calls open a context on the thread's current device. So each
call here names its device, and leaves the thread's as it was: a Python model may rely on that.
"""

import contextlib
import threading
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from inferlane.core import dlpack
from inferlane.core.arrays import Array, DeviceArray, Event, HostArray, as_bytes
from inferlane.core.spec import Shape
from inferlane.worker.devices.cuda_ipc import CudaIpc

_LEGACY_DEFAULT = 1  # DLPack's number for the default stream, which torch calls 0

# CUDA aborts a graph's capture if any thread of the process waits for the whole device meanwhile.
capture_lock = threading.Lock()


class CudaEvent(torch.cuda.Event):
    def synchronize(self) -> None:
        with torch.cuda.device(self.device):  # torch does this for `record` and `wait`, not here
            super().synchronize()


class CudaStream:
    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream
        self.handle: int = stream.cuda_stream or _LEGACY_DEFAULT

    def record(self) -> Event:
        # A blocking event sleeps; the default kind spins on a core that a model could use.
        event = CudaEvent(blocking=True)  # type: ignore[no-untyped-call]
        event.record(self._stream)
        return event

    def wait(self, event: Event) -> None:
        assert isinstance(event, torch.cuda.Event)
        self._stream.wait_event(event)

    def copy(self, target: Array, source: Array) -> None:
        with self.activate():
            _raw(target).copy_(_raw(source), non_blocking=True)

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        # Alone, `torch.cuda.stream` ends by selecting the earlier device, which opens its context.
        with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
            yield


class CudaDevice:
    def __init__(self, device_id: int) -> None:
        if not torch.cuda.is_available():
            raise RuntimeError(
                f"GPU {device_id} is needed, but torch {torch.__version__} cannot use CUDA here; "
                "install a CUDA build of torch"
            )
        self._id = device_id
        self._device = torch.device("cuda", device_id)

    def open_ipc(self) -> CudaIpc:
        return CudaIpc(self._id)

    def new_stream(self) -> CudaStream:
        return CudaStream(torch.cuda.Stream(self._device))  # type: ignore[no-untyped-call]

    def current_stream(self) -> CudaStream:
        return CudaStream(torch.cuda.current_stream(self._device))

    def make_current(self) -> None:
        torch.cuda.set_device(self._device)

    def synchronize(self) -> None:
        with capture_lock:
            torch.cuda.synchronize(self._device)

    def allocate(self, datatype: str, shape: Shape, stream: object) -> DeviceArray:
        assert isinstance(stream, CudaStream)
        array = DeviceArray(datatype, shape, 0, self._id, None)
        with stream.activate():
            memory = torch.empty(array.nbytes, dtype=torch.uint8, device=self._device)
        array.address, array.owner = memory.data_ptr(), memory
        return array

    def allocate_pinned(self, size: int) -> NDArray[np.uint8]:
        with torch.cuda.device(self._device):
            return torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy()


def empty_cache(device_id: int) -> None:
    """Empties torch's cache on every device. `device_id` is any one that has a context."""
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        with capture_lock, torch.cuda.device(device_id):
            torch.cuda.empty_cache()


def _raw(array: Array) -> torch.Tensor:
    if isinstance(array, HostArray):
        return torch.from_numpy(as_bytes(array.values))
    flat = DeviceArray("UINT8", (array.nbytes,), array.address, array.device_id, array.owner)
    return torch.utils.dlpack.from_dlpack(dlpack.export(flat))
