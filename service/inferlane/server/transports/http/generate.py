"""The routes `generate` and `generate_stream`, whose tensors are the members of flat JSON."""

import functools
import json
import math
from typing import Any

import numpy as np
from aiohttp import web

from inferlane.core import elements, strings
from inferlane.core.datatypes import BYTES
from inferlane.core.documents import shown
from inferlane.core.errors import InferenceError, Refusal, invalid
from inferlane.core.request import Request, Response, Servable, Tensor
from inferlane.core.spec import ModelSpec, Shape, TensorSpec, fits, show
from inferlane.core.tensor_parameters import CONTENT_TYPE, LIST
from inferlane.server.api.inference import check_counts
from inferlane.server.api.parameters import header
from inferlane.server.transports.http import fields
from inferlane.server.transports.http.bodies import compressed
from inferlane.server.transports.http.content import Content
from inferlane.server.transports.http.gateway import Gateway
from inferlane.server.transports.http.requests import check_parameter
from inferlane.server.transports.http.responses import json_elements, response_head
from inferlane.server.transports.http.status import EVENTS, JSON, dumps, error_document, status_of
from inferlane.server.transports.http.streaming import relay
from inferlane.server.transports.http.turn import Turn

_IS_JSON = ((CONTENT_TYPE, JSON["Content-Type"]),)


async def generate(gateway: Gateway, http: web.BaseRequest, name: str, version: str) -> Content:
    model, request = await _receive(gateway, http, name, version)
    found: list[Response] = []
    with gateway.submit(http, model, request) as queue:
        while len(found) < 2:
            response = await queue.next()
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
    encode = functools.partial(_flat, model.spec, request.header.id)
    body = await gateway.offloader.write(found[0].cost, encode, found[0])
    return await compressed(http, body, JSON)


async def generate_stream(
    gateway: Gateway, http: web.BaseRequest, name: str, version: str
) -> web.StreamResponse:
    model, request = await _receive(gateway, http, name, version)

    def event(response: Response) -> bytes:
        if response.error:
            data = dumps(error_document(response.error))
        elif response.outputs is None:
            return b""
        else:
            try:
                data = _flat(model.spec, request.header.id, response)
            except InferenceError as error:
                data = dumps(error_document(error))
        return b"data: " + data + b"\n\n"

    with gateway.submit(http, model, request) as queue:
        first = await queue.next()
        if isinstance(first.error, Refusal):
            raise first.error
        status = status_of(first.error) if first.error else 200
        stream = web.StreamResponse(status=status, headers=EVENTS)
        gateway.origins.share(http, stream)
        await relay(http, stream, first, queue, event)
    return stream


async def _receive(
    gateway: Gateway, http: web.BaseRequest, name: str, version: str
) -> tuple[Servable, Request]:
    data = await gateway.bodies.read_json(http)
    catalog = gateway.service.catalog
    with Turn(catalog, name) as turn:
        await turn.to_read(len(data))
        spec = catalog.find(name, version).spec
        request = await gateway.offloader.read(len(data), _read, data, spec)
        await turn.to_submit(request)
        return catalog.find(name, version), request  # it may have been reloaded meanwhile


def _read(data: bytes, spec: ModelSpec) -> Request:
    """Takes the keys in the body's order, since clients match the first mistake's phrase.

    Only the members of `parameters` can steer the server. Beside the inputs, a key such as
    `timeout` or `priority` is the model's own.
    """
    document = fields.document(data)
    check_counts(parameters=document)
    request_id = ""
    inputs: list[Tensor] = []
    plain: dict[str, Any] = {}
    nested: dict[str, Any] = {}
    for key, value in document.items():
        if key == "id" and key not in spec.inputs:
            request_id = _id(value)
            # As a parameter, it would keep requests from being merged or found in a cache.
            compares_requests = spec.cached or spec.merge_requests or spec.steps
            if request_id and not (compares_requests or spec.signature.takes_any_input):
                plain[key] = request_id
        elif key == "parameters" and (key not in spec.inputs or isinstance(value, dict)):
            nested = _nested(spec, value, inputs)
        elif spec.signature.takes_any_input:
            inputs.append(_untyped(key, value))
        elif key in spec.inputs:
            inputs.append(_tensor(spec, spec.inputs[key], value))
        else:
            check_parameter(key, value, is_plain=True)
            plain[key] = value
    request = Request(inputs, header(request_id, (), nested))
    if plain:
        request.amend(parameters=plain | request.header.parameters)
    return request


def _id(value: Any) -> str:
    try:
        return "" if value is None else fields.checked(value, str, "'id' of the request")
    except InferenceError as error:
        raise invalid(f"{error} ({elements.NOT_A_STRING})") from None


def _nested(spec: ModelSpec, members: Any, inputs: list[Tensor]) -> dict[str, Any]:
    """The parameters among the members of `parameters`. The others are added to `inputs`."""
    if members is None:
        return {}
    if not isinstance(members, dict):
        raise invalid(f"Expected JSON object for keyword: 'parameters', got {shown(members)}")
    check_counts(parameters=members)
    try:
        for key, value in members.items():
            if key in spec.inputs:
                inputs.append(_tensor(spec, spec.inputs[key], value))
            else:
                check_parameter(key, value)
    except InferenceError as error:
        raise error.prefixed("Converting keyword: 'parameters': ") from None
    return {key: value for key, value in members.items() if key not in spec.inputs}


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
    """With no declared type to convert it to, the model gets the value as JSON."""
    try:
        data = strings.pack([json.dumps(value, ensure_ascii=False, separators=(",", ":"))])
    except UnicodeEncodeError:
        raise invalid(f"input '{name}' has a lone surrogate, which is not text") from None
    return Tensor(name, BYTES, (1,), data, parameters=_IS_JSON)


def _spread(count: int, pattern: Shape) -> Shape | None:
    """The last free dimension takes what the fixed ones leave, and any other is 1."""
    shape = [abs(size) for size in pattern]
    if free := [index for index, size in enumerate(pattern) if size == -1]:
        shape[free[-1]] = count // (math.prod(shape) or 1)
    return tuple(shape) if math.prod(shape) == count else None


def _flat(spec: ModelSpec, request_id: str, response: Response) -> bytes:
    document = {**(response.parameters or {}), **response_head(spec, request_id, response)}
    for tensor in response.outputs or ():
        values = json_elements(tensor)
        if spec.signature.gives_any_output:
            document[tensor.name] = _as_given(tensor, values)
        else:
            document[tensor.name] = values[0] if len(values) == 1 else values
    return dumps(document)


def _as_given(tensor: Tensor, values: list[Any]) -> Any:
    """The value as the model gave it. It declares no outputs, so the tensor's parameters tell."""
    parameters = dict(tensor.parameters)
    if CONTENT_TYPE in parameters:
        return json.loads(values[0])
    if tensor.shape == (1,) and LIST not in parameters:
        return values[0]
    return np.array(values, object).reshape(tensor.shape).tolist()
