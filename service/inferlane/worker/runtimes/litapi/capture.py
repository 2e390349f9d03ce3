"""Finds the APIs of a script, and the settings that it gives its `LitServer`."""

import importlib
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from inferlane.core.errors import LoadError
from inferlane.worker.runtimes.base import Config
from inferlane.worker.runtimes.hosted import script

# A class for the old `LitAPI`, which had no constructor, may not call the new one's.
_DEFAULTS = {
    "max_batch_size": 1,
    "batch_timeout": 0.0,
    "enable_async": False,
    "mcp": None,
    "_loop": "auto",
    "_api_path": "/predict",
}
_BARE_BATCH_SIZE = 8
_OWN_MIDDLEWARES = ("GZipMiddleware", "MaxSizeMiddleware")
_STOCK_LOOPS = ("SingleLoop", "BatchedLoop", "StreamingLoop", "BatchedStreamingLoop")
_DOCUMENTATION = ("/openapi.json", "/docs", "/docs/oauth2-redirect", "/redoc")


class CapturedApi(NamedTuple):
    """One API, with its settings wherever its version of LitServe keeps them."""

    api: Any
    server: Any
    arguments: Mapping[str, Any]  # of `LitServer`, with the defaults
    position: int

    def setting(self, name: str) -> Any:
        if self.arguments.get("max_batch_size") is not None:  # the old way, which overrides
            return self.arguments[name]
        return getattr(self.api, name)

    @property
    def spec(self) -> Any:
        return self.api._spec

    @property
    def path(self) -> str:
        own = getattr(self.spec, "api_path", None) or self.arguments.get("api_path")
        endpoints = getattr(self.spec, "endpoints", None)
        return str(endpoints[0][0] if endpoints else own or self.api._api_path)

    @property
    def workers(self) -> int:
        count = self.arguments["workers_per_device"]
        if isinstance(count, Mapping):
            return int(count.get(self.path, 1))
        return int(count[self.position] if isinstance(count, list | tuple) else count)

    @property
    def devices(self) -> list[list[str]]:
        """The devices of each worker, before `workers_per_device` repeats them."""
        listed = getattr(self.server, "devices", None) or getattr(self.server, "workers", ())
        return [[device] if isinstance(device, str) else list(device) for device in listed]

    def listed(self, name: str) -> list[Any]:
        given = self.arguments.get(name) or []
        return given if isinstance(given, list) else [given]


def capture(file: Path, config: Config, warn: Callable[[str], None]) -> list[CapturedApi]:
    litserve = importlib.import_module("litserve")
    made: dict[Any, Mapping[str, Any]] = {}
    started: list[Any] = []
    _intercept(litserve, made, started)
    source = script.source_with_siblings(file)
    is_bare_class = "LitServer" not in source and re.search(r"^class .*LitAPI", source, re.M)
    module = script.run_file(file, as_main=not is_bare_class)
    if not made:
        name = script.setting(config, script.CLASS_NAME)
        _serve_bare(litserve, script.only_class(module, litserve.LitAPI, "LitAPI", name))
    server = started[0] if started else list(made)[-1]
    arguments = made[server]
    apis = arguments["lit_api"]
    apis = [apis] if isinstance(apis, litserve.LitAPI) else list(server.litapi_connector)
    _refuse_what_cannot_be_hosted(server, apis)
    for what in _left_out(server, apis):
        warn(f"{what} is not served")
    return [CapturedApi(api, server, arguments, index) for index, api in enumerate(apis)]


def _intercept(litserve: Any, made: dict[Any, Mapping[str, Any]], started: list[Any]) -> None:
    for name, value in _DEFAULTS.items():
        if not hasattr(litserve.LitAPI, name):
            setattr(litserve.LitAPI, name, value)
    kind, construct = litserve.LitServer, litserve.LitServer.__init__

    def record(server: Any, *arguments: Any, **options: Any) -> None:
        construct(server, *arguments, **options)  # which checks the hooks, and prepares the APIs
        bound = inspect.signature(construct).bind(server, *arguments, **options)
        bound.apply_defaults()
        made[server] = bound.arguments

    def run(server: Any, *arguments: Any, **options: Any) -> None:
        if any(name.startswith("ssl_") and value for name, value in options.items()):
            raise LoadError(
                "LitServer.run asks for TLS, which a script cannot set here; take the ssl_ "
                "arguments out, and start inferlane with --http-use-ssl and --grpc-use-ssl"
            )
        started.append(server)
        raise script.ServerStarted

    kind.__init__, kind.run = record, run
    kind.register_endpoints = kind.setup_server = lambda server: None


def _serve_bare(litserve: Any, kind: Any) -> None:
    """Makes a server for a file with only a class, with the settings that its hooks imply."""
    try:
        inspect.signature(kind.__init__).bind(None)
    except TypeError as error:
        raise LoadError(
            f"{kind.__name__} cannot be made without arguments ({error}); end the file with "
            f"LitServer({kind.__name__}(...)).run()"
        ) from None
    api, predict = kind(), kind.predict
    is_async_stream = inspect.isasyncgenfunction(predict)
    api.stream = api.stream or is_async_stream or inspect.isgeneratorfunction(predict)
    api.enable_async = is_async_stream or inspect.iscoroutinefunction(predict)
    batches = any(getattr(kind, h) is not getattr(litserve.LitAPI, h) for h in ("batch", "unbatch"))
    if batches and api.max_batch_size == 1 and not api.enable_async:
        api.max_batch_size = _BARE_BATCH_SIZE
    settings = {name: getattr(api, name) for name in ("stream", "max_batch_size", "batch_timeout")}
    keeps_settings = "__init__" in vars(litserve.LitAPI)
    litserve.LitServer(api, **({} if keeps_settings else settings))


def _refuse_what_cannot_be_hosted(server: Any, apis: list[Any]) -> None:
    exposed = "the model might be open to callers who are now kept out"
    # Some versions add middlewares to the app only with the routes, so check both lists.
    given = [m if isinstance(m, tuple) else (m, {}) for m in getattr(server, "middlewares", ())]
    for kind, options in (*given, *((m.cls, m.kwargs) for m in server.app.user_middleware)):
        name = getattr(options.get("dispatch", kind), "__name__", repr(kind))
        if name not in _OWN_MIDDLEWARES:
            script.refuse(f"the middleware {name}", exposed)
    if server.app.router.dependencies:
        script.refuse("a dependency of LitServer's app", exposed)
    for holder in (server, *apis):
        loop = type(getattr(holder, "_loop", "auto"))
        is_stock = loop.__name__ in _STOCK_LOOPS and loop.__module__.startswith("litserve.")
        if loop is not str and not is_stock:
            script.refuse(f"the custom loop {loop.__name__}", "the hooks would run differently")


def _left_out(server: Any, apis: list[Any]) -> Iterator[str]:
    for route in server.app.routes:
        if (path := getattr(route, "path", "of a router")) not in _DOCUMENTATION:
            yield f"the script's own route {path}"
    for api in apis:
        for path, handler, _ in getattr(api._spec, "endpoints", ()):
            if not getattr(handler, "__module__", "").startswith("litserve."):
                name = getattr(handler, "__qualname__", handler)
                yield f"{name}, a spec's own handler for {path},"
    if getattr(server, "enable_shutdown_api", False):
        yield "the shutdown route"
    if any(api.mcp for api in apis):
        yield "MCP"
