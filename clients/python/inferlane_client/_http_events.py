"""`generate_stream`, the one way to stream over HTTP. Its JSON has no shapes and no datatypes."""

import contextlib
import json
import math
from collections.abc import AsyncIterable, AsyncIterator
from typing import Any

import numpy as np

from inferlane_client._arrays import BYTES, datatype_of, to_array
from inferlane_client._errors import ModelError, Unsupported
from inferlane_client._http_wire import from_json
from inferlane_client._messages import (
    JSON_TYPE,
    Reply,
    Request,
    Tensor,
    TensorMetadata,
    is_hosted,
    tensor_parameter,
)


def write(request: Request) -> bytes:
    document: dict[str, Any] = {t.name: _json_value(t, request) for t in request.inputs}
    hints = {tensor_parameter(key, name) for key in ("list", "content_type") for name in document}
    if parameters := {k: v for k, v in request.options.parameters.items() if k not in hints}:
        document["parameters"] = parameters
    try:
        return json.dumps(document, default=bytes.decode).encode()
    except UnicodeDecodeError:
        raise Unsupported("a stream over HTTP carries only UTF-8 strings; use grpc://") from None


def _json_value(tensor: Tensor, request: Request) -> Any:
    """A hosted model gets the JSON unchanged, so its inputs keep the form that the caller gave."""
    array, hints = to_array(tensor), request.options.parameters
    if not is_hosted(request.model) or array.shape not in ((), (1,)):
        return array.tolist()
    is_whole = tensor.datatype == BYTES and [t.name for t in request.inputs] == ["request"]
    if is_whole or tensor_parameter("content_type", tensor.name) in hints:
        with contextlib.suppress(ValueError):
            return json.loads(array.item())
    is_list = any(t.name == tensor.name and t.shape == (-1,) for t in request.model.inputs)
    return (
        [array.item()]
        if is_list or tensor_parameter("list", tensor.name) in hints
        else array.item()
    )


async def split(chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """The data of each server-sent event, which here is one line of any length."""
    rest = bytearray()
    async for chunk in chunks:
        rest += chunk
        if b"\n" in chunk:
            *lines, rest = rest.split(b"\n")
            for line in lines:
                if line.startswith(b"data:"):
                    yield bytes(line[5:])


class EventReader:
    """Gives each output the datatype and the shape that the model's metadata implies."""

    def __init__(self, request: Request, is_batched: bool) -> None:
        self._model, self._wanted = request.model, request.options.outputs
        shapes = [tensor.shape for tensor in request.inputs if tensor.shape]
        batch = shapes[0][:1] if is_batched and shapes else ()
        self._declared = {
            output.name: output._replace(shape=batch + output.shape[len(batch) :])
            for output in request.model.outputs
        }

    def read(self, event: bytes) -> Reply:
        document = json.loads(event)
        if "error" in document and "model_name" not in document:
            return Reply([], {}, error=ModelError(document["error"]))
        outputs = []
        parameters: dict[str, Any] = {}
        for key, value in document.items():
            if is_hosted(self._model) and not _fits_a_tensor(value):
                value, parameters[tensor_parameter("content_type", key)] = (
                    json.dumps(value),
                    JSON_TYPE,
                )
            if key in self._declared:
                if key in self._wanted or not self._wanted:
                    outputs.append(_shaped(self._declared[key], value))
            elif key in ("model_name", "model_version"):
                continue
            elif is_hosted(self._model) and not key.startswith("inferlane."):
                outputs.append(from_json(key, datatype_of(np.array(value)) or BYTES, value))
            else:
                parameters[key] = value
        return Reply(outputs, parameters)


def _fits_a_tensor(value: Any) -> bool:
    try:
        kinds = set(map(type, np.array(value, object).flat))
    except ValueError:
        return False
    return kinds <= {int, float} or kinds in ({str}, {bool})


def _shaped(declared: TensorMetadata, value: Any) -> Tensor:
    tensor = from_json(declared.name, declared.datatype, value)
    count = math.prod(tensor.shape)
    fixed = math.prod(size for size in declared.shape if size != -1)
    free = count // (fixed or 1)
    if declared.shape.count(-1) > 1 and free != 1:
        raise Unsupported(
            f"a stream over HTTP has no shapes, and that of output {declared.name!r} does not "
            f"follow from {list(declared.shape)}; use grpc://"
        )
    shape = tuple(free if size == -1 else size for size in declared.shape)
    return tensor._replace(shape=shape if math.prod(shape) == count else (count,))
