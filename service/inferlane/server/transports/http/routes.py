"""Which handler answers which path."""

import functools
import re
from collections.abc import Awaitable, Callable, Iterable
from typing import NamedTuple, TypeAlias
from urllib.parse import unquote

from aiohttp import web

from inferlane.server.api.access import Scope
from inferlane.server.repository.config.as_json import as_document
from inferlane.server.transports.http import control, hosted
from inferlane.server.transports.http.content import Content
from inferlane.server.transports.http.gateway import Gateway
from inferlane.server.transports.http.generate import generate, generate_stream
from inferlane.server.transports.http.infer import infer
from inferlane.server.transports.http.status import answer

# It takes the gateway, the request and the path's variable parts, and may raise InferenceError.
Handler: TypeAlias = Callable[..., Awaitable[web.StreamResponse | Content]]

GET, POST = ("GET", "HEAD"), ("POST",)


class Route(NamedTuple):
    methods: tuple[str, ...]
    pattern: str
    handler: Handler
    scope: Scope = Scope.USE  # NONE marks a probe, which is also answered while the server stops


Match: TypeAlias = tuple[Route, tuple[str, ...]]


async def _live(gateway: Gateway, http: web.BaseRequest) -> web.Response:
    is_live = await gateway.service.control.is_live()
    return hosted.probe_response(gateway, is_live, {"live": is_live})


async def _ready(gateway: Gateway, http: web.BaseRequest) -> web.Response:
    is_ready = await gateway.service.catalog.is_ready()
    return hosted.probe_response(gateway, is_ready, {"ready": is_ready})


async def _model_ready(
    gateway: Gateway, http: web.BaseRequest, name: str, version: str
) -> web.Response:
    is_ready = await gateway.service.is_model_ready(name, version)
    return hosted.probe_response(gateway, is_ready, {"name": name, "ready": is_ready})


async def _server_metadata(gateway: Gateway, http: web.BaseRequest) -> web.Response:
    return answer(gateway.service.server_metadata())


async def _model_metadata(gateway: Gateway, http: web.BaseRequest, *model: str) -> web.Response:
    return answer(await gateway.service.model_metadata(*model))


async def _model_config(gateway: Gateway, http: web.BaseRequest, *model: str) -> web.Response:
    return answer(as_document(await gateway.service.model_config(*model)))


def _json(
    call: Callable[..., Awaitable[object]], read: Callable[[bytes], object] = control.read
) -> Handler:
    async def handle(gateway: Gateway, http: web.BaseRequest, *parts: str) -> web.Response:
        data = await gateway.bodies.read_json(http) if http.method == "POST" else b""
        body = await gateway.offloader.read(len(data), read, data)
        result = await call(gateway.service, body, *parts)
        return web.Response() if result is None else answer(result)

    return handle


_MODEL = r"/v2/models/([^/]+)(?:/versions/([0-9]+))?"
_REPOSITORY = r"/v2/repository(?:/([^/]+))?"
_SYSTEM, _CUDA, _REGION = "/v2/systemsharedmemory", "/v2/cudasharedmemory", "/region/([^/]+)"

_CONTROL_ROUTES = [
    (GET + POST, f"(?:{_MODEL}|/v2)/trace/setting", _json(control.trace_settings)),
    (GET + POST, "/v2/logging", _json(control.log_settings)),
    (POST, f"{_REPOSITORY}/models/([^/]+)/load", _json(control.load, control.read_load)),
    (POST, f"{_REPOSITORY}/models/([^/]+)/unload", _json(control.unload)),
    (GET, f"{_SYSTEM}(?:{_REGION})?/status", _json(control.region_status)),
    (POST, f"{_SYSTEM}{_REGION}/register", _json(control.register_region)),
    (POST, f"{_SYSTEM}(?:{_REGION})?/unregister", _json(control.unregister_region)),
    (GET, f"{_CUDA}(?:{_REGION})?/status", _json(control.cuda_region_status)),
    (POST, f"{_CUDA}{_REGION}/register", _json(control.register_cuda_region)),
    (POST, f"{_CUDA}(?:{_REGION})?/unregister", _json(control.unregister_cuda_region)),
]
_ROUTES = [
    Route(POST, f"{_MODEL}/infer", infer),
    Route(POST, f"{_MODEL}/generate", generate),
    Route(POST, f"{_MODEL}/generate_stream", generate_stream),
    Route(GET, "/v2/health/live", _live, Scope.NONE),
    Route(GET, "/v2/health/ready", _ready, Scope.NONE),
    Route(GET, f"{_MODEL}/ready", _model_ready, Scope.NONE),
    Route(GET, "/v2", _server_metadata),
    Route(GET, "/v2/models/stats", _json(control.statistics)),
    Route(GET, _MODEL, _model_metadata),
    Route(GET, f"{_MODEL}/config", _model_config),
    Route(GET, f"{_MODEL}/stats", _json(control.statistics)),
    Route(POST, f"{_REPOSITORY}/index", _json(control.index)),
    *(Route(*route, Scope.CONTROL) for route in _CONTROL_ROUTES),
]


@functools.lru_cache(maxsize=1024)
def match(raw_path: str) -> Match | None:
    return find(_ROUTES, raw_path)


def find(routes: Iterable[Route], raw_path: str) -> Match | None:
    """Parts are decoded only once they are split, since a name may hold an escaped slash."""
    for route in routes:
        if found := re.fullmatch(route.pattern, raw_path.removesuffix("/")):
            return route, tuple(unquote(part) for part in found.groups(""))
    return None
