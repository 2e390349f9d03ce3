"""CUDA IPC, through the driver. torch's own shares whole cached blocks, and opens no client's."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

from inferlane.core.arrays import DeviceArray, Lease
from inferlane.ipc.messages import IPC_HANDLE_BYTES
from inferlane.worker.devices.base import Stream

# From cuda.h.
_OUT_OF_MEMORY, _NOT_READY = 2, 600
_EVENT_DISABLE_TIMING, _EVENT_INTERPROCESS = 0x2, 0x4
_LAZY_ENABLE_PEER_ACCESS = 0x1


class _Handle(ctypes.Structure):
    """CUipcMemHandle and CUipcEventHandle, which are passed by value."""

    _fields_ = (("reserved", ctypes.c_ubyte * IPC_HANDLE_BYTES),)


class _Driver:
    """Makes calls in a GPU's primary context, which is the one that torch uses."""

    def __init__(self, device_id: int) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        self._context, device = c_void_p(), c_int()
        self._check("cuInit", c_uint(0))
        self._check("cuDeviceGet", byref(device), c_int(device_id))
        self._check("cuDevicePrimaryCtxRetain", byref(self._context), device)

    def call(self, name: str, *arguments: object) -> bool:
        """False if the answer is "not ready". Raises MemoryError or RuntimeError."""
        self._check("cuCtxPushCurrent_v2", self._context)
        try:
            return self._check(name, *arguments)
        finally:
            self._library.cuCtxPopCurrent_v2(byref(c_void_p()))

    def owner(self, resource: object, release: str) -> object:
        """An object that releases the resource when it is dropped."""

        def close(resource: object) -> None:
            try:  # noqa: SIM105 (at exit, other modules may be gone already)
                self.call(release, resource)
            except (MemoryError, RuntimeError):
                pass  # a lost context has nothing left to release

        return Lease(resource, close)

    def _check(self, name: str, *arguments: object) -> bool:
        status = getattr(self._library, name)(*arguments)
        if status in (0, _NOT_READY):
            return not status
        text = c_char_p()
        self._library.cuGetErrorName(c_int(status), byref(text))
        kind = MemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise kind(f"{name} failed with {text.value.decode() if text.value else status}")


class CudaIpcEvent:
    def __init__(self, driver: _Driver, event: c_void_p) -> None:
        self._driver = driver
        self._event = event
        self._owner = driver.owner(event, "cuEventDestroy_v2")

    def record(self, stream: Stream) -> None:
        # DLPack's numbers for the default streams are also the driver's.
        self._driver.call("cuEventRecord", self._event, c_void_p(stream.handle))

    def query(self) -> bool:
        return self._driver.call("cuEventQuery", self._event)


class CudaIpc:
    def __init__(self, device_id: int) -> None:
        self._id = device_id
        self._driver = _Driver(device_id)

    def allocate(self, size: int) -> tuple[DeviceArray, bytes]:
        address, handle = c_uint64(), _Handle()
        self._driver.call("cuMemAlloc_v2", byref(address), c_size_t(size))
        owner = self._driver.owner(address, "cuMemFree_v2")
        self._driver.call("cuIpcGetMemHandle", byref(handle), address)
        return DeviceArray("UINT8", (size,), address.value, self._id, owner), bytes(handle)

    def open_memory(self, handle: bytes) -> DeviceArray:
        address, base, size = c_uint64(), c_uint64(), c_size_t()
        theirs, flags = _Handle.from_buffer_copy(handle), c_uint(_LAZY_ENABLE_PEER_ACCESS)
        self._driver.call("cuIpcOpenMemHandle_v2", byref(address), theirs, flags)
        owner = self._driver.owner(address, "cuIpcCloseMemHandle")
        self._driver.call("cuMemGetAddressRange_v2", byref(base), byref(size), address)
        length = base.value + size.value - address.value
        return DeviceArray("UINT8", (length,), address.value, self._id, owner)

    def new_event(self) -> tuple[CudaIpcEvent, bytes]:
        raw, handle = c_void_p(), _Handle()
        flags = c_uint(_EVENT_DISABLE_TIMING | _EVENT_INTERPROCESS)
        self._driver.call("cuEventCreate", byref(raw), flags)
        event = CudaIpcEvent(self._driver, raw)
        self._driver.call("cuIpcGetEventHandle", byref(handle), raw)
        return event, bytes(handle)

    def open_event(self, handle: bytes) -> CudaIpcEvent:
        raw = c_void_p()
        self._driver.call("cuIpcOpenEventHandle", byref(raw), _Handle.from_buffer_copy(handle))
        return CudaIpcEvent(self._driver, raw)
