"""The route `/v1/embeddings`."""

import base64
import functools
from typing import Any

import numpy as np
from aiohttp import web

from inferlane.core.request import RequestHeader, Response, Servable, Tensor
from inferlane.core.text_models import EMBED, EMBEDDING, PROMPT, PROMPT_NAME, TEXT
from inferlane.server.transports.http.bodies import compressed
from inferlane.server.transports.http.content import Content
from inferlane.server.transports.http.gateway import Gateway
from inferlane.server.transports.http.openai import models, options, rows
from inferlane.server.transports.http.openai.errors import bad_option
from inferlane.server.transports.http.status import JSON, dumps

_OPTIONS: options.Table = {
    **options.COMMON,
    "input": options.texts(rows.MAX_TEXTS),
    "encoding_format": options.one_of("float", "base64"),
    "dimensions": options.positive,
    PROMPT_NAME: options.text,
    PROMPT: options.text,
}
_DECIMAL_BYTES = 21  # of a float32 in JSON


async def embeddings(gateway: Gateway, http: web.BaseRequest, data: bytes) -> Content:
    given = await gateway.offloader.read(nbytes := len(data), _read, data)
    del data
    work = functools.partial(_embed, gateway, http, given)
    return await models.on_one_load(gateway, given["model"], EMBED, nbytes, work)


async def _embed(
    gateway: Gateway, http: web.BaseRequest, given: dict[str, Any], model: Servable
) -> Content:
    (size,) = model.spec.outputs[EMBEDDING].dims
    if given.get("dimensions", size) != size:
        problem = f"must be {size}, the size of this model's embeddings, got {given['dimensions']}"
        raise bad_option("dimensions", problem, "unsupported_value")
    parameters = {key: given[key] for key in (PROMPT_NAME, PROMPT) if key in given}
    header = RequestHeader(outputs=(EMBEDDING,), parameters=parameters)
    values, tokens = await rows.run(gateway, http, model, {TEXT: given["input"]}, header)
    is_base64 = given.get("encoding_format") == "base64"
    body = await gateway.offloader.write(
        values.nbytes if is_base64 else values.size * _DECIMAL_BYTES,
        functools.partial(_write, model.spec.name, tokens, is_base64),
        Response([Tensor(EMBEDDING, "FP32", values.shape, values.tobytes())]),
    )
    return await compressed(http, body, {**JSON, **models.version_header(gateway, model)})


def _read(data: bytes) -> dict[str, Any]:
    return options.read_body(data, _OPTIONS, "input")


def _write(model: str, tokens: int, is_base64: bool, response: Response) -> bytes:
    (tensor,) = response.outputs or ()
    values = np.frombuffer(tensor.content(), "<f4").reshape(tensor.shape)
    vectors = [base64.b64encode(row).decode() for row in values] if is_base64 else values.tolist()
    data = [{"object": "embedding", "index": n, "embedding": v} for n, v in enumerate(vectors)]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return dumps({"object": "list", "model": model, "data": data, "usage": usage})
