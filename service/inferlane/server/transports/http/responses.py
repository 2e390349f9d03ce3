"""Writes the body that answers `infer`."""

from collections.abc import Mapping
from typing import Any

from inferlane.core import elements
from inferlane.core.errors import invalid
from inferlane.core.request import Response, Tensor
from inferlane.core.spec import ModelSpec
from inferlane.core.tensor_parameters import of_output
from inferlane.server.api.inference import ShmOutput
from inferlane.server.transports.http.requests import BINARY_ONLY, OutputFormat
from inferlane.server.transports.http.status import JSON, dumps

JSON_SIZE_HEADER = "Inference-Header-Content-Length"
# On the routes whose bodies have no place for it, if weights chose the version.
VERSION_HEADER = "Inferlane-Model-Version"


def encode(
    spec: ModelSpec, request_id: str, response: Response, wanted: OutputFormat
) -> tuple[bytes, Mapping[str, str]]:
    """The body and its headers. Raises InferenceError if JSON cannot carry an output."""
    document = response_head(spec, request_id, response)
    if response.parameters:
        document["parameters"] = response.parameters
    outputs = document["outputs"] = []
    binary: list[bytes | memoryview] = []
    for tensor in response.outputs or ():
        entry: dict[str, Any] = {
            "name": tensor.name,
            "datatype": tensor.datatype,
            "shape": tensor.shape,
        }
        outputs.append(entry)
        if tensor.parameters and (parameters := of_output(spec, tensor)):
            entry["parameters"] = dict(parameters)
        if isinstance(tensor.data, ShmOutput):
            continue
        if wanted.binary.get(tensor.name, wanted.all_binary):
            entry.setdefault("parameters", {})["binary_data_size"] = tensor.nbytes
            binary.append(tensor.content())
        elif tensor.datatype in BINARY_ONLY:
            raise invalid(
                f"sending {tensor.datatype} data via JSON is not supported. Please use the binary "
                f"data format for output {tensor.name}"
            )
        else:
            entry["data"] = json_elements(tensor)
    head = dumps(document)
    if not binary:
        return head, JSON
    headers = {"Content-Type": "application/octet-stream", JSON_SIZE_HEADER: str(len(head))}
    return b"".join([head, *binary]), headers


def json_bytes(response: Response, wanted: OutputFormat) -> int:
    """The size of the tensors that `encode` would write as JSON."""
    size = 0
    for tensor in response.outputs or ():
        if not wanted.binary.get(tensor.name, wanted.all_binary):
            size += 0 if isinstance(tensor.data, ShmOutput) else tensor.nbytes
    return size


def response_head(spec: ModelSpec, request_id: str, response: Response) -> dict[str, Any]:
    names = {"model_name": spec.name, "model_version": response.version or spec.version}
    return {"id": request_id, **names} if request_id else names


def json_elements(tensor: Tensor) -> list[Any]:
    try:
        return elements.unpack(tensor.datatype, tensor.content())
    except UnicodeDecodeError:
        raise invalid(
            f"output '{tensor.name}' is not UTF-8, so JSON cannot carry it; ask the infer route "
            "for it with the parameter binary_data"
        ) from None
