"""Writes `ModelInferResponse` and `ModelStreamInferResponse`.

Protobuf messages concatenate. So the part that repeats from one response to the next is
serialized once, and tensor bytes are copied once instead of into a message and out again.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from inferlane.core.errors import InferenceError, printable
from inferlane.core.request import Parameter, Response, TensorParameters
from inferlane.core.spec import ModelSpec, Shape
from inferlane.core.tensor_parameters import of_output
from inferlane_protocol.inference_pb2 import (
    InferParameter,
    ModelInferResponse,
    ModelStreamInferResponse,
)

_Parts: TypeAlias = list[bytes | memoryview]

_FINAL = "triton_final_response"
_MAX_ERROR_CHARACTERS = 64 << 10


def _tag(field_number: int) -> bytes:
    return bytes([field_number << 3 | 2])  # length-delimited


_ID = _tag(ModelInferResponse.ID_FIELD_NUMBER)
_RAW_OUTPUT = _tag(ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER)
_INFER_RESPONSE = _tag(ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER)


def encode_unary(spec: ModelSpec, request_id: str, response: Response) -> bytes:
    return b"".join(_parts(spec, request_id, response, None))


def encode_streamed(spec: ModelSpec, request_id: str, response: Response) -> bytes:
    parts = _parts(spec, request_id, response, response.final)
    parts.insert(0, _INFER_RESPONSE + _varint(sum(map(len, parts))))
    if response.error:
        parts.append(_error(response.error).SerializeToString())
    return b"".join(parts)


def encode_refusal(request_id: str, error: InferenceError) -> bytes:
    message = _error(error)
    message.infer_response.id = request_id
    return message.SerializeToString()


def _error(error: InferenceError) -> ModelStreamInferResponse:
    # Clients tell an error by its text, so that cannot be empty.
    text = printable(error.message[:_MAX_ERROR_CHARACTERS]) or error.code.name
    return ModelStreamInferResponse(error_message=text)


def _parts(spec: ModelSpec, request_id: str, response: Response, final: bool | None) -> _Parts:
    outputs = response.outputs or ()
    entries = [(t.name, t.datatype, t.shape, t.parameters and of_output(spec, t)) for t in outputs]
    parts: _Parts = []
    if parameters := response.parameters:
        parts.append(_parameters(tuple(parameters), *parameters.values()))
    # Triton names no version in an error or a bare FINAL.
    version = "" if response.outputs is None else response.version or spec.version
    parts.append(_head(spec.name, version, tuple(entries), final))
    if request_id:
        encoded = request_id.encode()
        parts += (_ID, _varint(len(encoded)), encoded)
    for tensor in outputs:
        content = tensor.content()
        parts += (_RAW_OUTPUT, _varint(len(content)), content)
    return parts


@functools.lru_cache(maxsize=4096)
def _head(
    model: str,
    version: str,
    outputs: tuple[tuple[str, str, Shape, TensorParameters], ...],
    final: bool | None,
) -> bytes:
    message = ModelInferResponse(model_name=model, model_version=version)
    for name, datatype, shape, parameters in outputs:
        output = message.outputs.add(name=name, datatype=datatype, shape=shape)
        _fill(output.parameters, parameters)
    if final is not None:
        message.parameters[_FINAL].bool_param = final
    return message.SerializeToString()


# Typed, because True, 1 and 1.0 are equal. Small, because a value may be a long string.
@functools.lru_cache(maxsize=16, typed=True)
def _parameters(keys: tuple[str, ...], *values: Parameter) -> bytes:
    message = ModelInferResponse()
    _fill(message.parameters, zip(keys, values, strict=True))
    return message.SerializeToString()


def _fill(field: Mapping[str, InferParameter], parameters: Iterable[tuple[str, Parameter]]) -> None:
    for key, value in parameters:
        if isinstance(value, bool):
            field[key].bool_param = value
        elif isinstance(value, str):
            field[key].string_param = value
        elif isinstance(value, float):
            field[key].double_param = value
        elif value < 1 << 63:
            field[key].int64_param = value
        else:
            field[key].uint64_param = value


@functools.lru_cache(maxsize=1024)
def _varint(number: int) -> bytes:
    digits = []
    while number > 0x7F:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes((*digits, number))
