"""CUDA devices, through torch. Imported only by a worker that meets one."""

from contextlib import AbstractContextManager

import numpy as np
import torch
from numpy.typing import NDArray

from inferlane.core import dlpack
from inferlane.core.arrays import Array, DeviceArray, Event, HostArray, as_bytes
from inferlane.core.spec import Shape

# DLPack's numbers for CUDA's two default streams. torch calls the first one 0.
_LEGACY_DEFAULT, _PER_THREAD_DEFAULT = 1, 2


class CudaEvent:
    def __init__(self, stream: torch.cuda.Stream) -> None:
        # A blocking event sleeps; the default kind spins on a core that a model could use.
        self.event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        self.event.record(stream)

    def synchronize(self) -> None:
        self.event.synchronize()


class CudaStream:
    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream
        self.handle: int = stream.cuda_stream or _LEGACY_DEFAULT

    def record(self) -> CudaEvent:
        return CudaEvent(self._stream)

    def wait(self, event: Event) -> None:
        assert isinstance(event, CudaEvent)
        self._stream.wait_event(event.event)

    def copy(self, target: Array, source: Array) -> None:
        with self.activate():
            _raw(target).copy_(_raw(source), non_blocking=True)

    def activate(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._stream)


class CudaDevice:
    def __init__(self, device_id: int) -> None:
        if not torch.cuda.is_available():
            raise RuntimeError(
                f"GPU {device_id} is needed, but torch {torch.__version__} cannot use CUDA here; "
                "install a CUDA build of torch"
            )
        self._id = device_id
        self._device = torch.device("cuda", device_id)

    def new_stream(self) -> CudaStream:
        return CudaStream(torch.cuda.Stream(self._device))  # type: ignore[no-untyped-call]

    def current_stream(self) -> CudaStream:
        return CudaStream(torch.cuda.current_stream(self._device))

    def stream_for(self, handle: int) -> CudaStream:
        if handle in (0, _LEGACY_DEFAULT):
            return CudaStream(torch.cuda.default_stream(self._device))
        return CudaStream(torch.cuda.ExternalStream(handle, self._device))  # type: ignore[no-untyped-call]

    def allocate(self, datatype: str, shape: Shape, stream: object) -> DeviceArray:
        assert isinstance(stream, CudaStream)
        array = DeviceArray(datatype, shape, 0, self._id, None)
        with stream.activate():
            memory = torch.empty(array.nbytes, dtype=torch.uint8, device=self._device)
        array.address, array.owner = memory.data_ptr(), memory
        return array

    def allocate_pinned(self, size: int) -> NDArray[np.uint8]:
        with torch.cuda.device(self._device):  # or this would create a context on GPU 0
            return torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy()


def _raw(array: Array) -> torch.Tensor:
    if isinstance(array, HostArray):
        return torch.from_numpy(as_bytes(array.values))
    flat = DeviceArray("UINT8", (array.nbytes,), array.address, array.device_id, array.owner)
    return torch.utils.dlpack.from_dlpack(dlpack.export(flat))
