"""The HTTP bodies and statuses of metadata and `infer`."""

import json
from typing import Any

import numpy as np

from inferlane_client import _errors
from inferlane_client._arrays import BF16, DTYPES, to_tensor
from inferlane_client._messages import (
    ModelMetadata,
    Reply,
    Request,
    Tensor,
    TensorMetadata,
    tensor_parameter,
)

JSON_SIZE_HEADER = "Inference-Header-Content-Length"

_ERRORS: dict[int, type[_errors.RemoteError]] = {
    **dict.fromkeys((400, 413, 422), _errors.InvalidRequest),
    **dict.fromkeys((401, 403), _errors.AccessDenied),
    **dict.fromkeys((408, 504), _errors.DeadlineExceeded),
    **dict.fromkeys((429, 502, 503), _errors.Unavailable),
    404: _errors.NotFound,
    500: _errors.ModelError,
    501: _errors.Unsupported,
}


def to_error(status: int, body: bytes) -> _errors.RemoteError:
    try:
        message = str(json.loads(body.removeprefix(b"data:"))["error"])
    except (ValueError, KeyError, TypeError):  # a proxy's page, perhaps
        message = f"HTTP {status} {body[:500].decode(errors='replace')}".strip()
    return _ERRORS.get(status, _errors.RemoteError)(message)


def read_index(body: bytes) -> list[str]:
    return [model["name"] for model in json.loads(body) if model.get("state") == "READY"]


def read_metadata(body: bytes) -> ModelMetadata:
    document = json.loads(body)
    inputs, outputs = (
        tuple(TensorMetadata(t["name"], t["datatype"], tuple(t["shape"])) for t in tensors or ())
        for tensors in (document.get("inputs"), document.get("outputs"))
    )
    return ModelMetadata(document["name"], document.get("platform", ""), inputs, outputs)


def write(request: Request) -> tuple[bytes, dict[str, str]]:
    """The body, with binary tensors, and its headers."""
    document: dict[str, Any] = {
        "parameters": {**request.options.parameters, "binary_data_output": True},
        "inputs": [
            {
                "name": tensor.name,
                "datatype": tensor.datatype,
                "shape": tensor.shape,
                "parameters": {"binary_data_size": len(tensor.data)},
            }
            for tensor in request.inputs
        ],
    }
    if names := request.options.outputs:
        document["outputs"] = [{"name": n, "parameters": {"binary_data": True}} for n in names]
    head = json.dumps(document).encode()
    headers = {"content-type": "application/octet-stream", JSON_SIZE_HEADER: str(len(head))}
    return b"".join([head, *(tensor.data for tensor in request.inputs)]), headers


def read(body: bytes, json_size: str | None) -> Reply:
    position = int(json_size or len(body))
    document = json.loads(body[:position])
    outputs, parameters = [], document.get("parameters") or {}
    for entry in document.get("outputs") or ():
        name, datatype = entry["name"], entry["datatype"]
        own = entry.get("parameters") or {}
        size = own.pop("binary_data_size", None)
        parameters |= {tensor_parameter(key, name): value for key, value in own.items()}
        if size is None:
            data = from_json(name, datatype, entry["data"]).data
        else:
            data = memoryview(body)[position : position + size]
            position += size
        outputs.append(Tensor(name, datatype, tuple(entry["shape"]), data))
    return Reply(outputs, parameters)


def from_json(name: str, datatype: str, values: Any) -> Tensor:
    dtype = np.float32 if datatype == BF16 else DTYPES.get(datatype, object)
    return to_tensor(name, datatype, np.array(values, dtype))
