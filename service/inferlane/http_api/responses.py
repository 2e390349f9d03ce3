"""Writes the body that answers `infer`."""

import functools
from collections.abc import Mapping
from typing import Any

from inferlane.api.inference import Written
from inferlane.core import elements
from inferlane.core.errors import invalid
from inferlane.core.hosting import split_content_types
from inferlane.core.request import Response, Tensor
from inferlane.core.spec import ModelSpec, Shape
from inferlane.http_api.requests import BINARY_ONLY, Wishes
from inferlane.http_api.status import JSON, dumps

JSON_SIZE_HEADER = "Inference-Header-Content-Length"


def encode(
    spec: ModelSpec, request_id: str, response: Response, wishes: Wishes
) -> tuple[bytes, Mapping[str, str]]:
    """The body and its headers. Raises InferenceError if JSON cannot carry an output."""
    tensors = response.outputs
    if tensors and not response.parameters and not wishes.extras:
        signature = [(t.name, t.datatype, t.shape, t.nbytes) for t in tensors]
        if all(wishes.binary.get(entry[0], wishes.all_binary) for entry in signature):
            head = _binary_head(spec.name, spec.version, *signature)
            if request_id:
                head = b'{"id":%b,%b' % (dumps(request_id), head[1:])
            return _followed(head, [tensor.content() for tensor in tensors])
    document = heading(spec, request_id)
    content_types: Mapping[str, object] = {}
    if response.parameters:
        own, content_types = split_content_types(response.parameters)
        if own:
            document["parameters"] = own
    outputs = document["outputs"] = []
    binary: list[bytes | memoryview] = []
    for tensor in response.outputs or ():
        entry: dict[str, Any] = {
            "name": tensor.name,
            "datatype": tensor.datatype,
            "shape": tensor.shape,
        }
        outputs.append(entry)
        if tensor.name in content_types:
            entry["parameters"] = {"content_type": content_types[tensor.name]}
        if isinstance(tensor.data, Written):
            continue
        if wishes.binary.get(tensor.name, wishes.all_binary):
            binary.append(tensor.content())
            entry.setdefault("parameters", {})["binary_data_size"] = tensor.nbytes
        elif tensor.datatype in BINARY_ONLY:
            raise invalid(
                f"sending {tensor.datatype} data via JSON is not supported. Please use the binary "
                f"data format for output {tensor.name}"
            )
        else:
            entry["data"] = json_elements(tensor)
    head = dumps(document)
    return _followed(head, binary) if binary else (head, JSON)


@functools.lru_cache(maxsize=4096)
def _binary_head(model: str, version: str, *outputs: tuple[str, str, Shape, int]) -> bytes:
    """It repeats from one response to the next."""
    entries = [
        {"name": name, "datatype": kind, "shape": shape, "parameters": {"binary_data_size": size}}
        for name, kind, shape, size in outputs
    ]
    return dumps({"model_name": model, "model_version": version, "outputs": entries})


def _followed(head: bytes, binary: list[bytes | memoryview]) -> tuple[bytes, Mapping[str, str]]:
    headers = {"Content-Type": "application/octet-stream", JSON_SIZE_HEADER: str(len(head))}
    return b"".join([head, *binary]), headers


def heading(spec: ModelSpec, request_id: str) -> dict[str, Any]:
    names = {"model_name": spec.name, "model_version": spec.version}
    return {"id": request_id, **names} if request_id else names


def json_elements(tensor: Tensor) -> list[Any]:
    try:
        return elements.unpack(tensor.datatype, tensor.content())
    except UnicodeDecodeError:
        raise invalid(
            f"output '{tensor.name}' is not UTF-8, so JSON cannot carry it; ask the infer route "
            "for it with the parameter binary_data"
        ) from None
