"""What a test model does on the simulated device. `kernels_cuda` has the same functions."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from inferlane.core import dlpack
from inferlane.core.arrays import DeviceArray
from tests.worker.devices.simulated import DeviceFault, Platform, current_device, host_view

OUT_OF_MEMORY_WIDTH, FAULT_WIDTH = 7, 13

platform = Platform()  # a simulated worker puts its own here


class Tensor:
    """What a framework's tensor is to the server: something that speaks DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return dlpack.device_of(self.array)

    def __dlpack__(self, stream=None):
        device = platform.open(self.array.device_id)
        if (consumer := device.stream_for(stream or 1)) is not device.current_stream():
            consumer.wait(device.current_stream().record())
        return dlpack.export(self.array)


def from_capsule(capsule):
    return Tensor(dlpack.adopt(capsule))


def to_capsule(tensor):
    return dlpack.export(tensor.array)


def address(tensor):
    return tensor.array.address


def add(tensor, amount, in_place=False):
    """Queued on the current stream. It holds no reference to its arguments."""
    array = tensor.array
    device = platform.open(array.device_id)
    stream = device.current_stream()
    result = array if in_place else device.allocate(array.datatype, array.shape, stream)
    source, target = host_view(array), host_view(result)
    stream.launch(lambda: np.add(source, amount, out=target))
    return Tensor(result)


def delay():
    """Keeps the current stream busy for much longer than a kernel does."""
    for _ in range(20):
        platform.open(current_device()).current_stream().launch(lambda: None)


def on_side_stream():
    return platform.open(0).new_stream().activate()


def report():
    devices = list(platform.devices.values())
    return {
        "devices": list(platform.devices),
        "allocated": sum(device.live_allocations for device in devices),
        "reserved": sum(device.live_bytes + device.cached_bytes for device in devices),
        "current_device": current_device(),
        "pinned": sum(len(device.pinned) for device in devices),
        "timeline": [entry for device in devices for entry in device.timeline],
    }


def save_module(path, amount, in_place):
    path.write_text(json.dumps({"amount": amount, "in_place": in_place}))


def save_late_weights(folder, amount, size):
    (folder / "model.pt").write_text(json.dumps({"amount": amount, "weight_bytes": size}))


class Module:
    """Runs what `save_module` wrote: Y = X + amount."""

    takes_device_tensors = True

    def __init__(self, instance, services):
        self._settings = json.loads(Path(instance.file).read_text())
        if size := self._settings.pop("weight_bytes", 0):
            device = platform.open(current_device())  # as `.cuda()` does
            stream, amount = device.current_stream(), self._settings["amount"]
            self._weights = device.allocate("FP32", (size // 4,), stream)
            self._settings["amount"] = weights = host_view(self._weights)[:1]
            stream.stall()
            stream.launch(lambda: weights.fill(amount))

    def describe(self, config):
        return None

    def prepare(self, config):
        pass

    def run(self, inputs, outputs, stream):
        x = inputs["X"]
        assert isinstance(x, DeviceArray)
        y = add(Tensor(x), **self._settings).array
        if x.shape[-1] == OUT_OF_MEMORY_WIDTH:
            raise RuntimeError("CUDA out of memory")
        if x.shape[-1] == FAULT_WIDTH:
            stream.launch(_fault)
        return [("Y", replace(y, ready=None))]


def _fault():
    raise DeviceFault("device-side assert triggered")
