"""The benchmark's own client completes requests, and notices those that go wrong."""

import pytest

from benchmarks import load, models
from benchmarks.measure import sampler
from benchmarks.servers import OURS, serving
from benchmarks.workloads import IMAGE, SMALL, adding

WAYS = [load.unary, load.stream, load.http]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with serving(OURS, models.write_many(tmp_path_factory.mktemp("models"), 1)) as server:
        yield server


@pytest.mark.parametrize(
    ("way", "size"), [*((way, SMALL) for way in WAYS), (load.unary, IMAGE * 5)]
)
def test_it_measures(served, way, size):
    sample = sampler(served, adding("add", size, 1, 2, run=way), 0.2)()
    assert sample.rate > 0
    assert 0 < sample.p50 <= sample.p99


@pytest.mark.parametrize("way", WAYS)
def test_a_wrong_answer_or_an_error_stops_it(served, way):
    with pytest.raises(AssertionError, match="Not equal"):
        sampler(served, adding("add", SMALL, 2, 2, run=way), 0.2)()
    with pytest.raises((RuntimeError, KeyError)):
        sampler(served, adding("absent", SMALL, 1, 2, run=way), 0.2)()
