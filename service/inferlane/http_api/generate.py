"""The routes `generate` and `generate_stream`, whose tensors are the members of flat JSON."""

import json
import math
from typing import Any

import numpy as np
from aiohttp import web

from inferlane.api.inference import check_counts
from inferlane.core import elements, strings
from inferlane.core.datatypes import BYTES
from inferlane.core.documents import shown
from inferlane.core.errors import InferenceError, invalid
from inferlane.core.hosting import hints_of, tensor_parameter, without_hints
from inferlane.core.request import Request, Response, Tensor
from inferlane.core.spec import ModelSpec, Shape, TensorSpec, fits, show
from inferlane.http_api import fields
from inferlane.http_api.bodies import compressed
from inferlane.http_api.gateway import Gateway
from inferlane.http_api.requests import apply_parameter
from inferlane.http_api.responses import heading, json_elements
from inferlane.http_api.status import JSON, dumps, error_document, status_of
from inferlane.http_api.streaming import relay

_EVENTS = {"Content-Type": "text/event-stream; charset=utf-8", "Cache-Control": "no-cache"}


async def generate(
    gateway: Gateway, http: web.BaseRequest, name: str, version: str
) -> web.Response:
    document = fields.document(await gateway.bodies.read_json(http))
    model = gateway.find(name, version)
    request = _read(document, model.spec)
    found: list[Response] = []
    del document
    with gateway.submit(http, model, request) as answers:
        while len(found) < 2:
            response = await answers.next()
            if response.error:
                raise response.error
            if response.outputs is not None:
                found.append(response)
            if response.final:
                break
    if len(found) != 1:
        raise invalid(
            f"generate expects model to produce exactly 1 response, and '{name}' gave "
            f"{'more' if found else 'none'}; use generate_stream"
        )
    return await compressed(http, _flat(model.spec, request.id, found[0]), JSON)


async def generate_stream(
    gateway: Gateway, http: web.BaseRequest, name: str, version: str
) -> web.StreamResponse:
    document = fields.document(await gateway.bodies.read_json(http))
    model = gateway.find(name, version)
    request = _read(document, model.spec)
    del document

    def event(response: Response) -> bytes:
        error = response.error
        if not error and response.outputs is None:
            return b""
        try:
            data = (
                dumps(error_document(error)) if error else _flat(model.spec, request.id, response)
            )
        except InferenceError as unfit:
            data = dumps(error_document(unfit))
        return b"data: " + data + b"\n\n"

    with gateway.submit(http, model, request) as answers:
        first = await answers.next()
        status = status_of(first.error) if first.error else 200
        stream = web.StreamResponse(status=status, headers=_EVENTS)
        await relay(http, stream, first, answers, event)
    return stream


def _read(document: dict[str, Any], spec: ModelSpec) -> Request:
    request = Request([])
    if "id" not in spec.inputs:
        request.id = fields.optional(document, "id", str, "the request")
        document.pop("id", None)
    nested = {}
    if "parameters" not in spec.inputs or isinstance(document.get("parameters"), dict):
        nested = document.pop("parameters", None)
    if not isinstance(nested, dict | None):
        raise invalid(f"Expected JSON object for keyword: 'parameters', got {shown(nested)}")
    if spec.takes_any_input:
        hints = (tensor_parameter("content_type", key) for key in document)
        request.parameters = dict.fromkeys(hints, JSON["Content-Type"])
    for prefix, members in (("", document), ("Converting keyword: 'parameters': ", nested or {})):
        check_counts(parameters=members)
        try:
            for key, value in members.items():
                if spec.takes_any_input and not prefix:
                    request.inputs.append(_untyped(key, value))
                elif key in spec.inputs:
                    request.inputs.append(_tensor(spec, spec.inputs[key], value))
                else:
                    apply_parameter(request, key, value)
        except InferenceError as error:
            raise error.prefixed(prefix) from None
    return request


def _tensor(spec: ModelSpec, declared: TensorSpec, value: Any) -> Tensor:
    name, datatype, pattern = declared.name, declared.datatype, spec.full_shape(declared)
    try:
        flat, nesting = elements.flatten(value if isinstance(value, list) else [value])
        data = elements.pack(datatype, flat)
    except ValueError as cause:
        raise invalid(f"Unable to parse {datatype} input '{name}': {cause}") from None
    for shape in (nesting, nesting and (1, *nesting), _spread(len(flat), pattern)):
        if shape is not None and fits(shape, pattern):
            return Tensor(name, datatype, shape, data)
    raise invalid(
        f"The schema can not convert input '{name}' to tensor with proper shape: "
        f"{len(flat)} elements do not fill {show(pattern)}"
    )


def _untyped(name: str, value: Any) -> Tensor:
    """For a hosted model, which reads it back as the JSON that it is."""
    return Tensor(name, BYTES, (1,), strings.pack([dumps(value)]))


def _spread(count: int, pattern: Shape) -> Shape | None:
    """The last free dimension takes what the fixed ones leave, and any other is 1."""
    shape = [abs(size) for size in pattern]
    if free := [index for index, size in enumerate(pattern) if size == -1]:
        shape[free[-1]] = count // (math.prod(shape) or 1)
    return tuple(shape) if math.prod(shape) == count else None


def _flat(spec: ModelSpec, request_id: str, response: Response) -> bytes:
    parameters = response.parameters or {}
    document = {**without_hints(parameters), **heading(spec, request_id)}
    for tensor in response.outputs or ():
        values = json_elements(tensor)
        if spec.gives_any_output:
            document[tensor.name] = _as_given(
                tensor, values, dict(hints_of(parameters, tensor.name))
            )
        else:
            document[tensor.name] = values[0] if len(values) == 1 else values
    return dumps(document)


def _as_given(tensor: Tensor, values: list[Any], hints: dict[str, Any]) -> Any:
    """The value that a hosted model gave, since it declares no shape to restore that by."""
    if "content_type" in hints:
        return json.loads(values[0])
    if tensor.shape == (1,) and "list" not in hints:
        return values[0]
    return np.array(values, object).reshape(tensor.shape).tolist()
