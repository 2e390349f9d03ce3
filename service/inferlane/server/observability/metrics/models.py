"""The metrics of the served models, read from their statistics when Prometheus asks."""

import bisect
import re
from collections.abc import Callable, Iterator, Sequence

from inferlane.core.model_metrics import Families, Kind
from inferlane.core.request import Servable
from inferlane.core.statistics import LATENCY_BUCKETS, Statistics
from inferlane.server.observability.metrics.exposition import Histogram, Metric
from inferlane.server.observability.metrics.tokens import token_metrics
from inferlane.server.repository.lifecycle.listing import Served

_ROW_BUCKETS = tuple(1 << power for power in range(11))

_Table = dict[str, tuple[str, Callable[[Statistics], float]]]

_COUNTERS: _Table = {
    "nv_inference_request_success": ("Requests that succeeded", lambda s: s.successes),
    "nv_inference_count": ("Rows inferred, without cache hits", lambda s: s.rows),
    "nv_inference_exec_count": ("Batches run", lambda s: s.executions),
    "inferlane_worker_restarts_total": ("Instances whose worker died", lambda s: s.restarts),
    "inferlane_direct_calls_total": ("BLS calls that skipped the queue", lambda s: s.direct_calls),
}
_MICROSECONDS: _Table = {
    "nv_inference_request_duration_us": ("from arrival to answer", lambda s: s.success_seconds),
    "nv_inference_queue_duration_us": ("waiting to run", lambda s: s.queue_seconds),
    "nv_inference_compute_input_duration_us": ("placing inputs", lambda s: s.compute.input),
    "nv_inference_compute_infer_duration_us": ("in the model", lambda s: s.compute.infer),
    "nv_inference_compute_output_duration_us": ("copying outputs", lambda s: s.compute.output),
}
_CACHE: _Table = {
    "nv_cache_num_hits_per_model": ("Cache hits", lambda s: s.cache_hits.count),
    "nv_cache_num_misses_per_model": ("Cache misses", lambda s: s.cache_misses.count),
    "nv_cache_hit_duration_per_model": (
        "Microseconds in the cache on hits",
        lambda s: round(s.cache_hits.seconds * 1e6),
    ),
    "nv_cache_miss_duration_per_model": (
        "Microseconds in the cache on misses",
        lambda s: round(s.cache_misses.seconds * 1e6),
    ),
}


def of_models(served: Sequence[Served]) -> Iterator[Metric]:
    models = [(_labels(each), each.servable) for each in served]
    for _, model in models:
        model.statistics.catch_up()

    def metric(
        name: str, kind: Kind, description: str, read: Callable[[Servable], float | Histogram]
    ) -> Metric:
        return Metric(name, kind, description, [(labels, read(model)) for labels, model in models])

    for name, (description, read) in _COUNTERS.items():
        yield Metric(name, Kind.COUNTER, description, [(x, read(m.statistics)) for x, m in models])
    failures = [
        (dict(sorted({**labels, "reason": str(reason)}.items())), count)
        for labels, model in models
        for reason, count in model.statistics.failures.items()
    ]
    yield Metric("nv_inference_request_failure", Kind.COUNTER, "Requests that failed", failures)
    for name, (phase, read) in _MICROSECONDS.items():
        series = [(labels, round(read(model.statistics) * 1e6)) for labels, model in models]
        yield Metric(name, Kind.COUNTER, f"Microseconds of successful requests {phase}", series)
    for name, (description, read) in _CACHE.items():
        cached = [(x, read(m.statistics)) for x, m in models if m.spec.cached]
        yield Metric(name, Kind.COUNTER, description, cached)
    yield metric(
        "nv_inference_pending_request_count",
        Kind.GAUGE,
        "Requests that wait to run",
        lambda model: model.backlog().requests,
    )
    yield metric(
        "inferlane_queued_bytes",
        Kind.GAUGE,
        "Input bytes of the requests that wait or run",
        lambda model: model.backlog().nbytes,
    )
    yield metric(
        "inferlane_request_duration_seconds",
        Kind.HISTOGRAM,
        "Time from arrival to the last response, of successful requests",
        lambda m: Histogram(LATENCY_BUCKETS, m.statistics.latencies, m.statistics.success_seconds),
    )
    yield metric("inferlane_batch_size", Kind.HISTOGRAM, "Rows in a batch", _batch_sizes)
    yield from token_metrics(models)


def defined_by_models(families: Families) -> Iterator[Metric]:
    for family in list(families.by_name.values()):
        is_histogram = family.kind is Kind.HISTOGRAM
        series = [
            (dict(labels), Histogram(s.bounds, s.counts, s.total) if is_histogram else s.total)
            for labels, s in family.series.items()
        ]
        yield Metric(family.name, family.kind, family.description, series)


def _labels(served: Served) -> dict[str, str]:
    """Triton puts an underscore before each of the config's `metric_tags`."""
    tags = served.config.metric_tags
    labels = {
        "_" + re.sub(r"[^a-zA-Z0-9_]", "_", key).lstrip("_"): tags[key] for key in sorted(tags)
    }
    return {**labels, "model": served.servable.spec.name, "version": served.servable.spec.version}


def _batch_sizes(model: Servable) -> Histogram:
    counts, total = [0] * (len(_ROW_BUCKETS) + 1), 0
    for rows, batches in model.statistics.batches.items():
        counts[bisect.bisect_left(_ROW_BUCKETS, rows)] += batches.count
        total += rows * batches.count
    return Histogram(_ROW_BUCKETS, counts, total)
