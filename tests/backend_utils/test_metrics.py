import re

import numpy as np
import pytest

from triton_python_backend_utils import MetricFamily, TritonModelException

COUNTER, GAUGE, HISTOGRAM = MetricFamily.COUNTER, MetricFamily.GAUGE, MetricFamily.HISTOGRAM


@pytest.fixture
def family(request):
    """Makes families with the test's own name, which live as long as it does."""
    made = []

    def make(kind):
        made.append(
            MetricFamily(
                name=re.sub(r"\W", "_", request.node.name), description="a test", kind=kind
            )
        )
        return made[-1]

    return make


def test_the_same_name_and_labels_share_one_value(family):
    family(COUNTER).Metric(labels={"a": "1", "b": "2"}).increment(2)
    assert family(COUNTER).Metric({"b": "2", "a": "1"}).value() == 2
    assert family(COUNTER).Metric().value() == 0


def test_a_gauge_moves_both_ways(family):
    gauge = family(GAUGE).Metric()
    gauge.set(5)
    gauge.increment(-1.5)
    assert gauge.value() == 3.5


def test_numpy_numbers_do_not_narrow_the_total(family):
    counter = family(COUNTER).Metric()
    counter.increment(np.float32(2**24))
    counter.increment(np.float32(1))
    assert counter.value() == 2**24 + 1


@pytest.mark.parametrize("value", ["1", None])
def test_a_value_must_be_a_number(family, value):
    with pytest.raises(TypeError):
        family(GAUGE).Metric().set(value)


def test_a_name_has_one_kind(family):
    family(COUNTER)
    with pytest.raises(TritonModelException, match="already exists as a COUNTER"):
        family(GAUGE)


@pytest.mark.parametrize(
    ("kind", "method", "arguments"),
    [
        (COUNTER, "increment", [-1]),
        (COUNTER, "set", [1]),
        (COUNTER, "observe", [1]),
        (GAUGE, "observe", [1]),
        (HISTOGRAM, "increment", [1]),
        (HISTOGRAM, "set", [1]),
        (HISTOGRAM, "value", []),
    ],
)
def test_each_kind_refuses_the_operations_of_the_others(family, kind, method, arguments):
    metric = family(kind).Metric(buckets=[1] if kind is HISTOGRAM else None)
    with pytest.raises(TritonModelException, match=kind.name):
        getattr(metric, method)(*arguments)


@pytest.mark.parametrize(
    ("buckets", "counts"), [([], [3]), ([1, 2], [2, 0, 1]), (np.array([1, 2]), [2, 0, 1])]
)
def test_a_bucket_includes_its_bound(family, buckets, counts):
    histogram = family(HISTOGRAM).Metric(buckets=buckets)
    for value in (0.5, 1, 3):
        histogram.observe(value)
    assert histogram._family().series[()].counts == counts


@pytest.mark.parametrize("buckets", [None, [2, 1], [1, 1]])
def test_buckets_must_be_there_and_ascend(family, buckets):
    with pytest.raises(TritonModelException, match="buckets"):
        family(HISTOGRAM).Metric(buckets=buckets)


@pytest.mark.parametrize("labels", [{"a": 1}, {1: "a"}, ["a"]])
def test_labels_must_be_strings(family, labels):
    with pytest.raises(TritonModelException, match="labels"):
        family(COUNTER).Metric(labels=labels)


def test_a_family_ends_with_its_last_object():
    first, second = (MetricFamily("short_lived", "a test", COUNTER) for _ in range(2))
    metric = first.Metric()
    del first
    metric.increment(1)
    del second
    with pytest.raises(TritonModelException, match="'MetricFamily' has been deleted"):
        metric.value()
    reborn = MetricFamily("short_lived", "a test", GAUGE)
    assert reborn.Metric().value() == 0
