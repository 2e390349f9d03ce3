"""The metrics that models define. The front end keeps them, so that instances share values."""

import bisect
import re
import threading
import weakref
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol, TypeAlias

from inferlane.core.errors import invalid

Labels: TypeAlias = tuple[tuple[str, str], ...]  # sorted

METRIC_NAME = re.compile(r"[a-zA-Z_:][a-zA-Z0-9_:]*")
LABEL_NAME = re.compile(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]*")
# Triton's names exactly, since models that were written for it also use the prefix `nv_`.
_SERVERS_OWN = re.compile(
    r"""inferlane_.*
    | nv_inference_(request_(success|failure) | (exec_|pending_request_)?count)
    | nv_inference_(request|queue|compute_(input|infer|output))_duration_us
    | nv_cache_(num_(hits|misses) | (hit|miss)_duration)_per_model
    | nv_cache_(util | num_(entries|lookups|hits|misses|evictions) | (lookup|insertion)_duration)
    | nv_cpu_utilization | nv_(cpu_memory|pinned_memory_pool)_(total|used)_bytes""",
    re.VERBOSE,
)


class Kind(IntEnum):
    COUNTER = 0
    GAUGE = 1
    HISTOGRAM = 2


class FamilyHandle(Protocol):
    """A family, here or in another process. It lasts as long as some handle to it does."""

    kind: Kind

    def open(self, labels: Labels, bounds: tuple[float, ...]) -> None:
        """Add a series, unless there is one with these labels."""

    def update(self, labels: Labels, value: float, replace: bool) -> None: ...

    def read(self, labels: Labels) -> float: ...


@dataclass(slots=True)
class Series:
    bounds: tuple[float, ...]
    counts: list[int]  # of the updates that fell in each bucket
    total: float = 0.0


class Family:
    def __init__(self, name: str, description: str, kind: Kind) -> None:
        self.name = name
        self.description = description
        self.kind = kind
        self.series: dict[Labels, Series] = {}
        self._lock = threading.Lock()  # with no server, the model's threads call this directly

    def open(self, labels: Labels, bounds: tuple[float, ...]) -> None:
        self.series.setdefault(labels, Series(bounds, [0] * (len(bounds) + 1)))

    def update(self, labels: Labels, value: float, replace: bool) -> None:
        if series := self.series.get(labels):
            with self._lock:
                series.total = value if replace else series.total + value
                series.counts[bisect.bisect_left(series.bounds, value)] += 1

    def read(self, labels: Labels) -> float:
        return self.series[labels].total if labels in self.series else 0.0


class Families:
    def __init__(self) -> None:
        self.by_name: weakref.WeakValueDictionary[str, Family] = weakref.WeakValueDictionary()

    def declare(self, name: str, description: str, kind: Kind) -> Family:
        """Raises InferenceError. One bad name would make Prometheus reject the whole page."""
        if not METRIC_NAME.fullmatch(name):
            raise invalid(f"a metric's name must match {METRIC_NAME.pattern}, got {name!r}")
        if _SERVERS_OWN.fullmatch(name):
            raise invalid(f"the name {name!r} is kept for the server's own metrics")
        family = self.by_name.setdefault(name, Family(name, description, kind))
        check_kind(name, family, kind)
        return family


def check_kind(name: str, family: FamilyHandle, kind: Kind) -> None:
    if family.kind is not kind:
        raise invalid(f"metric family {name!r} already exists as a {family.kind.name}")
