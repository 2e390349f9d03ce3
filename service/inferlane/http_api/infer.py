"""The route `infer`."""

from aiohttp import web

from inferlane.api.inference import require_one_answer
from inferlane.core.errors import invalid
from inferlane.http_api import requests, responses
from inferlane.http_api.bodies import compressed
from inferlane.http_api.gateway import Gateway


async def infer(gateway: Gateway, http: web.BaseRequest, name: str, version: str) -> web.Response:
    body = await gateway.bodies.read(http)
    model = gateway.find(name, version)
    require_one_answer(model, "HTTP end point", "generate_stream, or gRPC's ModelStreamInfer")
    json_size = _json_size(http, len(body))
    if json_size == 0 and responses.JSON_SIZE_HEADER in http.headers:
        request, wishes = requests.read_raw(body, model.spec)
    else:
        gateway.bodies.check_json(json_size)
        request, wishes = requests.read(body, json_size, name)
    del body  # the queue counts only the tensors
    with gateway.submit(http, model, request, wishes.extras) as answers:
        response = await answers.next()
    if response.error:
        raise response.error
    return await compressed(http, *responses.encode(model.spec, request.id, response, wishes))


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
