"""A model's own metrics, with Triton's rules. Values live in the model's process."""

import bisect
import itertools
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from triton_python_backend_utils._errors import TritonModelException, as_text


class _Kind(IntEnum):
    COUNTER = 0
    GAUGE = 1
    HISTOGRAM = 2


@dataclass
class _Series:
    bounds: tuple[float, ...]
    counts: list[int]
    total: float = 0.0
    lock: threading.Lock = field(default_factory=threading.Lock)


@dataclass
class _Family:
    description: str
    kind: _Kind
    series: dict[frozenset[tuple[str, str]], _Series] = field(default_factory=dict)


# A family lasts as long as some `MetricFamily` object names it.
_families: weakref.WeakValueDictionary[str, _Family] = weakref.WeakValueDictionary()


def _double(value: float) -> float:
    """A total that met a numpy float32 would become one, and stop counting at 2**24."""
    if not hasattr(value, "__float__"):
        raise TypeError(f"a metric takes numbers, got {type(value).__name__}")
    return float(value)


class Metric:
    """One labelled series. Made by `MetricFamily.Metric`."""

    def __init__(self, family: _Family, series: _Series) -> None:
        self._family = weakref.ref(family)
        self._series = series

    def increment(self, value: float) -> None:
        kind = self._require("increment", _Kind.COUNTER, _Kind.GAUGE)
        value = _double(value)
        if kind is _Kind.COUNTER and value < 0:
            raise TritonModelException(f"a COUNTER cannot be incremented by {value}")
        with self._series.lock:
            self._series.total += value

    def set(self, value: float) -> None:
        self._require("set", _Kind.GAUGE)
        with self._series.lock:
            self._series.total = _double(value)

    def observe(self, value: float) -> None:
        self._require("observe", _Kind.HISTOGRAM)
        series, value = self._series, _double(value)
        with series.lock:
            series.total += value
            series.counts[bisect.bisect_left(series.bounds, value)] += 1

    def value(self) -> float:
        self._require("value", _Kind.COUNTER, _Kind.GAUGE)
        return self._series.total

    def _require(self, operation: str, *kinds: _Kind) -> _Kind:
        family = self._family()
        if family is None:
            raise TritonModelException(
                "Invalid metric operation as the corresponding 'MetricFamily' has been deleted."
            )
        if family.kind not in kinds:
            raise TritonModelException(f"a {family.kind.name} does not support {operation}()")
        return family.kind


class MetricFamily:
    MetricKind = _Kind
    COUNTER = _Kind.COUNTER
    GAUGE = _Kind.GAUGE
    HISTOGRAM = _Kind.HISTOGRAM

    def __init__(self, name: str, description: str, kind: _Kind) -> None:
        if not isinstance(kind, _Kind):
            raise TypeError(f"kind must be a constant such as MetricFamily.COUNTER, got {kind!r}")
        fresh = _Family(as_text("description", description), kind)
        self._family = _families.setdefault(as_text("name", name), fresh)
        if self._family.kind is not kind:
            raise TritonModelException(
                f"metric family {name!r} already exists as a {self._family.kind.name}"
            )

    def Metric(
        self, labels: dict[str, str] | None = None, buckets: Sequence[float] | None = None
    ) -> Metric:
        labels = {} if labels is None else labels
        if not isinstance(labels, dict) or not all(
            isinstance(text, str) for pair in labels.items() for text in pair
        ):
            raise TritonModelException(f"labels must be a dict of str to str, got {labels!r}")
        if (buckets is None) == (self._family.kind is _Kind.HISTOGRAM):
            raise TritonModelException("a HISTOGRAM needs buckets, and no other kind takes them")
        bounds = () if buckets is None else tuple(map(_double, buckets))
        if any(low >= high for low, high in itertools.pairwise(bounds)):
            raise TritonModelException(f"buckets must be strictly ascending, got {list(bounds)}")
        fresh = _Series(bounds, [0] * (len(bounds) + 1))
        return Metric(
            self._family, self._family.series.setdefault(frozenset(labels.items()), fresh)
        )
