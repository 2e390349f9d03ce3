"""A model's statistics in the protocol's form, which perf_analyzer reads."""

import time
from typing import Any

from inferlane.core.request import Servable
from inferlane.core.statistics import Phases

# Taken once, so that the time of the last inference reads the same each time.
_CLOCK_OFFSET = time.time() - time.monotonic()


def describe(model: Servable) -> dict[str, Any]:
    totals = model.statistics
    totals.catch_up()
    successes, hits, misses = totals.successes, totals.cache_hits, totals.cache_misses
    last = _CLOCK_OFFSET + totals.last_success if successes else 0
    return {
        "name": model.spec.name,
        "version": model.spec.version,
        "last_inference": round(last * 1e3),
        "inference_count": totals.rows,
        "execution_count": totals.executions,
        "inference_stats": {
            "success": _duration(successes, totals.success_seconds),
            "fail": _duration(sum(totals.failures.values()), totals.failure_seconds),
            "queue": _duration(successes, totals.queue_seconds),
            **_compute(successes - hits.count, totals.compute),
            "cache_hit": _duration(hits.count, hits.seconds),
            "cache_miss": _duration(misses.count, misses.seconds),
        },
        "response_stats": {},
        "batch_stats": [
            {"batch_size": rows, **_compute(batches.count, batches)}
            for rows, batches in sorted(totals.batches.items())
        ],
        "memory_usage": [],
    }


def _compute(count: int, phases: Phases) -> dict[str, dict[str, int]]:
    return {
        "compute_input": _duration(count, phases.input),
        "compute_infer": _duration(count, phases.infer),
        "compute_output": _duration(count, phases.output),
    }


def _duration(count: int, seconds: float) -> dict[str, int]:
    return {"count": count, "ns": max(round(seconds * 1e9), 0)}
