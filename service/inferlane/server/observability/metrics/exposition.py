"""Prometheus's text format.

prometheus-client declares every counter under a name that ends in `_total`, even for a custom
collector, so it cannot write Triton's counters. The tests read this page with its parser.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from inferlane.core.errors import printable
from inferlane.core.model_metrics import Kind

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class Histogram(NamedTuple):
    bounds: Sequence[float]
    counts: Sequence[int]  # in each bucket alone, and then above the last bound
    total: float


class Metric(NamedTuple):
    name: str
    kind: Kind
    description: str
    series: Sequence[tuple[Mapping[str, str], float | Histogram]]


def render(metrics: Iterable[Metric]) -> bytes:
    lines = (line for metric in metrics if metric.series for line in _lines(metric))
    return "".join(f"{line}\n" for line in lines).encode()


def _lines(metric: Metric) -> Iterator[str]:
    yield f"# HELP {metric.name} {_escaped(metric.description)}"
    yield f"# TYPE {metric.name} {metric.kind.name.lower()}"
    for labels, value in metric.series:
        if not isinstance(value, Histogram):
            yield _sample(metric.name, labels, value)
            continue
        yield _sample(f"{metric.name}_count", labels, sum(value.counts))
        yield _sample(f"{metric.name}_sum", labels, value.total)
        below = dict(
            zip((*value.bounds, math.inf), itertools.accumulate(value.counts), strict=True)
        )
        for bound, count in below.items():
            yield _sample(f"{metric.name}_bucket", {**labels, "le": _number(bound)}, count)


def _sample(name: str, labels: Mapping[str, str], value: float) -> str:
    quoted = (_escaped(text).replace('"', '\\"') for text in labels.values())
    pairs = ",".join(f'{key}="{text}"' for key, text in zip(labels, quoted, strict=True))
    return f"{name}{{{pairs}}} {_number(value)}" if pairs else f"{name} {_number(value)}"


def _escaped(text: str) -> str:
    return printable(text).replace("\\", "\\\\").replace("\n", "\\n")


def _number(value: float) -> str:
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "+Inf" if value > 0 else "-Inf"
    return str(int(value)) if value == int(value) and abs(value) < 1e18 else repr(value)
