"""Serves `/metrics`."""

from collections.abc import Iterator

from aiohttp import web

from inferlane.api.access import CHALLENGE, HEADER, Access, Need
from inferlane.api.connections import WatchfulServer
from inferlane.api.listening import listen
from inferlane.api.tls import Tls
from inferlane.metrics import exposition, models
from inferlane.metrics.machine import Machine, gauge
from inferlane.repository.repository import Repository
from inferlane.scheduling.cache import ResponseCache


class MetricsServer:
    def __init__(
        self,
        repository: Repository,
        access: Access | None,
        tls: Tls | None,
        stall_seconds: float,
        *,
        cpu_metrics: bool,
    ) -> None:
        self._access = access
        self._tls = tls
        self._repository = repository
        self._machine = Machine() if cpu_metrics else None
        server = WatchfulServer(self._scrape, stall_seconds)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.1)

    async def start(self, host: str, port: int) -> int:
        """Listen, and return the port."""
        return await listen(self._runner, host, port, "metrics", self._tls)

    async def stop(self) -> None:
        await self._runner.cleanup()

    async def _scrape(self, request: web.BaseRequest) -> web.Response:
        if request.path not in ("/metrics", "/metrics/"):
            raise web.HTTPNotFound
        if request.method not in ("GET", "HEAD"):
            raise web.HTTPMethodNotAllowed(request.method, ("GET", "HEAD"))
        if self._access and (
            error := self._access.admit(Need.USE, request.headers.get(HEADER, ""))
        ):
            return web.Response(status=401, text=error.message, headers=CHALLENGE)
        body = exposition.render(self._collect())
        return web.Response(body=body, headers={"Content-Type": exposition.CONTENT_TYPE})

    def _collect(self) -> Iterator[exposition.Metric]:
        repository = self._repository
        served = list(repository.all_served())
        yield from models.of_models(served)
        if repository.cache.lookups.count or any(each.servable.spec.cached for each in served):
            yield from _of_cache(repository.cache)
        for name in ("total", "used"):  # dashboards for Triton expect these
            description = "Always 0: lanes pin their own buffers, and the server has no pool"
            yield gauge(f"nv_pinned_memory_pool_{name}_bytes", description, 0)
        if self._machine:
            yield from self._machine.metrics()
        yield from models.defined_by_models(repository.pool.facilities.metrics)


def _of_cache(cache: ResponseCache) -> Iterator[exposition.Metric]:
    """Triton has these as gauges, the totals too."""
    lookups, insertions = cache.lookups, cache.insertions
    for name, description, value in (
        ("util", "The share of the cache that is in use", cache.nbytes / (cache.capacity or 1)),
        ("num_entries", "Responses in the cache", len(cache)),
        ("num_lookups", "Cache lookups", lookups.count),
        ("num_hits", "Cache hits", cache.hits),
        ("num_misses", "Cache misses", lookups.count - cache.hits),
        ("num_evictions", "Responses that made room for others", cache.evictions),
        ("lookup_duration", "Microseconds in cache lookups", round(lookups.seconds * 1e6)),
        ("insertion_duration", "Microseconds in storing", round(insertions.seconds * 1e6)),
    ):
        yield gauge(f"nv_cache_{name}", description, value)
