"""Answers on the routes that a hosted model had under LitServe or KServe."""

import json
from typing import Any

from aiohttp import web
from multidict import CIMultiDict

from inferlane.core import hosting
from inferlane.core.errors import InferenceError
from inferlane.core.request import Request, Response, Tensor
from inferlane.http_api.bodies import compressed
from inferlane.http_api.gateway import Gateway, headers_of
from inferlane.http_api.status import HttpError, answer, dumps, error_document, status_of
from inferlane.http_api.streaming import relay

_FRAMING = ("content-length", "transfer-encoding", "connection")


async def call(gateway: Gateway, http: web.BaseRequest, name: str, path: str) -> web.StreamResponse:
    """`path` is the one that the model knows."""
    body = await gateway.bodies.read_json(http)
    model = gateway.find(name, "")
    query = http.rel_url.raw_query_string
    head = ((hosting.METHOD, http.method), (hosting.PATH, f"{path}?{query}" if query else path))
    request = Request([Tensor(hosting.BODY, "UINT8", (len(body),), body)])
    request.headers = head + headers_of(http)
    del body
    try:
        answers = gateway.submit(http, model, request)
    except InferenceError as error:
        return _refusal(model.spec.backend, error)
    with answers:
        first = await answers.next()
        if first.error and not first.parameters:
            return _refusal(model.spec.backend, first.error)
        status, headers = _head(first)
        if first.final and "content-encoding" in headers:
            return web.Response(body=_content(first), status=status, headers=headers)
        if first.final:
            whole = await compressed(http, _content(first), headers)
            whole.set_status(status)
            return whole
        stream = web.StreamResponse(status=status, headers=headers)
        last = await relay(http, stream, first, answers, _content)
    if last.error and not _own_error(last) and http.transport:
        http.transport.close()  # before the last chunk, so that no client takes the body as whole
    return stream


async def v1_call(
    gateway: Gateway, http: web.BaseRequest, name: str, verb: str
) -> web.StreamResponse:
    spec = gateway.find(name, "").spec
    if spec.backend != hosting.KSERVE:
        raise HttpError(400, f"'{name}' is no KServe model; call /v2/models/{name}/infer")
    return await call(gateway, http, spec.name, f"/v1/models/{name}:{verb}")


async def v1_status(gateway: Gateway, http: web.BaseRequest, name: str) -> web.Response:
    is_ready = await gateway.find(name, "").is_ready()
    return answer({"name": name, "ready": is_ready}, 200 if is_ready else 503)


async def v1_list(gateway: Gateway, http: web.BaseRequest) -> web.Response:
    specs = {s.servable.spec.name: s.servable.spec for s in gateway.service.repository.all_served()}
    plans = {name: spec.plan for name, spec in specs.items() if spec.plan}
    document: dict[str, Any] = {
        "models": [
            plan.own_name or name
            for name, plan in plans.items()
            if specs[name].backend == hosting.KSERVE
        ]
    }
    if openai := [n for n, plan in plans.items() if any(m == "OPTIONS" for m, _ in plan.routes)]:
        data = [{"id": n, "object": "model", "created": 0, "owned_by": "inferlane"} for n in openai]
        document |= {"object": "list", "data": data}
    return answer(document)


async def root(gateway: Gateway, http: web.BaseRequest) -> web.Response:
    backends = {served.servable.spec.backend for served in gateway.service.repository.all_served()}
    if hosting.LITSERVE in backends and hosting.KSERVE not in backends:
        return web.Response(text="litserve running")
    return answer({"status": "alive"})


async def health(gateway: Gateway, http: web.BaseRequest, *names: str) -> web.Response:
    repository = gateway.service.repository
    is_ready = not repository.leaving and all(
        [await repository.is_model_ready(name, "") for name in names]
    )
    return web.Response(text="ok") if is_ready else web.Response(text="not ready", status=503)


def probed(gateway: Gateway, is_well: bool, document: dict[str, Any]) -> web.Response:
    """A v2 probe's answer. Triton's has no body, but KServe's own client reads one."""
    status, served = 200 if is_well else 400, gateway.service.repository.all_served()
    if any(each.servable.spec.backend == hosting.KSERVE for each in served):
        return answer(document, status)
    return web.Response(status=status)


def _refusal(backend: str, error: InferenceError) -> web.Response:
    key = "detail" if backend == hosting.LITSERVE else "error"
    return answer({key: error_document(error)["error"]}, status_of(error))


def _head(response: Response) -> tuple[int, CIMultiDict[str]]:
    parameters = response.parameters or {}
    listed = json.loads(str(parameters.get(hosting.HEADERS, "[]")))
    headers = CIMultiDict(
        (name, value)
        for name, value in listed
        if name.lower() not in _FRAMING and (name + value).isprintable()
    )
    headers.setdefault("Content-Type", "application/octet-stream")
    return int(parameters.get(hosting.STATUS, 200)), headers


def _own_error(response: Response) -> bytes:
    return str((response.parameters or {}).get(hosting.ERROR_BODY, "")).encode()


def _content(response: Response) -> bytes:
    if response.error:
        return _own_error(response) or dumps(error_document(response.error)) + b"\n"
    return b"".join([tensor.content() for tensor in response.outputs or ()])
