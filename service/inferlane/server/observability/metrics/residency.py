"""The metrics of loading on demand. They name no model, since there may be thousands."""

from collections.abc import Iterator

from inferlane.core.model_metrics import Kind
from inferlane.core.statistics import LATENCY_BUCKETS
from inferlane.server.observability.metrics.exposition import Histogram, Metric
from inferlane.server.observability.metrics.machine import gauge
from inferlane.server.repository.on_demand.residency import Residency


def of_residency(residency: Residency) -> Iterator[Metric]:
    for name, description, label, counts in (
        ("loads", "Loads that a request has caused", "outcome", residency.loads),
        ("evictions", "Models that were unloaded by a limit", "reason", residency.evictions),
    ):
        series = [({label: key}, count) for key, count in counts.items()]
        yield Metric(f"inferlane_model_{name}_total", Kind.COUNTER, description, series)
    line, sizes = residency.line, residency.residents.sizes()
    yield Metric(
        "inferlane_model_wait_seconds",
        Kind.HISTOGRAM,
        "Time that a request waited for its model's load or for its turn",
        [({}, Histogram(LATENCY_BUCKETS, line.waits.counts, line.waits.seconds))],
    )
    yield gauge("inferlane_model_waiting_requests", "Requests that wait for a model", line.count)
    yield gauge(
        "inferlane_loaded_models", "Models that are loading, loaded or stopping", len(sizes)
    )
    if residency.limits.nbytes:
        nbytes = sum(size.nbytes for size in sizes.values())
        yield gauge("inferlane_loaded_bytes", "Their memory, as the budget counts it", nbytes)
