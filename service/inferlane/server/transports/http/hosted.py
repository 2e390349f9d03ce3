"""Answers on the routes that a hosted model had under LitServe or KServe."""

import asyncio
import itertools
import json
import re
from typing import Any

from aiohttp import web
from multidict import CIMultiDict

from inferlane.core.errors import InferenceError
from inferlane.core.request import Demand, Request, Response, Tensor
from inferlane.core.signature import BODY, ERROR_BODY, HEADERS, METHOD, PATH, STATUS
from inferlane.server.repository.config.hosted import KSERVE, LITSERVE
from inferlane.server.transports.http.bodies import compressed
from inferlane.server.transports.http.gateway import Gateway, metadata_of
from inferlane.server.transports.http.responses import VERSION_HEADER
from inferlane.server.transports.http.status import (
    HttpError,
    answer,
    dumps,
    error_document,
    status_of,
)
from inferlane.server.transports.http.streaming import relay

V1_CALL = re.compile("/v1/models/([^/]+)(?::|%3A)(predict|explain)")

_FRAMING = ("content-length", "transfer-encoding", "connection")


async def call(
    gateway: Gateway,
    http: web.BaseRequest,
    name: str,
    path: str,
    body: bytes | None = None,
    *,
    has_turn: bool = False,
) -> web.StreamResponse:
    """Passes the call to the model as a request. `path` has no `/models/NAME` prefix."""
    if body is None:
        body = await gateway.bodies.read_json(http)
    await gateway.service.catalog.bring_in(name, Demand(len(body), is_new_work=not has_turn))
    model = gateway.service.catalog.find(name, "")
    query = http.rel_url.raw_query_string
    head = ((METHOD, http.method), (PATH, f"{path}?{query}" if query else path))
    request = Request([Tensor(BODY, "UINT8", (len(body),), body)])
    request.amend(metadata=head + metadata_of(http))
    del body
    try:
        queue = gateway.submit(http, model, request)
    except InferenceError as error:
        return _refusal(model.spec.backend, error)
    with queue:
        first = await queue.next()
        if first.error and not first.parameters:
            return _refusal(model.spec.backend, first.error)
        status, headers = _head(first)
        if first.final and "content-encoding" in headers:
            return web.Response(body=_content(first), status=status, headers=headers)
        if first.final:
            whole = await compressed(http, _content(first), headers)
            return web.Response(body=whole.body, status=status, headers=whole.headers)
        stream = web.StreamResponse(status=status, headers=headers)
        gateway.origins.share(http, stream)
        last = await relay(http, stream, first, queue, _content)
    if last.error and not _own_error(last) and http.transport:
        http.transport.close()  # before the last chunk, so that no client takes the body as whole
    return stream


async def v1_call(
    gateway: Gateway, http: web.BaseRequest, name: str, verb: str
) -> web.StreamResponse:
    body = await gateway.bodies.read_json(http)
    await gateway.service.catalog.bring_in(name, Demand(len(body)))
    spec = gateway.service.catalog.find(name, "").spec
    if spec.backend != KSERVE:
        raise HttpError(400, f"'{name}' is no KServe model; call /v2/models/{name}/infer")
    return await call(gateway, http, spec.name, f"/v1/models/{name}:{verb}", body, has_turn=True)


async def v1_status(gateway: Gateway, http: web.BaseRequest, name: str) -> web.Response:
    catalog = gateway.service.catalog
    is_ready = await catalog.is_model_ready(catalog.find(name, "").spec.name, "")
    return answer({"name": name, "ready": is_ready}, 200 if is_ready else 503)


async def v1_list(gateway: Gateway, http: web.BaseRequest) -> web.Response:
    return answer(v1_models(gateway))


def v1_models(gateway: Gateway) -> dict[str, Any]:
    specs = {s.servable.spec.name: s.servable.spec for s in gateway.service.catalog.all_served()}
    names = [s.signature.alias or name for name, s in specs.items() if s.backend == KSERVE]
    document: dict[str, Any] = {"models": names}
    # Only LitServe's OpenAI specs take OPTIONS. OpenAI's clients list models at this same path.
    if openai := [name for name, s in specs.items() if "OPTIONS" in dict(s.signature.routes)]:
        document |= {"object": "list", "data": [openai_model(name) for name in openai]}
    return document


def openai_model(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "inferlane"}


async def v2_list(gateway: Gateway, http: web.BaseRequest) -> web.Response:
    """The ready models of every kind, in KServe's form. Triton has no such route."""
    models = [served.servable for served in gateway.service.catalog.all_served()]
    ready = await asyncio.gather(*(model.is_ready() for model in models))
    names = (m.spec.signature.alias or m.spec.name for m in itertools.compress(models, ready))
    return answer({"models": list(dict.fromkeys(names))})


async def root(gateway: Gateway, http: web.BaseRequest) -> web.Response:
    backends = {served.servable.spec.backend for served in gateway.service.catalog.all_served()}
    if LITSERVE in backends and KSERVE not in backends:
        return web.Response(text="litserve running")
    return answer({"status": "alive"})


async def health(gateway: Gateway, http: web.BaseRequest, *names: str) -> web.Response:
    repository = gateway.service.catalog
    is_ready = not repository.leaving and all(
        [await repository.is_model_ready(name, "") for name in names]
    )
    return web.Response(text="ok") if is_ready else web.Response(text="not ready", status=503)


def probe_response(gateway: Gateway, is_well: bool, document: dict[str, Any]) -> web.Response:
    """A v2 probe's answer. Triton's has no body, but KServe's own client reads one."""
    status, served = 200 if is_well else 400, gateway.service.catalog.all_served()
    if any(each.servable.spec.backend == KSERVE for each in served):
        return answer(document, status)
    return web.Response(status=status)


def _refusal(backend: str, error: InferenceError) -> web.Response:
    key = "detail" if backend == LITSERVE else "error"
    return answer({key: error_document(error)["error"]}, status_of(error))


def _head(response: Response) -> tuple[int, CIMultiDict[str]]:
    parameters = response.parameters or {}
    listed = json.loads(str(parameters.get(HEADERS, "[]")))
    headers = CIMultiDict(
        (name, value)
        for name, value in listed
        if name.lower() not in _FRAMING and (name + value).isprintable()
    )
    if response.version:
        headers[VERSION_HEADER] = response.version
    headers.setdefault("Content-Type", "application/octet-stream")
    return int(parameters.get(STATUS, 200)), headers


def _own_error(response: Response) -> bytes:
    return str((response.parameters or {}).get(ERROR_BODY, "")).encode()


def _content(response: Response) -> bytes:
    if response.error:
        return _own_error(response) or dumps(error_document(response.error)) + b"\n"
    return b"".join([tensor.content() for tensor in response.outputs or ()])
