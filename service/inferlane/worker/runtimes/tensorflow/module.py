"""A TensorFlow graph that takes and gives host arrays."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from inferlane.core import datatypes
from inferlane.core.arrays import Array, HostArray
from inferlane.core.errors import LoadError, invalid
from inferlane.worker.devices.base import Stream
from inferlane.worker.runtimes.base import Config, Instance, NamedArrays, Services
from inferlane.worker.runtimes.tensorflow.graphs import USED_PARAMETERS, Endpoint, Graph, open_graph
from inferlane.worker.runtimes.tensors.module import (
    Signature,
    TensorInfo,
    warn_of_unused_parameters,
)
from inferlane.worker.runtimes.tensors.signature import model_dims


class TensorFlowModule:
    takes_device_tensors = False

    def __init__(self, instance: Instance, services: Services) -> None:
        self._instance = instance
        self._services = services
        self._graph: Graph | None = None
        self._datatypes: dict[str, str] = {}  # of the outputs
        self._scalars: set[tuple[str, str]] = set()  # those to which the config gives the dims [1]

    def describe(self, config: Config) -> Signature:
        self._graph = self._graph or open_graph(self._instance, config, self._services)
        listed = {tensor["name"] for tensor in config["output"]}
        inputs = [_info(*each) for each in self._graph.inputs.items()]
        outputs = [_info(*each) for each in self._graph.outputs.items() if each[0] in listed]
        if not listed or len(outputs) < len(listed):  # then all matter, if only for an error
            outputs = [_info(*each) for each in self._graph.outputs.items()]
        self._datatypes = {info.name: info.datatype for info in outputs}
        inputs = [self._as_declared(config, "input", info) for info in inputs]
        outputs = [self._as_declared(config, "output", info) for info in outputs]
        signature = Signature(inputs, outputs, pads_scalars=True)
        if config["platform"] == "tensorflow_savedmodel" and _is_batchable(config, signature):
            return signature._replace(max_batch_size=self._instance.default_max_batch_size)
        return signature

    def prepare(self, config: Config) -> None:
        if self._instance.is_first:
            warn_of_unused_parameters(config, USED_PARAMETERS, self._services)

    def run(
        self, inputs: Mapping[str, Array], outputs: tuple[str, ...], stream: Stream | None
    ) -> NamedArrays:
        graph, feed = self._graph, {}
        assert graph
        for name, array in inputs.items():
            assert isinstance(array, HostArray)
            tensor = graph.inputs[name].tensor
            values = array.values.view(tensor.dtype.as_numpy_dtype)
            feed[tensor] = values.reshape(()) if ("input", name) in self._scalars else values
        try:
            results = graph.session.run([graph.outputs[name].tensor for name in outputs], feed)
        except tf.errors.InvalidArgumentError as error:
            # Its full text has the stack of the script that built the graph.
            cause = error.message.rpartition("Node: ")[2].partition("\n\nOriginal stack")[0]
            raise invalid(f"TensorFlow refused the inputs: {cause}") from None
        arrays = NamedArrays()
        for name, result in zip(outputs, results, strict=True):
            values = [result] if ("output", name) in self._scalars else result
            arrays.append((name, _to_host_array(self._datatypes[name], values)))
        return arrays

    def _as_declared(self, config: Config, kind: str, info: TensorInfo) -> TensorInfo:
        """Triton wants dims for every tensor, so its configs give a scalar the dims [1]."""
        declared = [model_dims(tensor) for tensor in config[kind] if tensor["name"] == info.name]
        if info.shape != () or declared != [(1,)] or config["max_batch_size"]:
            return info
        self._scalars.add((kind, info.name))
        return info._replace(shape=(1,))


def _to_host_array(datatype: str, values: object) -> HostArray:
    """A scalar does not come as an array."""
    if datatype == datatypes.BYTES:
        return HostArray(datatype, np.asarray(values, np.object_, order="C"))
    return HostArray(datatype, np.asarray(values, order="C").view(datatypes.STORAGE[datatype]))


def _info(name: str, endpoint: Endpoint) -> TensorInfo:
    dtype, shape = endpoint.tensor.dtype, endpoint.shape
    is_plain = dtype.is_numpy_compatible and not dtype.is_quantized
    if not (datatype := is_plain and datatypes.from_dtype(np.dtype(dtype.as_numpy_dtype))):
        raise LoadError(f"'{name}' has the type {dtype.name}, which the protocol cannot carry")
    sizes = None if shape.rank is None else tuple(-1 if n is None else n for n in shape.as_list())
    return TensorInfo(name, datatype, sizes, endpoint.max_rows)


def _is_batchable(config: Config, signature: Signature) -> bool:
    """Every first dimension is free, and no dims in the config include it."""
    for kind, infos in (("input", signature.inputs), ("output", signature.outputs)):
        ranks = {t["name"]: len(model_dims(t)) for t in config[kind] if t["dims"]}
        for name, _, shape, _ in infos:
            if not shape or shape[0] != -1 or ranks.get(name) == len(shape):
                return False
    return True
