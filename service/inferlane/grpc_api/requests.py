"""Reads a `ModelInferRequest`."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from inferlane.core import strings
from inferlane.core.datatypes import BYTES, STORAGE
from inferlane.core.errors import Code, InferenceError, invalid
from inferlane.core.request import SEQUENCE_END, SEQUENCE_START, Request, Tensor
from inferlane.core.spec import Shape
from inferlane_protocol.inference_pb2 import InferParameter, ModelInferRequest

_EMPTY_FINAL = "triton_enable_empty_final_response"

# The field of `contents` for each datatype, and the type of that field's elements.
_CONTENTS: dict[str, tuple[str, type]] = {
    "BOOL": ("bool_contents", np.bool_),
    **dict.fromkeys(("INT8", "INT16", "INT32"), ("int_contents", np.int32)),
    "INT64": ("int64_contents", np.int64),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), ("uint_contents", np.uint32)),
    "UINT64": ("uint64_contents", np.uint64),
    "FP32": ("fp32_contents", np.float32),
    "FP64": ("fp64_contents", np.float64),
    BYTES: ("bytes_contents", bytes),
}
_FLAGS = {"sequence_start": SEQUENCE_START, "sequence_end": SEQUENCE_END}
_COUNTS = ("sequence_id", "priority", "timeout")
# Answering without these would give the client something other than what it asked for.
_UNSUPPORTED = {"shared_memory_region": "shared memory", "classification": "classification"}

# A client sends the same names, shapes and parameters again and again. Reading them through
# protobuf's Python objects is the dearest part of a small request, so it is remembered.
_MAX_REMEMBERED_BYTES = 2048


class Header(NamedTuple):
    """A request without its id and raw contents."""

    model: str
    version: str
    # Each with its typed contents, if it has any.
    inputs: tuple[tuple[str, str, Shape, bytes | None], ...]
    template: Request
    wants_empty_final: bool


def parse(data: bytes) -> ModelInferRequest:
    try:
        return ModelInferRequest.FromString(data)
    except DecodeError as error:
        raise undecodable("ModelInferRequest", error) from None


def undecodable(kind: str, error: DecodeError) -> InferenceError:
    return invalid(f"the message is not a {kind}: {error}")


def read(message: ModelInferRequest) -> tuple[Header, Request]:
    """Takes the message apart."""
    request_id, raw = message.id, message.raw_input_contents[:]
    if raw:
        message.ClearField("id")
        message.ClearField("raw_input_contents")
    if raw and len(rest := message.SerializeToString()) <= _MAX_REMEMBERED_BYTES:
        header = _remembered_header(rest)
    else:
        header = _header(message, has_raw=bool(raw))
    if raw and len(raw) != len(header.inputs):
        raise _miscounted(header, len(raw))
    tensors = [
        Tensor(name, datatype, shape, raw[index] if typed is None else typed)
        for index, (name, datatype, shape, typed) in enumerate(header.inputs)
    ]
    like = header.template
    request = Request(
        tensors,
        like.outputs,
        request_id,
        like.parameters,
        like.correlation_id,
        like.flags,
        like.timeout_us,
    )
    return header, request


def _miscounted(header: Header, count: int) -> InferenceError:
    inputs = header.inputs
    text = f"expected one raw_input_contents for each of the {len(inputs)} inputs, got {count}"
    if count < len(inputs):
        return invalid(f"{_no_data(inputs[count][0], header.model)} The server {text}")
    return invalid(f"model '{header.model}' {text}")


def _no_data(name: str, model: str) -> str:
    return f"unable to find data for input tensor '{name}' for model '{model}' in request."


@functools.lru_cache(maxsize=1024)
def _remembered_header(data: bytes) -> Header:
    return _header(ModelInferRequest.FromString(data), has_raw=True)


def _header(message: ModelInferRequest, *, has_raw: bool) -> Header:
    model = message.model_name
    inputs = []
    for tensor in message.inputs:
        _refuse_unsupported(tensor.name, tensor.parameters)
        if has_raw and tensor.contents.ListFields():
            raise invalid(
                "contents field must not be specified when using raw_input_contents for "
                f"'{tensor.name}' for model '{model}'"
            )
        typed = None if has_raw else _typed_contents(tensor, model)
        inputs.append((tensor.name, tensor.datatype, tuple(tensor.shape), typed))
    for output in message.outputs:
        _refuse_unsupported(output.name, output.parameters)
    template = Request([], tuple(output.name for output in message.outputs))
    parameters = message.parameters
    for key in sorted(parameters):
        _apply_parameter(template, key, parameters[key])
    empty_final = _EMPTY_FINAL in parameters and parameters[_EMPTY_FINAL].bool_param
    return Header(model, message.model_version, tuple(inputs), template, empty_final)


def _apply_parameter(request: Request, key: str, parameter: InferParameter) -> None:
    choice = parameter.WhichOneof("parameter_choice")
    value: Any = getattr(parameter, choice) if choice else None
    is_count = type(value) is int and value >= 0
    expected = None
    if key == "sequence_id":
        expected = None if is_count or isinstance(value, str) else "a string or an integer >= 0"
        request.correlation_id = value
    elif key in _COUNTS:
        expected = None if is_count else "an integer >= 0"
        request.timeout_us = value if key == "timeout" else request.timeout_us
    elif key in _FLAGS or key == _EMPTY_FINAL:
        expected = None if isinstance(value, bool) else "a bool"
        request.flags |= _FLAGS.get(key, 0) if value else 0
    elif key.startswith("triton_"):
        raise invalid(
            f"parameter keys starting with 'triton_' are reserved for Triton usage, got '{key}'"
        )
    else:
        expected = "a value" if value is None else None
        request.parameters[key] = value
    if expected:
        # These are Triton's two phrases.
        negative = type(value) is int and key in _COUNTS
        problem = f"value for '{key}'" if negative else f"value type for '{key}' parameter"
        raise invalid(f"invalid {problem}, expected {expected}, got {value!r}")


def _refuse_unsupported(name: str, parameters: Mapping[str, InferParameter]) -> None:
    for key, feature in _UNSUPPORTED.items():
        if key in parameters:
            raise InferenceError(
                Code.UNSUPPORTED, f"'{name}' uses {feature}, which is not supported"
            )


def _typed_contents(tensor: ModelInferRequest.InferInputTensor, model: str) -> bytes:
    datatype = tensor.datatype
    field, element = _CONTENTS.get(datatype, ("raw_input_contents", bytes))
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
