"""Clients' CUDA shared memory, in the worker that the server keeps for it.

No model's worker opens a client's handle, so a bad one cannot cost a model its GPU context.
"""

import threading

from inferlane.core.arrays import Array, DeviceArray
from inferlane.core.errors import invalid
from inferlane.ipc.messages import CudaRegion
from inferlane.worker.devices.base import Ipc
from inferlane.worker.devices.registry import Devices


class ClientRegions:
    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        self._ipc: dict[int, Ipc] = {}
        self._open: dict[int, DeviceArray] = {}
        self._lock = threading.Lock()

    def open(self, region: CudaRegion) -> DeviceArray:
        """Any use opens it, so that a region outlives a restart of this worker."""
        with self._lock:
            if region.id not in self._open:
                if region.device_id not in self._ipc:
                    self._ipc[region.device_id] = self._devices[region.device_id].device.open_ipc()
                memory = self._ipc[region.device_id].open_memory(region.handle)
                if memory.nbytes < region.byte_size:
                    raise invalid(
                        f"byte_size is {region.byte_size}, but its memory has {memory.nbytes} bytes"
                    )
                self._open[region.id] = memory
            return self._open[region.id]

    def close(self, region_id: int) -> None:
        with self._lock:
            self._open.pop(region_id, None)

    def write(self, region: CudaRegion, offset: int, array: Array) -> None:
        """Returns once every byte is there, since the client has no event to wait for."""
        target = self.open(region).rows(offset, offset + array.nbytes)
        opened = self._devices[region.device_id]
        source = self._devices.join_on_device([array], region.device_id, opened.transfers)
        stream = opened.device.current_stream()
        if source.ready is not None:
            stream.wait(source.ready)
        stream.copy(target, source)
        stream.record().synchronize()
