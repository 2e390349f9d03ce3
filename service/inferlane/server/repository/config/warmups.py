"""Builds the requests that a config's `model_warmup` describes."""

import math

import numpy as np

from inferlane.core import datatypes, strings
from inferlane.core.errors import ConfigError, InferenceError
from inferlane.core.request import SEQUENCE_END, SEQUENCE_START, Request, Tensor
from inferlane.core.spec import ModelSpec, show
from inferlane.server.repository.config import files
from inferlane.server.scheduling.queues.sequence_inputs import SequenceInputs
from inferlane.server.scheduling.validation.inputs import InputChecker
from inferlane.server.scheduling.warmup import Warmup
from inferlane_protocol import model_config_pb2 as pb

_FOLDER = "warmup"
_MAX_ELEMENTS = 1 << 31


def build_warmups(config: pb.ModelConfig, spec: ModelSpec) -> list[Warmup]:
    warmups = []
    for index, sample in enumerate(config.model_warmup):
        try:
            request = _request(
                [_tensor(n, sample.inputs[n], spec) for n in sorted(sample.inputs)], spec
            )
        except (ValueError, ConfigError, InferenceError) as error:
            problem = str(error).removeprefix("[request id: <id_unknown>] ")
            raise ConfigError(f"warmup '{sample.name}': {problem}", "model_warmup", index) from None
        warmups.append(Warmup(sample.name, request, sample.batch_size or 1, sample.count or 1))
    return warmups


def _request(tensors: list[Tensor], spec: ModelSpec) -> Request:
    request = Request(
        [tensor for tensor in tensors if tensor.name in spec.inputs or not spec.sequences]
    )
    InputChecker(spec).accept(request)
    if spec.sequences:  # a sample may give its own controls and state
        request.amend(correlation_id=1, flags=SEQUENCE_START | SEQUENCE_END)
        added = SequenceInputs(spec, spec.sequences)
        added.complete(request, added.initial_state())
        given = {tensor.name: tensor for tensor in tensors if tensor.name not in spec.inputs}
        request.inputs = [given.pop(tensor.name, tensor) for tensor in request.inputs]
        added.ask_for_state(request)
        if given:
            raise ValueError(f"the model has no input '{next(iter(given))}'")
    return request


def _tensor(name: str, source: pb.ModelWarmup.Input, spec: ModelSpec) -> Tensor:
    datatype = datatypes.from_config_name(pb.DataType.Name(source.data_type))
    dims = tuple(source.dims)
    if datatype not in datatypes.STORAGE:
        raise ValueError(f"input '{name}' needs a data_type")
    if any(size < 0 for size in dims):
        raise ValueError(f"input '{name}' needs fixed dims, got {show(dims)}")
    if math.prod(dims) > _MAX_ELEMENTS:
        raise ValueError(f"input '{name}' has too many elements with the dims {show(dims)}")
    shape = (1, *dims) if spec.max_batch_size else dims
    return Tensor(name, datatype, shape, _data(name, source, datatype, math.prod(dims), spec))


def _data(
    name: str, source: pb.ModelWarmup.Input, datatype: str, count: int, spec: ModelSpec
) -> bytes:
    choice = source.WhichOneof("input_data_type")
    storage = datatypes.STORAGE[datatype]
    if choice is None:
        raise ValueError(f"input '{name}' needs zero_data, random_data or input_data_file")
    if choice == "input_data_file":
        data = files.read(spec.folder / _FOLDER / source.input_data_file)
        # Triton takes what it needs from a longer file.
        return data if datatype == datatypes.BYTES else data[: count * storage.itemsize]
    if datatype == datatypes.BYTES:
        return strings.pack([b""] * count)
    if choice == "zero_data":
        return bytes(count * storage.itemsize)
    # Values that any model can take: random bits would be NaNs and wild indices.
    values = np.random.default_rng(0).random(count, np.float32)
    if datatype == datatypes.BF16:
        return (values.view(np.uint32) >> 16).astype(storage).tobytes()
    return (values if storage.kind == "f" else values.round()).astype(storage).tobytes()
