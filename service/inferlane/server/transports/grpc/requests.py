"""Reads a `ModelInferRequest`."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from inferlane.core import strings
from inferlane.core.datatypes import BYTES, STORAGE
from inferlane.core.errors import InferenceError, invalid
from inferlane.core.request import Parameter, Request, RequestHeader, Tensor
from inferlane.core.tensor_parameters import of_input
from inferlane.server.api import parameters as request_parameters
from inferlane.server.api.inference import Extensions, check_counts
from inferlane.server.transports.grpc import wire
from inferlane_protocol.inference_pb2 import ModelInferRequest

_TYPED_CONTENTS = "inferlane.typed_contents"

# The field of `contents` for each datatype, and the type of that field's elements.
CONTENTS: dict[str, tuple[str, type]] = {
    "BOOL": ("bool_contents", np.bool_),
    **dict.fromkeys(("INT8", "INT16", "INT32"), ("int_contents", np.int32)),
    "INT64": ("int64_contents", np.int64),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), ("uint_contents", np.uint32)),
    "UINT64": ("uint64_contents", np.uint64),
    "FP32": ("fp32_contents", np.float32),
    "FP64": ("fp64_contents", np.float64),
    BYTES: ("bytes_contents", bytes),
}

# A client sends the same names, shapes and parameters again and again. Reading them through
# protobuf's Python objects is the slowest part of a small request, so it is cached.
_MAX_CACHED_BYTES = 2048
_MAX_COPIED_BYTES = 64 << 10


class RequestLayout(NamedTuple):
    """A request without its id and raw contents."""

    model: str
    version: str
    inputs: tuple[tuple[Tensor, bool], ...]  # each with whether its data is in the raw contents
    header: RequestHeader
    wants_empty_final: bool
    extensions: Extensions | None
    raw_count: int  # of the inputs that need raw contents, if it has any
    wants_typed: bool


def parse(data: bytes) -> tuple[ModelInferRequest, Sequence[bytes | memoryview]]:
    """The message, and its raw inputs."""
    try:
        if len(data) > _MAX_COPIED_BYTES and (split := wire.split_raw(data)):
            return ModelInferRequest.FromString(split[0]), split[1]
        message = ModelInferRequest.FromString(data)
        return message, message.raw_input_contents[:]
    except DecodeError as error:
        raise undecodable("ModelInferRequest", error) from None


def undecodable(kind: str, error: DecodeError) -> InferenceError:
    return invalid(f"the message is not a {kind}: {error}")


def parameter_values(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """The value of each parameter, whichever of its fields holds it."""
    check_counts(parameters=parameters)
    return {
        key: next((value for _, value in parameters[key].ListFields()), None)
        for key in sorted(parameters)
    }


def read(
    message: ModelInferRequest,
    raw: Sequence[bytes | memoryview],
    forwarded: Mapping[str, Parameter],
) -> tuple[RequestLayout, Request]:
    """Takes the message apart. `forwarded` has the parameters that came as metadata."""
    request_id = message.id
    if raw:
        message.ClearField("id")
        message.ClearField("raw_input_contents")
    if raw and len(rest := message.SerializeToString()) <= _MAX_CACHED_BYTES:
        layout = _cached_layout(rest)
    else:
        layout = _layout(message, has_raw=bool(raw))
    if raw and len(raw) != layout.raw_count:
        raise _miscounted(layout, len(raw))
    data = iter(raw)
    tensors = [
        Tensor(t.name, t.datatype, t.shape, next(data) if is_raw else t.data, False, t.parameters)
        for t, is_raw in layout.inputs
    ]
    header = RequestHeader(request_id, *layout.header[1:]) if request_id else layout.header
    if forwarded:
        header = header._replace(parameters={**header.parameters, **forwarded})
    return layout, Request(tensors, header)


def _miscounted(layout: RequestLayout, count: int) -> InferenceError:
    inputs = [tensor for tensor, is_raw in layout.inputs if is_raw]
    text = f"expected one raw_input_contents for each of the {len(inputs)} inputs, got {count}"
    if count < len(inputs):
        return invalid(f"{_no_data(inputs[count].name, layout.model)} The server {text}")
    return invalid(f"model '{layout.model}' {text}")


def _no_data(name: str, model: str) -> str:
    return f"unable to find data for input tensor '{name}' for model '{model}' in request."


@functools.lru_cache(maxsize=1024)
def _cached_layout(data: bytes) -> RequestLayout:
    return _layout(ModelInferRequest.FromString(data), has_raw=True)


def _layout(message: ModelInferRequest, *, has_raw: bool) -> RequestLayout:
    model = message.model_name
    check_counts(inputs=message.inputs, outputs=message.outputs)
    inputs, extensions = [], Extensions()
    for tensor in message.inputs:
        given = parameter_values(tensor.parameters)
        is_shared = extensions.read_input(tensor.name, given)
        if (has_raw or is_shared) and tensor.contents.ListFields():
            raise invalid(
                "contents field must not be specified when using "
                f"{'shared memory' if is_shared else 'raw_input_contents'} for "
                f"'{tensor.name}' for model '{model}'"
            )
        data = b"" if is_shared or has_raw else _typed_contents(tensor, model)
        own = of_input(given) if given else ()
        template = Tensor(tensor.name, tensor.datatype, tuple(tensor.shape), data, parameters=own)
        inputs.append((template, has_raw and not is_shared))
    for output in message.outputs:
        extensions.read_output(output.name, parameter_values(output.parameters))
    parameters = parameter_values(message.parameters)
    wants_typed = parameters.pop(_TYPED_CONTENTS, False)
    if not isinstance(wants_typed, bool):
        raise invalid(f"invalid value type for '{_TYPED_CONTENTS}' parameter, expected a bool")
    for key, value in parameters.items():
        if value is None:
            raise invalid(f"invalid value type for '{key}' parameter: none of its fields is set")
    return RequestLayout(
        model,
        message.model_version,
        tuple(inputs),
        request_parameters.header(
            "", tuple([output.name for output in message.outputs]), parameters
        ),
        parameters.get(request_parameters.EMPTY_FINAL, False),
        extensions or None,
        sum(is_raw for _, is_raw in inputs),
        wants_typed,
    )


def _typed_contents(tensor: ModelInferRequest.InferInputTensor, model: str) -> bytes:
    datatype = tensor.datatype
    field, element = CONTENTS.get(datatype, ("raw_input_contents", bytes))
    given = tensor.contents.ListFields()
    if not given and 0 not in tensor.shape:
        raise invalid(f"{_no_data(tensor.name, model)} Give contents or raw_input_contents")
    if not given or datatype not in STORAGE:
        return b""  # the model's own checks say what is wrong, if anything is
    if (names := [descriptor.name for descriptor, _ in given]) != [field]:
        raise invalid(
            f"input '{tensor.name}' for model '{model}' is {datatype}, so its data belongs in "
            f"{field}, got {', '.join(names)}"
        )
    values = given[0][1]
    if datatype == BYTES:
        return strings.pack(values)
    wide: np.ndarray[Any, Any] = np.fromiter(values, element, len(values))
    narrow = wide.astype(STORAGE[datatype], copy=False)
    if narrow is not wide and (lost := wide[narrow != wide]).size:
        raise invalid(f"input '{tensor.name}' for model '{model}' is {datatype}, got {lost[0]}")
    return narrow.tobytes()
