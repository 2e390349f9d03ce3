"""Which handler answers which path."""

import functools
import re
from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeAlias
from urllib.parse import unquote

from aiohttp import web

from inferlane.http_api import control, fields, hosted
from inferlane.http_api.gateway import Gateway
from inferlane.http_api.generate import generate, generate_stream
from inferlane.http_api.infer import infer
from inferlane.http_api.status import answer

# It takes the gateway, the request and the path's variable parts, and may raise InferenceError.
Handler: TypeAlias = Callable[..., Awaitable[web.StreamResponse]]

GET, POST = ("GET", "HEAD"), ("POST",)


class Route(NamedTuple):
    methods: tuple[str, ...]
    pattern: str
    handler: Handler
    is_probe: bool = False  # answered while the server stops, and without a token
    is_control: bool = False


Match: TypeAlias = tuple[Route, tuple[str, ...]]


async def _live(gateway: Gateway, http: web.BaseRequest) -> web.Response:
    return hosted.probed(gateway, True, {"live": True})


async def _ready(gateway: Gateway, http: web.BaseRequest) -> web.Response:
    is_ready = await gateway.service.repository.is_ready()
    return hosted.probed(gateway, is_ready, {"ready": is_ready})


async def _model_ready(
    gateway: Gateway, http: web.BaseRequest, name: str, version: str
) -> web.Response:
    is_ready = await gateway.service.is_model_ready(name, version)
    return hosted.probed(gateway, is_ready, {"name": name, "ready": is_ready})


def _json(call: Callable[..., Awaitable[object]]) -> Handler:
    async def handle(gateway: Gateway, http: web.BaseRequest, *parts: str) -> web.Response:
        data = await gateway.bodies.read_json(http) if http.method == "POST" else b""
        result = await call(gateway.service, fields.document(data) if data.strip() else {}, *parts)
        return web.Response() if result is None else answer(result)

    return handle


def _control(
    methods: tuple[str, ...], pattern: str, call: Callable[..., Awaitable[object]]
) -> Route:
    return Route(methods, pattern, _json(call), is_control=True)


_MODEL = r"/v2/models/([^/]+)(?:/versions/([0-9]+))?"
_REPOSITORY = r"/v2/repository(?:/([^/]+))?"
_SYSTEM, _CUDA, _REGION = "/v2/systemsharedmemory", "/v2/cudasharedmemory", "/region/([^/]+)"

_ROUTES = [
    Route(POST, f"{_MODEL}/infer", infer),
    Route(POST, f"{_MODEL}/generate", generate),
    Route(POST, f"{_MODEL}/generate_stream", generate_stream),
    Route(GET, "/v2/health/live", _live, is_probe=True),
    Route(GET, "/v2/health/ready", _ready, is_probe=True),
    Route(GET, f"{_MODEL}/ready", _model_ready, is_probe=True),
    Route(GET, "/v2", _json(control.server_metadata)),
    Route(GET, "/v2/models/stats", _json(control.statistics)),
    Route(GET, _MODEL, _json(control.model_metadata)),
    Route(GET, f"{_MODEL}/config", _json(control.model_config)),
    Route(GET, f"{_MODEL}/stats", _json(control.statistics)),
    Route(POST, f"{_REPOSITORY}/index", _json(control.index)),
    _control(GET + POST, f"(?:{_MODEL}|/v2)/trace/setting", control.trace_settings),
    _control(GET + POST, "/v2/logging", control.log_settings),
    _control(POST, f"{_REPOSITORY}/models/([^/]+)/load", control.load),
    _control(POST, f"{_REPOSITORY}/models/([^/]+)/unload", control.unload),
    _control(GET, f"{_SYSTEM}(?:{_REGION})?/status", control.region_status),
    _control(POST, f"{_SYSTEM}{_REGION}/register", control.register_region),
    _control(POST, f"{_SYSTEM}(?:{_REGION})?/unregister", control.unregister_region),
    _control(GET, f"{_CUDA}(?:{_REGION})?/status", control.cuda_region_status),
    _control(POST, f"{_CUDA}{_REGION}/register", control.register_cuda_region),
    _control(POST, f"{_CUDA}(?:{_REGION})?/unregister", control.unregister_cuda_region),
]

# KServe's. A script may claim the same paths, and comes first.
_V1_ROUTES = [
    Route(POST, "/v1/models/([^/]+)(?::|%3A)(predict|explain)", hosted.v1_call),
    Route(GET, "/v1/models/([^/]+)", hosted.v1_status, is_probe=True),
    Route(GET, "/v[12]/models", hosted.v1_list),
    Route(GET, "", hosted.root, is_probe=True),
]


@functools.lru_cache(maxsize=1024)
def match(raw_path: str, *, v1: bool = False) -> Match | None:
    """Parts are decoded only once they are split, since a name may hold an escaped slash."""
    for route in _V1_ROUTES if v1 else _ROUTES:
        if found := re.fullmatch(route.pattern, raw_path.removesuffix("/")):
            return route, tuple(unquote(part) for part in found.groups(""))
    return None
