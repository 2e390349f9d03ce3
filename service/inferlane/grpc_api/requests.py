"""Reads a `ModelInferRequest`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from inferlane.core import strings
from inferlane.core.datatypes import BYTES, STORAGE
from inferlane.core.errors import Code, InferenceError, invalid
from inferlane.core.request import SEQUENCE_END, SEQUENCE_START, Request, Tensor
from inferlane_protocol.inference_pb2 import InferParameter, ModelInferRequest

EMPTY_FINAL_RESPONSE = "triton_enable_empty_final_response"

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
# Answering without these would give the client something other than what it asked for.
_UNSUPPORTED = {"shared_memory_region": "shared memory", "classification": "classification"}


def parse(data: bytes) -> ModelInferRequest:
    try:
        return ModelInferRequest.FromString(data)
    except DecodeError as error:
        raise invalid(f"the message is not a ModelInferRequest: {error}") from None


def to_request(message: ModelInferRequest) -> Request:
    inputs, raw = message.inputs, message.raw_input_contents
    has_raw = bool(raw)
    tensors = []
    for index, tensor in enumerate(inputs):
        if tensor.parameters:
            _refuse_unsupported(tensor.name, tensor.parameters)
        if not has_raw:
            data = _typed_contents(tensor, message.model_name)
        elif tensor.HasField("contents") and tensor.contents.ListFields():
            raise invalid(
                "contents field must not be specified when using raw_input_contents for "
                f"'{tensor.name}' for model '{message.model_name}'"
            )
        else:
            data = raw[index] if index < len(raw) else b""
        tensors.append(Tensor(tensor.name, tensor.datatype, tuple(tensor.shape[:]), data))
    if has_raw and len(raw) != len(inputs):
        raise invalid(
            f"expected one raw_input_contents for each of the {len(inputs)} inputs for model "
            f"'{message.model_name}', got {len(raw)}"
        )
    outputs = []
    for output in message.outputs:
        if output.parameters:
            _refuse_unsupported(output.name, output.parameters)
        outputs.append(output.name)
    request = Request(tensors, tuple(outputs), message.id)
    if message.parameters:
        for key in sorted(message.parameters):
            _apply_parameter(request, key, message.parameters[key])
    return request


def wants_empty_final(message: ModelInferRequest) -> bool:
    parameters = message.parameters
    return EMPTY_FINAL_RESPONSE in parameters and parameters[EMPTY_FINAL_RESPONSE].bool_param


def _apply_parameter(request: Request, key: str, parameter: InferParameter) -> None:
    choice = parameter.WhichOneof("parameter_choice")
    value: Any = getattr(parameter, choice) if choice else None
    is_count = type(value) is int and value >= 0
    expected = None
    if key == "sequence_id":
        expected = None if is_count or isinstance(value, str) else "a string or an integer >= 0"
        request.correlation_id = value
    elif key in ("priority", "timeout"):
        expected = None if is_count else "an integer >= 0"
        request.timeout_us = value if key == "timeout" else request.timeout_us
    elif key in _FLAGS or key == EMPTY_FINAL_RESPONSE:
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
        raise invalid(f"invalid value for '{key}' parameter: expected {expected}, got {value!r}")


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
