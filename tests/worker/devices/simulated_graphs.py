"""CUDA graphs on the simulated device, and a module that can get in their way.

A capture runs nothing, and fails if the host waits for its stream. A replay repeats the recorded
kernels on the same addresses, after it has poisoned the outputs of all graphs in its pool.
"""

import functools
import json
from dataclasses import dataclass, field
from pathlib import Path

from inferlane.core.arrays import DeviceArray, HostArray, as_bytes
from inferlane.worker.devices.graphs import Graph
from inferlane.worker.runtimes.tensors.graphs import GraphedModule
from tests.worker.devices import kernels_simulated, simulated
from tests.worker.devices.simulated import POISON, DeviceFault, Operation, host_view


@dataclass(eq=False)
class _CapturingStream(simulated.Stream):
    kernels: list = field(default_factory=list)

    def launch(self, kernel):
        self.kernels.append(kernel)

    def record(self):
        return _CapturedEvent()


class _CapturedEvent:
    def synchronize(self):
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing\nAdvice")


class GraphPool:
    def __init__(self, device_id, scratch_bytes=0):
        self._device = kernels_simulated.platform.open(device_id)
        self._scratch_bytes = scratch_bytes
        self._outputs = []
        self._failed = self._closed = False

    def capture(self, work):
        if self._failed:
            self._device.fault = "a capture in a pool whose last one failed"
        stream = _CapturingStream(self._device, handle=-1)
        self._failed = True
        with stream.activate():
            outputs = work(stream)
        self._failed = False
        self._outputs += [array for _, array in outputs if isinstance(array, DeviceArray)]
        _open_pools.add(self)
        return Graph(functools.partial(self._replay, stream.kernels), outputs)

    def reserved_bytes(self):
        return sum(array.nbytes + self._scratch_bytes for array in self._outputs)

    def close(self):
        self._closed = True
        self._outputs.clear()
        _open_pools.discard(self)

    def _replay(self, kernels):
        def run():
            if self._closed:
                raise DeviceFault("a graph was freed before its replay")
            for array in self._outputs:
                if array.owner._stream.handle == -1:  # and not an input that was handed back
                    as_bytes(host_view(array)).fill(POISON)
            for kernel in kernels:
                kernel()

        # One launch, which the timeline shows as a kernel.
        self._device.enqueue(self._device.current_stream(), Operation("kernel", run))


_open_pools = set()  # so that a pool that is never closed shows as a leak


class Module(kernels_simulated.Module):
    """Y = X + amount, with the trait that traits.json names."""

    def __init__(self, instance, services):
        super().__init__(instance, services)
        file = Path(instance.file).with_name("traits.json")
        self.traits = json.loads(file.read_text()) if file.exists() else {}
        self._calls = 0

    def why_not_capturable(self):
        return "it may change its own attributes" if self.traits.get("counts") else None

    def run(self, inputs, outputs, stream):
        if self.traits.get("reads_on_host"):
            stream.record().synchronize()
        if self.traits.get("counts"):
            self._calls += 1
            x = kernels_simulated.add(kernels_simulated.Tensor(inputs["X"]), self._calls)
            inputs = {"X": x.array}
        if self.traits.get("sequences"):
            x, state = host_view(inputs["X"]), host_view(inputs["STATE"])
            start = host_view(inputs["START"])
            stream.launch(lambda: x.__iadd__(state * (1 - start)))
            [(_, y)] = super().run(inputs, outputs, stream)
            return [(name, y) for name in outputs]
        if self.traits.get("text"):
            assert isinstance(inputs["TEXT"], HostArray)
            amount = len(inputs["TEXT"].values.flat[0])
            x = kernels_simulated.add(kernels_simulated.Tensor(inputs["X"]), amount)
            inputs = {"X": x.array}
        return super().run(inputs, outputs, stream)


def open_module(instance, services):
    module = Module(instance, services)
    open_pool = functools.partial(GraphPool, scratch_bytes=module.traits.get("scratch_bytes", 0))
    return GraphedModule(module, instance, services, open_pool)
