"""The HTTP port."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from aiohttp import web

from inferlane.core.errors import Code, InferenceError
from inferlane.core.redaction import public
from inferlane.server.api.access import CHALLENGE, HEADER, Scope
from inferlane.server.api.service import Service
from inferlane.server.observability.observing import note_headers
from inferlane.server.transports.address import Address, Port
from inferlane.server.transports.headers import MAX_HEADER_BYTES, header_value
from inferlane.server.transports.http import content, routes
from inferlane.server.transports.http.bodies import BodyReader
from inferlane.server.transports.http.content import Content
from inferlane.server.transports.http.gateway import Gateway
from inferlane.server.transports.http.hosted_routes import ScriptRoutes
from inferlane.server.transports.http.offload import Offloader
from inferlane.server.transports.http.openai import errors as openai_errors
from inferlane.server.transports.http.openai.routes import OpenAIRoutes
from inferlane.server.transports.http.origins import Origins
from inferlane.server.transports.http.status import OUT_OF_TIME, HttpError, refusal
from inferlane.server.transports.intake import Intake
from inferlane.server.transports.listener import listen

_log = logging.getLogger("inferlane")

# aiohttp already answers malformed HTTP with a 400 that says why, so its traceback is only noise.
logging.getLogger("aiohttp.server").setLevel(logging.CRITICAL)

_TRY = "; the routes are the v2 protocol's, such as /v2/health/live"


class HttpServer:
    def __init__(
        self, service: Service, port: Port, max_input_bytes: int | None, origins: frozenset[str]
    ) -> None:
        intake = Intake(port.front_ends, service.may_read)
        bodies = BodyReader(max_input_bytes, port.stall_seconds, intake)
        self._origins = Origins(origins)
        offloader = Offloader(port.front_ends)
        self._gateway = Gateway(service, bodies, offloader, self._origins, port.forward_pattern)
        self._service = service
        self._port = port
        self._repository = service.catalog
        self._scripts = ScriptRoutes(service.catalog)
        self._openai = OpenAIRoutes(service.catalog, self._scripts)
        # aiohttp runs each request in a task of its own.
        self._working: set[asyncio.Task[object]] = set()
        self._draining = self._out_of_time = False

    @contextlib.asynccontextmanager
    async def listen(self) -> AsyncIterator[Address]:
        handle = (
            self._intercept if self._service.access or self._service.is_observed else self._handle
        )
        listener = listen(
            "HTTP",
            self._port,
            self._with_cors if self._origins.allowed else handle,
            handler_cancellation=True,
            auto_decompress=False,  # it would inflate without a limit
            read_bufsize=64 << 10,  # twice this waits on each connection until `Intake` admits it
            max_field_size=MAX_HEADER_BYTES,
        )
        with contextlib.closing(self._gateway.offloader):
            async with listener as address:
                yield address

    async def drain(self, grace: float) -> None:
        """Refuse new work, and give what was accepted `grace` seconds. Probes still work."""
        self._draining = True
        if self._working:
            await asyncio.wait(self._working, timeout=grace)
        self._out_of_time = True
        for task in self._working:
            task.cancel()

    async def _with_cors(self, http: web.BaseRequest) -> web.StreamResponse:
        preflight = self._origins.preflight(http)
        response = await self._intercept(http) if preflight is None else preflight
        self._origins.share(http, response)
        return response

    async def _intercept(self, http: web.BaseRequest) -> web.StreamResponse:
        """Checks the token and notes the trace headers, before the body is read."""
        access = self._service.access
        if access and (error := access.admit(self._scope(http), http.headers.get(HEADER, ""))):
            response = self._refusal(http, error)
            if error.code is Code.UNAUTHENTICATED:
                response.headers.update(CHALLENGE)
            return response
        if self._service.is_observed:
            note_headers(lambda name: header_value(name, http.headers.getall(name, ())))
        return await self._handle(http)

    def _scope(self, http: web.BaseRequest) -> Scope:
        try:
            return self._route(http)[0].scope
        except InferenceError:  # a caller without a token must not learn which paths exist
            return Scope.USE

    async def _handle(self, http: web.BaseRequest) -> web.StreamResponse:
        try:
            route, parts = self._route(http)
            if route.scope is Scope.NONE:
                return content.as_response(await route.handler(self._gateway, http, *parts))
            if route.scope is Scope.CONTROL and http.method not in routes.GET:
                self._origins.refuse_cross_site(http)
            if self._draining:
                raise InferenceError(Code.UNAVAILABLE, "the server is shutting down")
        except InferenceError as error:
            return self._close_if_leaving(self._refusal(http, error))
        task = asyncio.current_task()
        assert task
        self._working.add(task)
        try:
            answer = await self._answer(route, http, parts)
            adds_headers = self._origins.allowed or self._repository.leaving
            if isinstance(answer, Content) and not adds_headers and content.can_write(http):
                return await content.write(http, answer)
            response = self._close_if_leaving(content.as_response(answer))
            self._origins.share(http, response)
            with contextlib.suppress(ConnectionError):
                await response.prepare(http)
                await response.write_eof()
            if isinstance(response, web.Response):
                response.body = None  # aiohttp keeps a connection's last response while it idles
            return response
        finally:
            self._working.discard(task)

    def _route(self, http: web.BaseRequest) -> routes.Match:
        method, path = http.method, http.rel_url.raw_path
        found = (
            routes.match(path)
            or self._openai.match(method, path)
            or self._scripts.match(method, path)
        )
        if found is None:
            if not self._repository.started:  # a script's routes are known only once it has run
                raise InferenceError(Code.UNAVAILABLE, "the models are still loading")
            problem = f"Not Found: no route has the path {http.path[:200]}{_TRY}"
            raise self._openai.not_found(method, path) or HttpError(404, problem)
        if http.method not in (methods := found[0].methods):
            problem = f"Method Not Allowed: {http.path[:200]} takes {methods[0]}, got {http.method}"
            raise HttpError(405, problem, {"Allow": ", ".join(methods)})
        return found

    async def _answer(
        self, route: routes.Route, http: web.BaseRequest, parts: tuple[str, ...]
    ) -> web.StreamResponse | Content:
        try:
            return await route.handler(self._gateway, http, *parts)
        except InferenceError as error:
            return self._refusal(http, error.with_traceback(None))
        except asyncio.CancelledError:
            if not self._out_of_time or http.writer.output_size:
                raise  # a body that has begun is cut short, which its client can tell
            return self._refusal(http, InferenceError(Code.UNAVAILABLE, OUT_OF_TIME))
        except Exception as error:
            if not isinstance(error, ConnectionError):
                _log.exception("%s %s failed", http.method, http.path)
            return self._refusal(http, InferenceError(Code.INTERNAL, public(error)))

    def _refusal(self, http: web.BaseRequest, error: InferenceError) -> web.Response:
        is_openai = isinstance(error, openai_errors.OpenAIError)
        if is_openai or self._openai.owns(http.method, http.rel_url.raw_path):
            return openai_errors.refusal(error)
        return refusal(error)

    def _close_if_leaving(self, response: web.StreamResponse) -> web.StreamResponse:
        if self._repository.leaving:  # so that the client goes to another replica
            response.force_close()
        return response
