"""A worker's devices, opened on first use, and the copies that are made outside a lane."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from inferlane.core import dlpack
from inferlane.core.arrays import Array, DeviceArray, HostArray, Lease
from inferlane.worker.devices.base import Device, Platform
from inferlane.worker.devices.event_waiter import EventWaiter
from inferlane.worker.devices.reclaimer import Reclaimer
from inferlane.worker.devices.staging import Staging
from inferlane.worker.devices.transfers import Transfers


class OpenDevice:
    def __init__(self, device: Device, name: str) -> None:
        self.device = device
        self.staging = Staging(device)
        self.waiter = EventWaiter(name)
        self.reclaimer = Reclaimer(device, name)
        self.transfers = Transfers(device, self.staging, self.waiter)


class Devices:
    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self._open: dict[int, OpenDevice] = {}
        self._lock = threading.Lock()

    def __getitem__(self, device_id: int) -> OpenDevice:
        with self._lock:
            if device_id not in self._open:
                device = self._platform.open(device_id)
                self._open[device_id] = OpenDevice(device, f"device {device_id}")
            return self._open[device_id]

    def fault(self) -> str | None:
        return self._platform.fault()

    def release_memory(self) -> None:
        self._platform.release_memory()

    def to_host(self, array: Array) -> HostArray:
        """The array in host memory, waiting for the copy if one is needed."""
        if isinstance(array, HostArray):
            return array
        [copy], done = self[array.device_id].transfers.download([array])
        done.synchronize()
        return copy

    def join_on_host(self, parts: Sequence[Array]) -> HostArray:
        """The parts joined by rows, in host memory that nobody else refers to."""
        if len(parts) > 1:
            values = np.concatenate([self.to_host(part).values for part in parts])
            return HostArray(parts[0].datatype, values)
        array = parts[0] if type(parts[0]) is HostArray else self.to_host(parts[0])
        return HostArray(array.datatype, array.values.copy()) if array.shared else array

    def join_in_place(self, parts: Sequence[Array]) -> Array:
        """Like `join_on_host`, but what is on a device stays there."""
        for part in parts:
            if isinstance(part, DeviceArray):
                return self.join_on_device(parts, part.device_id, self[part.device_id].transfers)
        return self.join_on_host(parts)

    def join_on_device(
        self, parts: Sequence[Array], device_id: int, transfers: Transfers
    ) -> DeviceArray:
        local = [
            part
            if isinstance(part, DeviceArray) and part.device_id == device_id
            else self.to_host(part)
            for part in parts
        ]
        if len(local) == 1 and isinstance(local[0], DeviceArray) and not local[0].shared:
            return local[0]
        return transfers.gather(local)

    def snapshot(self, array: Array) -> Array:
        """A copy on the same device, which this thread's later writes cannot change."""
        copy = self.join_in_place([replace(array, shared=True)])
        if isinstance(copy, DeviceArray) and copy.ready is not None:  # the copy has not run yet
            self[copy.device_id].device.current_stream().wait(copy.ready)
        return copy

    def receive(self, source: Any) -> DeviceArray:
        """Take a device tensor from model code, ready after this thread's queued work."""
        if isinstance(source, DeviceArray):
            array = source
            stream = self[array.device_id].device.current_stream()
            if array.ready is not None:  # it may have been written on another stream
                stream.wait(array.ready)
        else:
            stream = self[source.__dlpack_device__()[1]].device.current_stream()
            with stream.activate():
                adopted = dlpack.adopt(source.__dlpack__(stream=stream.handle))
            assert isinstance(adopted, DeviceArray)
            array = adopted
        return replace(array, ready=stream.record())

    def lend(self, array: DeviceArray) -> Any:
        """A capsule that model code may use on any stream, as it may on Triton."""
        if array.ready is not None:
            array.ready.synchronize()
        lease = Lease(array.owner, self[array.device_id].reclaimer.take)
        return dlpack.export(replace(array, owner=lease))
