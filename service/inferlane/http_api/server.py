"""The HTTP port: liveness and readiness, for probes."""

import re

from aiohttp import web

from inferlane.api.listening import listen
from inferlane.api.service import Service


class HttpServer:
    def __init__(
        self, service: Service, forward_pattern: re.Pattern[str] | None, stall_seconds: float
    ) -> None:
        self._repository = service.repository
        app = web.Application()
        for path, handler in (("/v2/health/live", self._live), ("/v2/health/ready", self._ready)):
            app.router.add_get(path, handler)
            app.router.add_route("*", path, self._wrong_method)
        app.router.add_route("*", "/{path:.*}", self._unknown)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)

    async def start(self, host: str, port: int) -> int:
        """Listen, and return the port."""
        return await listen(self._runner, host, port, "HTTP")

    async def drain(self, grace: float) -> None:
        """Refuse new work, and give what was accepted `grace` seconds. Probes still work."""

    async def stop(self) -> None:
        await self._runner.cleanup()

    async def _live(self, request: web.Request) -> web.Response:
        return web.Response()

    async def _ready(self, request: web.Request) -> web.Response:
        return web.Response(status=200 if await self._repository.is_ready() else 400)

    async def _wrong_method(self, request: web.Request) -> web.Response:
        error = f"{request.path} takes GET, not {request.method}"
        return web.json_response({"error": error}, status=405, headers={"Allow": "GET, HEAD"})

    async def _unknown(self, request: web.Request) -> web.Response:
        error = "this port serves GET /v2/health/live and /v2/health/ready; use gRPC for the rest"
        return web.json_response({"error": error}, status=404)
