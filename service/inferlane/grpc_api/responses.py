"""Writes `ModelInferResponse` and `ModelStreamInferResponse`.

Protobuf messages concatenate. So the part that repeats from one response to the next is
serialized once, and tensor bytes are copied once instead of into a message and out again.
"""

import functools
from collections.abc import Mapping
from typing import TypeAlias

from inferlane.core.errors import InferenceError, printable
from inferlane.core.hosting import split_content_types
from inferlane.core.request import Parameter, Response
from inferlane.core.spec import ModelSpec, Shape
from inferlane_protocol.inference_pb2 import ModelInferResponse, ModelStreamInferResponse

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
    signature = tuple([(tensor.name, tensor.datatype, tensor.shape) for tensor in outputs])
    parts: _Parts = []
    parameters, types = response.parameters, None
    if parameters and spec.plan:
        parameters, by_name = split_content_types(parameters)
        types = tuple(by_name.items())
    if parameters:
        is_plain = spec.steps and not parameters.get("sequence_id")  # then they are always the same
        parts.append(_remembered(*parameters.items()) if is_plain else _parameters(parameters))
    # Triton names no version in an error or a bare FINAL.
    version = "" if response.outputs is None else spec.version
    parts.append(_head(spec.name, version, signature, final, types))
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
    outputs: tuple[tuple[str, str, Shape], ...],
    final: bool | None,
    content_types: tuple[tuple[str, Parameter], ...] | None,
) -> bytes:
    message = ModelInferResponse(model_name=model, model_version=version)
    for name, datatype, shape in outputs:
        output = message.outputs.add(name=name, datatype=datatype, shape=shape)
        if content_types and (content_type := dict(content_types).get(name)):
            output.parameters["content_type"].string_param = str(content_type)
    if final is not None:
        message.parameters[_FINAL].bool_param = final
    return message.SerializeToString()


@functools.lru_cache(maxsize=16)
def _remembered(*parameters: tuple[str, Parameter]) -> bytes:
    return _parameters(dict(parameters))


def _parameters(parameters: Mapping[str, Parameter]) -> bytes:
    message = ModelInferResponse()
    for key, value in parameters.items():
        parameter = message.parameters[key]
        if isinstance(value, bool):
            parameter.bool_param = value
        elif isinstance(value, str):
            parameter.string_param = value
        elif isinstance(value, float):
            parameter.double_param = value
        elif value < 1 << 63:
            parameter.int64_param = value
        else:
            parameter.uint64_param = value
    return message.SerializeToString()


@functools.lru_cache(maxsize=1024)
def _varint(number: int) -> bytes:
    digits = []
    while number > 0x7F:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes((*digits, number))
