"""A model's own metrics, with Triton's rules. With no server, values stay in this process."""

import itertools
import math
import threading
import weakref
from collections.abc import Sequence

from inferlane.core.model_metrics import (
    LABEL_NAME,
    Families,
    FamilyHandle,
    Kind,
    Labels,
    check_kind,
)
from triton_python_backend_utils import _host
from triton_python_backend_utils._errors import TritonModelException, as_text

_without_server = Families()
# A handle lasts as long as some `MetricFamily` object of this process names it.
_handles: weakref.WeakValueDictionary[str, FamilyHandle] = weakref.WeakValueDictionary()
_declaring = threading.Lock()


def _double(value: float) -> float:
    """Adding a numpy float32 would make the total a float32, which stops counting at 2**24."""
    if not hasattr(value, "__float__"):
        raise TypeError(f"a metric takes numbers, got {type(value).__name__}")
    return float(value)


class Metric:
    """One labelled series. Made by `MetricFamily.Metric`."""

    def __init__(self, family: FamilyHandle, labels: Labels) -> None:
        self._family = weakref.ref(family)
        self._labels = labels

    def increment(self, value: float) -> None:
        family = self._family_for("increment", Kind.COUNTER, Kind.GAUGE)
        value = _double(value)
        if family.kind is Kind.COUNTER and value < 0:
            raise TritonModelException(f"a COUNTER cannot be incremented by {value}")
        family.update(self._labels, value, False)

    def set(self, value: float) -> None:
        self._family_for("set", Kind.GAUGE).update(self._labels, _double(value), True)

    def observe(self, value: float) -> None:
        self._family_for("observe", Kind.HISTOGRAM).update(self._labels, _double(value), False)

    def value(self) -> float:
        return self._family_for("value", Kind.COUNTER, Kind.GAUGE).read(self._labels)

    def _family_for(self, operation: str, *kinds: Kind) -> FamilyHandle:
        family = self._family()
        if family is None:
            raise TritonModelException(
                "Invalid metric operation as the corresponding 'MetricFamily' has been deleted."
            )
        if family.kind not in kinds:
            raise TritonModelException(f"a {family.kind.name} does not support {operation}()")
        return family


class MetricFamily:
    MetricKind = Kind
    COUNTER = Kind.COUNTER
    GAUGE = Kind.GAUGE
    HISTOGRAM = Kind.HISTOGRAM

    def __init__(self, name: str, description: str, kind: Kind) -> None:
        if not isinstance(kind, Kind):
            raise TypeError(f"kind must be a constant such as MetricFamily.COUNTER, got {kind!r}")
        name, description = as_text("name", name), as_text("description", description)
        declare = host.declare_family if (host := _host.find()) else _without_server.declare
        with _declaring, _host.refusals():
            self._family = _handles[name] = _handles.get(name) or declare(name, description, kind)
            check_kind(name, self._family, kind)

    def Metric(
        self, labels: dict[str, str] | None = None, buckets: Sequence[float] | None = None
    ) -> Metric:
        labels = {} if labels is None else labels
        if not isinstance(labels, dict) or not all(
            isinstance(text, str) for pair in labels.items() for text in pair
        ):
            raise TritonModelException(f"labels must be a dict of str to str, got {labels!r}")
        for key in labels:
            if not LABEL_NAME.fullmatch(key) or (key == "le" and buckets is not None):
                raise TritonModelException(f"Prometheus does not allow the label {key!r} here")
        if (buckets is None) == (self._family.kind is Kind.HISTOGRAM):
            raise TritonModelException("a HISTOGRAM needs buckets, and no other kind takes them")
        bounds = () if buckets is None else tuple(map(_double, buckets))
        if any(map(math.isnan, bounds)) or any(a >= b for a, b in itertools.pairwise(bounds)):
            raise TritonModelException(f"buckets must be strictly ascending, got {list(bounds)}")
        pairs = tuple(
            sorted((as_text("labels", k), as_text("labels", v)) for k, v in labels.items())
        )
        self._family.open(pairs, bounds)
        return Metric(self._family, pairs)
