"""Serves `/metrics`."""

from collections.abc import Iterator

from aiohttp import web

from inferlane.core.model_metrics import Kind
from inferlane.server.api.access import CHALLENGE, HEADER, Access, Scope
from inferlane.server.observability.log_settings import LogSettings
from inferlane.server.observability.metrics import exposition, models
from inferlane.server.observability.metrics.gpus import GpuMetrics
from inferlane.server.observability.metrics.machine import CpuMetrics, gauge
from inferlane.server.observability.metrics.residency import of_residency
from inferlane.server.repository.repository import Repository
from inferlane.server.scheduling.cache import ResponseCache


class MetricsEndpoint:
    def __init__(
        self,
        repository: Repository,
        logs: LogSettings,
        access: Access | None,
        *,
        cpu_metrics: bool,
        gpus: GpuMetrics | None,
    ) -> None:
        self._access = access
        self._repository = repository
        self._logs = logs
        self._cpu = CpuMetrics() if cpu_metrics else None
        self._gpus = gpus

    async def scrape(self, request: web.BaseRequest) -> web.Response:
        if request.path not in ("/metrics", "/metrics/"):
            raise web.HTTPNotFound
        if request.method not in ("GET", "HEAD"):
            raise web.HTTPMethodNotAllowed(request.method, ("GET", "HEAD"))
        authorization = request.headers.get(HEADER, "")
        if self._access and (error := self._access.admit(Scope.USE, authorization)):
            return web.Response(status=401, text=error.message, headers=CHALLENGE)
        body = exposition.render(self._collect())
        return web.Response(body=body, headers={"Content-Type": exposition.CONTENT_TYPE})

    def _collect(self) -> Iterator[exposition.Metric]:
        repository = self._repository
        served = list(repository.all_served())
        yield from models.of_models(served)
        if repository.cache.lookups.count or any(each.servable.spec.cached for each in served):
            yield from _of_cache(repository.cache)
        if repository.on_demand:
            yield from of_residency(repository.residency)
        for name in ("total", "used"):  # dashboards for Triton expect these
            description = (
                "Always 0: each worker has its own pool of pinned buffers, not counted here"
            )
            yield gauge(f"nv_pinned_memory_pool_{name}_bytes", description, 0)
        yield exposition.Metric(
            "inferlane_log_dropped_lines_total",
            Kind.COUNTER,
            "Lines of the log that its destination did not take",
            [({}, self._logs.dropped_lines)],
        )
        if self._cpu:
            yield from self._cpu.metrics()
        defined = list(models.defined_by_models(repository.broker.metrics))
        if self._gpus:  # models may use these names, and a page may have each name only once
            taken = {metric.name for metric in defined if metric.series}
            yield from (metric for metric in self._gpus.metrics() if metric.name not in taken)
        yield from defined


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
