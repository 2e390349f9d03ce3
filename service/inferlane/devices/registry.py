"""A worker's devices, opened on first use, and the moves that need no lane of their own."""

import contextlib
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from inferlane.core import dlpack
from inferlane.core.arrays import Array, DeviceArray, HostArray
from inferlane.devices.base import Device, Platform, Stream
from inferlane.devices.completions import Completions
from inferlane.devices.staging import Staging
from inferlane.devices.transfers import Transfers

_UNORDERED = -1  # a DLPack consumer that takes care of order itself


class OpenDevice:
    def __init__(self, device: Device, name: str) -> None:
        self.device = device
        self.staging = Staging(device)
        self.completions = Completions(name)
        self.transfers = Transfers(device, self.staging, self.completions)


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

    def to_host(self, array: Array) -> HostArray:
        """The array in host memory, waiting for the copy if one is needed."""
        if isinstance(array, HostArray):
            return array
        download = self[array.device_id].transfers.download([array])
        download.done.synchronize()
        return download.arrays[0]

    def join_on_host(self, parts: Sequence[Array]) -> HostArray:
        """The parts joined by rows, in host memory that nobody else refers to."""
        if len(parts) > 1:
            values = np.concatenate([self.to_host(part).values for part in parts])
            return HostArray(parts[0].datatype, values)
        array = self.to_host(parts[0])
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
        """A copy, where the array is, that nothing this thread does to it later can reach."""
        copy = self.join_in_place([replace(array, shared=True)])
        if isinstance(copy, DeviceArray) and copy.ready is not None:  # it is only queued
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

    def lend(self, array: DeviceArray, handle: int | None) -> Any:
        """A capsule for model code to use on a stream; None is this thread's current one."""
        opened = self[array.device_id]
        if handle is None or handle == _UNORDERED:
            stream = opened.device.current_stream()
        else:
            stream = opened.device.stream_for(handle)
        if array.ready is not None:
            stream.wait(array.ready)
        loan = _Loan(array.owner, stream, opened.completions)
        return dlpack.export(replace(array, owner=loan))


class _Loan:
    """Memory that model code has. The model lets go of it long before its kernels have run."""

    __slots__ = ("_completions", "_owner", "_stream")

    def __init__(self, owner: object, stream: Stream, completions: Completions) -> None:
        self._owner = owner
        self._stream = stream
        self._completions = completions

    def __del__(self) -> None:
        with contextlib.suppress(Exception):  # a faulted device runs nothing more
            self._completions.hold(self._stream.record(), self._owner)
