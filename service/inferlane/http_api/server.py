"""The HTTP port."""

import asyncio
import contextlib
import logging
import re

from aiohttp import web

from inferlane.api.connections import WatchfulServer
from inferlane.api.listening import listen
from inferlane.api.service import Service
from inferlane.api.tls import Tls
from inferlane.core.errors import Code, InferenceError
from inferlane.core.redaction import public
from inferlane.http_api import routes
from inferlane.http_api.bodies import Bodies
from inferlane.http_api.gateway import Gateway
from inferlane.http_api.script_routes import ScriptRoutes
from inferlane.http_api.status import HttpError, refusal
from inferlane.http_api.wrappers import wrapped

_log = logging.getLogger("inferlane")

# aiohttp answers what is not HTTP with a 400 that says why, and would log a traceback as well.
_protocol_log = logging.getLogger("aiohttp.server")
_protocol_log.setLevel(logging.CRITICAL)

_TRY = "; the routes are the v2 protocol's, such as /v2/health/live"
_OUT_OF_TIME = "the server stopped before the request was answered (--exit-timeout-secs)"
_MAX_HEADER_BYTES = 64 << 10  # tokens with many claims pass aiohttp's 8 KB


class HttpServer:
    def __init__(
        self,
        service: Service,
        forward_pattern: re.Pattern[str] | None,
        bodies: Bodies,
        tls: Tls | None,
    ) -> None:
        self._gateway = Gateway(service, bodies, forward_pattern)
        self._repository = service.repository
        self._scripts = ScriptRoutes(service.repository)
        # aiohttp runs each request in a task of its own.
        self._working: set[asyncio.Task[object]] = set()
        self._draining = self._out_of_time = False
        self._tls = tls
        server = WatchfulServer(
            wrapped(self._handle, service, self._route),
            bodies.stall_seconds,
            handler_cancellation=True,
            auto_decompress=False,  # it would inflate without a limit
            read_bufsize=64 << 10,  # twice this waits on each connection until `Intake` admits it
            max_field_size=_MAX_HEADER_BYTES,
        )
        self._runner = web.ServerRunner(server, shutdown_timeout=0.1)

    async def start(self, host: str, port: int) -> int:
        """Listen, and return the port."""
        return await listen(self._runner, host, port, "HTTP", self._tls)

    async def drain(self, grace: float) -> None:
        """Refuse new work, and give what was accepted `grace` seconds. Probes still work."""
        self._draining = True
        if self._working:
            await asyncio.wait(self._working, timeout=grace)
        self._out_of_time = True
        for task in self._working:
            task.cancel()

    async def stop(self) -> None:
        await self._runner.cleanup()

    async def _handle(self, http: web.BaseRequest) -> web.StreamResponse:
        try:
            route, parts = self._route(http)
            if route.is_probe:
                return await route.handler(self._gateway, http, *parts)
            if self._draining:
                raise InferenceError(Code.UNAVAILABLE, "the server is shutting down")
        except InferenceError as error:
            return self._last_if_leaving(refusal(error))
        task = asyncio.current_task()
        assert task
        self._working.add(task)
        try:
            response = self._last_if_leaving(await self._answer(route, http, parts))
            with contextlib.suppress(ConnectionError):
                await response.prepare(http)
                await response.write_eof()
            if isinstance(response, web.Response):
                response.body = None  # aiohttp keeps a connection's last response while it idles
            return response
        finally:
            self._working.discard(task)

    def _route(self, http: web.BaseRequest) -> routes.Match:
        path = http.rel_url.raw_path
        found = (
            routes.match(path)
            or self._scripts.match(http.method, path)
            or routes.match(path, v1=True)
        )
        if found is None:
            self._scripts.refuse_while_loading()
            raise HttpError(404, f"Not Found: no route has the path {http.path[:200]}{_TRY}")
        if http.method not in (methods := found[0].methods):
            problem = f"Method Not Allowed: {http.path[:200]} takes {methods[0]}, got {http.method}"
            raise HttpError(405, problem, {"Allow": ", ".join(methods)})
        return found

    async def _answer(
        self, route: routes.Route, http: web.BaseRequest, parts: tuple[str, ...]
    ) -> web.StreamResponse:
        try:
            return await route.handler(self._gateway, http, *parts)
        except InferenceError as error:
            return refusal(error.with_traceback(None))
        except asyncio.CancelledError:
            if not self._out_of_time or http.writer.output_size:
                raise  # a body that has begun is cut short, which its client can tell
            return refusal(InferenceError(Code.UNAVAILABLE, _OUT_OF_TIME))
        except Exception as error:
            if not isinstance(error, ConnectionError):
                _log.exception("%s %s failed", http.method, http.path)
            return refusal(InferenceError(Code.INTERNAL, public(error)))

    def _last_if_leaving(self, response: web.StreamResponse) -> web.StreamResponse:
        if self._repository.leaving:  # so that the client goes to another replica
            response.force_close()
        return response
