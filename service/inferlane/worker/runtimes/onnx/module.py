"""An ONNX model, run by ONNX Runtime on our memory through I/O binding."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from inferlane.core.arrays import Array, DeviceArray, HostArray, view_memory
from inferlane.core.datatypes import BYTES
from inferlane.core.errors import LoadError
from inferlane.worker.devices.base import Stream
from inferlane.worker.runtimes.base import Config, Instance, NamedArrays, Services
from inferlane.worker.runtimes.onnx.scalars import Scalars
from inferlane.worker.runtimes.onnx.session import USED_PARAMETERS, open_session
from inferlane.worker.runtimes.tensors.module import (
    Signature,
    TensorInfo,
    decode_text,
    warn_of_unused_parameters,
)

# ONNX Runtime's name for each datatype, and its number in ONNX's TensorProto.
_TYPES = {
    "FP32": ("float", 1),
    "UINT8": ("uint8", 2),
    "INT8": ("int8", 3),
    "UINT16": ("uint16", 4),
    "INT16": ("int16", 5),
    "INT32": ("int32", 6),
    "INT64": ("int64", 7),
    BYTES: ("string", 8),
    "BOOL": ("bool", 9),
    "FP16": ("float16", 10),
    "FP64": ("double", 11),
    "UINT32": ("uint32", 12),
    "UINT64": ("uint64", 13),
    "BF16": ("bfloat16", 16),
}
_DATATYPES = {f"tensor({name})": datatype for datatype, (name, _) in _TYPES.items()}


class OnnxModule:
    def __init__(self, instance: Instance, services: Services) -> None:
        self._instance = instance
        self._services = services
        self._file = Path(instance.file)
        if self._file.is_dir():  # Triton's layout for a model with external weights
            self._file /= "model.onnx"
        self._session: Any = None
        self.takes_device_tensors = True

    def describe(self, config: Config) -> Signature:
        if self._session is None:
            self._session = open_session(self._file, self._instance, config, self._services)
        session = self._session
        inputs, outputs = ({t["name"]: t for t in config[kind]} for kind in ("input", "output"))
        # A weight that may be overridden is an input only if the config says so.
        overridden = [a for a in session.get_overridable_initializers() if a.name in inputs]
        # An output that is no tensor, such as scikit-learn's map, matters only if it is served.
        served = [a for a in session.get_outputs() if a.type in _DATATYPES or a.name in outputs]
        return Signature(
            [_info(arg, inputs.get(arg.name)) for arg in (*session.get_inputs(), *overridden)],
            [_info(arg, outputs.get(arg.name)) for arg in served],
        )

    def prepare(self, config: Config) -> None:
        tensors = (*config["input"], *config["output"])
        # I/O binding cannot carry strings.
        self.takes_device_tensors = all(tensor["data_type"] != "TYPE_STRING" for tensor in tensors)
        self._datatypes = {info.name: info.datatype for info in self.describe(config).outputs}
        self._scalars = Scalars(self._session, self._file, config, self._services)
        warn_of_unused_parameters(config, USED_PARAMETERS, self._services)

    def run(
        self, inputs: Mapping[str, Array], outputs: tuple[str, ...], stream: Stream | None
    ) -> NamedArrays:
        bound = self._scalars.for_model(inputs)
        if self.takes_device_tensors:
            return self._scalars.for_client(inputs, self._run_bound(bound, outputs, stream))
        return self._scalars.for_client(inputs, self._run_on_arrays(bound, outputs))

    def _run_bound(
        self, inputs: Mapping[str, Array], outputs: tuple[str, ...], stream: Stream | None
    ) -> NamedArrays:
        device, device_id = ("cuda", self._instance.device_id) if stream else ("cpu", 0)
        if stream:
            # A session that lanes share runs on streams of its own, so this thread orders them:
            # it waits for the inputs here, and the run returns once its own stream is done.
            # The wait comes before binding, which copies an input whose node is on the CPU.
            stream.record().synchronize()
        binding = self._session.io_binding()
        for name, array in inputs.items():
            element = _TYPES[array.datatype][1]
            # An empty tensor may have no address, which ONNX Runtime takes for a mistake.
            binding.bind_input(name, device, device_id, element, array.shape, array.address or 8)
        for name in outputs:
            binding.bind_output(name, device, device_id)
        self._session.run_with_iobinding(binding)
        values = binding.get_outputs()
        return [
            (n, self._adopt(n, value, inputs)) for n, value in zip(outputs, values, strict=True)
        ]

    def _adopt(self, name: str, value: Any, inputs: Mapping[str, Array]) -> Array:
        datatype, shape = self._datatypes[name], tuple(value.shape())
        address = 0 if 0 in shape else value.data_ptr()
        # An input that is also an output comes back as it was bound, owning nothing.
        owner = (value, [a for a in inputs.values() if 0 <= address - a.address < a.nbytes])
        if value.device_name() == "cuda":
            return DeviceArray(datatype, shape, address, self._instance.device_id, owner)
        return HostArray(datatype, view_memory(address, datatype, shape, owner))

    def _run_on_arrays(self, inputs: Mapping[str, Array], outputs: tuple[str, ...]) -> NamedArrays:
        feed = {}
        for name, array in inputs.items():
            assert isinstance(array, HostArray)
            feed[name] = array.values
            if array.datatype == BYTES:
                feed[name] = np.array(decode_text(name, array), np.object_).reshape(array.shape)
        results = self._session.run(list(outputs), feed)
        return [
            (name, HostArray(self._datatypes[name], np.asarray(values, order="C")))
            for name, values in zip(outputs, results, strict=True)
        ]


def _info(arg: Any, declared: Config | None) -> TensorInfo:
    if arg.type not in _DATATYPES:
        raise LoadError(f"'{arg.name}' has the type {arg.type}, which the protocol cannot carry")
    shape = tuple(size if isinstance(size, int) and size > 0 else -1 for size in arg.shape)
    # ONNX Runtime shows an unknown rank as a scalar's, so the config decides between them.
    unknown = not shape and declared is not None and declared["dims"]
    return TensorInfo(arg.name, _DATATYPES[arg.type], None if unknown else shape)
