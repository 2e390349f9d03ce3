"""The route `infer`."""

import functools

from aiohttp import web

from inferlane.core.errors import invalid
from inferlane.core.request import Servable
from inferlane.server.api.inference import refuse_decoupled
from inferlane.server.transports.http import requests, responses
from inferlane.server.transports.http.bodies import compressed
from inferlane.server.transports.http.content import Content
from inferlane.server.transports.http.gateway import Gateway
from inferlane.server.transports.http.offload import INLINE_BYTES
from inferlane.server.transports.http.turn import Turn


async def infer(gateway: Gateway, http: web.BaseRequest, name: str, version: str) -> Content:
    body = await gateway.bodies.read(http)
    catalog = gateway.service.catalog
    with Turn(catalog, name) as turn:
        # A request that must wait for its model is read first, so that its timeout counts.
        if not turn.needs_load():
            model = _find(gateway, name, version)
        json_size = _json_size(http, len(body))
        gateway.bodies.check_json(json_size)
        if json_size == 0 and responses.JSON_SIZE_HEADER in http.headers:
            await turn.to_read(len(body))
            model = _find(gateway, name, version)
            request, wanted = requests.read_raw(body, model.spec)
        elif json_size <= INLINE_BYTES:
            request, wanted = requests.read(body, json_size, name)
        else:
            layout = await gateway.offloader.read(
                json_size, requests.read_layout, body[:json_size], name
            )
            request, wanted = requests.fill(layout, body, json_size, name)
        del body  # free it now, since the queue's byte limit counts only the tensors
        if json_size > INLINE_BYTES or catalog.on_demand:
            await turn.to_submit(request)
            model = _find(gateway, name, version)  # it may have been reloaded meanwhile
    response = await gateway.call(http, model, request, wanted.extensions)
    if response.error:
        raise response.error
    spec, request_id = model.spec, request.header.id
    if (size := responses.json_bytes(response, wanted)) <= INLINE_BYTES:
        return await compressed(http, *responses.encode(spec, request_id, response, wanted))
    encode = functools.partial(responses.encode, spec, request_id, wanted=wanted)
    return await compressed(http, *await gateway.offloader.write(size, encode, response))


def _find(gateway: Gateway, name: str, version: str) -> Servable:
    model = gateway.service.catalog.find(name, version)
    refuse_decoupled(model, "HTTP end point", "generate_stream, or gRPC's ModelStreamInfer")
    return model


def _json_size(http: web.BaseRequest, body_size: int) -> int:
    text = http.headers.get(responses.JSON_SIZE_HEADER)
    if text is None:
        return body_size
    if not (text.isascii() and text.isdigit() and len(text) < 20 and int(text) <= body_size):
        raise invalid(
            f"inference header size should be in range (0, {body_size}), got: {text[:200]}; "
            f"{responses.JSON_SIZE_HEADER} is the length of the JSON that starts the body"
        )
    return int(text)
