"""ONNX Runtime's CPU build posing as its CUDA one: simulated memory is the host's."""

from inferlane.runtimes.onnx import module
from inferlane.runtimes.onnx.session import open_session


class _Proxy:
    def __init__(self, real):
        self._real = real

    def __getattr__(self, name):
        return getattr(self._real, name)


class _Value(_Proxy):
    def device_name(self):
        return "cuda"


class _Binding(_Proxy):
    def bind_input(self, name, device, *rest):
        assert device == "cuda"
        self._real.bind_input(name, "cpu", *rest)

    def bind_output(self, name, device, *rest):
        assert device == "cuda"
        self._real.bind_output(name, "cpu", *rest)

    def get_outputs(self):
        return [_Value(value) for value in self._real.get_outputs()]


class _Session(_Proxy):
    def io_binding(self):
        return _Binding(self._real.io_binding())

    def run_with_iobinding(self, binding):
        self._real.run_with_iobinding(binding._real)


def install():
    module.open_session = lambda file, instance, config: _Session(
        open_session(file, instance._replace(kind="CPU"), config)
    )
