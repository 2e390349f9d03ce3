"""The streams on which one lane's tensors leave the worker."""

from collections.abc import Container

from inferlane.core.arrays import DeviceArray
from inferlane.worker.devices.base import Stream
from inferlane.worker.devices.registry import Devices
from inferlane.worker.devices.transfers import Transfers
from inferlane.worker.runtimes.base import NamedArrays


class OutputStreams:
    """A copy waits for the kernels that make its tensor, so lanes must not share these."""

    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        self._transfers: dict[int, Transfers] = {}
        self._exports: dict[int, Stream] = {}

    def for_export(self, device_id: int) -> Stream:
        if device_id not in self._exports:
            self._exports[device_id] = self._devices[device_id].device.new_stream()
        return self._exports[device_id]

    def download(self, arrays: NamedArrays, staying: Container[str]) -> NamedArrays:
        """The arrays in host memory, but for those that stay. It waits once for each device."""
        leaving: dict[int, dict[int, DeviceArray]] = {}
        for index, (name, array) in enumerate(arrays):
            if isinstance(array, DeviceArray) and name not in staying:
                leaving.setdefault(array.device_id, {})[index] = array
        if not leaving:
            return arrays
        arrays = list(arrays)
        for device_id, group in leaving.items():
            if device_id not in self._transfers:
                opened = self._devices[device_id]
                self._transfers[device_id] = Transfers(opened.device, opened.staging, opened.waiter)
            copies, done = self._transfers[device_id].download(list(group.values()))
            done.synchronize()
            for index, copy in zip(group, copies, strict=True):
                arrays[index] = (arrays[index][0], copy)
        return arrays
