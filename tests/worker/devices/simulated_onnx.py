"""ONNX Runtime's CPU build posing as its CUDA one: simulated memory is the host's."""

import math

import numpy as np

from inferlane.core.arrays import view_memory
from inferlane.core.datatypes import STORAGE
from inferlane.worker.runtimes.onnx import module
from inferlane.worker.runtimes.onnx.session import open_session

_ITEM_SIZES = {number: STORAGE[name].itemsize for name, (_, number) in module._TYPES.items()}


class _Proxy:
    def __init__(self, real):
        self._real = real

    def __getattr__(self, name):
        return getattr(self._real, name)


class _Value(_Proxy):
    def device_name(self):
        return "cuda"


class _Binding(_Proxy):
    def __init__(self, real, copies_at_bind):
        super().__init__(real)
        self._copies_at_bind = copies_at_bind
        self._copies = []

    def bind_input(self, name, device, device_id, element, shape, address):
        assert device == "cuda"
        if self._copies_at_bind:
            size = math.prod(shape) * _ITEM_SIZES[element]
            self._copies.append(np.array(view_memory(address, "UINT8", (size,), None)))
            address = self._copies[-1].ctypes.data
        self._real.bind_input(name, "cpu", device_id, element, shape, address)

    def bind_output(self, name, device, *rest):
        assert device == "cuda"
        self._real.bind_output(name, "cpu", *rest)

    def get_outputs(self):
        return [_Value(value) for value in self._real.get_outputs()]


class _Session(_Proxy):
    def io_binding(self):
        # ONNX Runtime copies an input as it is bound if the node that reads it is on the CPU.
        # Here the name of the graph says so.
        return _Binding(self._real.io_binding(), self._real.get_modelmeta().graph_name == "on_cpu")

    def run_with_iobinding(self, binding):
        self._real.run_with_iobinding(binding._real)


def install():
    module.open_session = lambda file, instance, *rest: _Session(
        open_session(file, instance._replace(kind="CPU"), *rest)
    )
