"""`generate_stream`, the one way to stream over HTTP. Its JSON has no shapes and no datatypes."""

import json
import math
from collections.abc import AsyncIterable, AsyncIterator
from typing import Any

import numpy as np

from inferlane_client._arrays import BYTES, datatype_of, to_array
from inferlane_client._errors import ModelError, Unsupported
from inferlane_client._http_wire import from_json
from inferlane_client._messages import Reply, Request, Tensor, TensorMetadata, is_open_ended


def write(request: Request) -> bytes:
    document: dict[str, Any] = {t.name: to_array(t).tolist() for t in request.inputs}
    if request.options.parameters:
        document["parameters"] = dict(request.options.parameters)
    try:
        return json.dumps(document, default=bytes.decode).encode()
    except UnicodeDecodeError:
        raise Unsupported("a stream over HTTP carries only UTF-8 strings; use grpc://") from None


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
        outputs, parameters = [], {}
        for key, value in document.items():
            if key in self._declared:
                if key in self._wanted or not self._wanted:
                    outputs.append(_shaped(self._declared[key], value))
            elif key in ("model_name", "model_version"):
                continue
            elif is_open_ended(self._model) and not key.startswith("inferlane."):
                outputs.append(from_json(key, datatype_of(np.array(value)) or BYTES, value))
            else:
                parameters[key] = value
        return Reply(outputs, parameters)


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
