"""The benchmark's own client completes requests, and notices those that go wrong."""

import contextlib
import functools
import os

import pytest

from benchmarks import front_ends, load, models
from benchmarks.measure import Ratio, Schedule, sampler
from benchmarks.servers import OURS, serving
from benchmarks.speed_measures import MEASURES, PACKAGE, copy_source
from benchmarks.verdict import Verdict
from benchmarks.workloads import LARGE, SMALL, WORKLOADS, adding

WAYS = [load.unary, functools.partial(load.unary, connections=2), load.stream, load.http]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """It runs from an edited copy of the source, as in the suite `measures`."""
    source = copy_source(tmp_path_factory.mktemp("source"), MEASURES["sched-batch"].edits)
    repository = models.write_many(tmp_path_factory.mktemp("models"), 1)
    with serving(OURS, repository, source=source) as server:
        yield server


@pytest.mark.parametrize(
    ("way", "size"), [*((way, SMALL) for way in WAYS), (load.unary, LARGE * 5)]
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


@pytest.mark.parametrize("way", WAYS)
def test_each_answer_is_checked_against_its_own_request(served, way):
    workload = adding("add", SMALL, 1, 2, run=way)
    answers = workload.answers()
    answers[1] = answers[0]
    with pytest.raises(AssertionError, match="Not equal"):
        sampler(served, workload._replace(answers=lambda: answers), 0.2)


def test_no_two_requests_of_a_workload_have_the_same_values():
    for workload in WORKLOADS.values():
        assert len({x.tobytes() for x in workload.inputs}) == len(workload.inputs) > 1


def test_every_other_round_is_reversed():
    clock = iter(range(9))
    turns = Schedule(3, 0).take_turns([lambda: next(clock)] * 3)
    assert turns == [[0, 5, 6], [1, 4, 7], [2, 3, 8]]


def test_a_verdict_needs_every_round_to_agree():
    verdict, hasty = Verdict(3), Verdict(2)
    for name, ratio in (
        ("low", Ratio(0.8, 0.7, 0.9)),
        ("mixed", Ratio(1.2, 0.9, 1.3)),
        ("high", Ratio(1.2, 1.1, 1.3)),
    ):
        verdict.rate(name, ratio)
        verdict.cost(name, "CPU", ratio)
        hasty.rate(name, ratio)
    assert [line for line in str(verdict).splitlines() if line] == [
        "inferlane loses these in every round:",
        "- low: rate 0.80 (0.70-0.90)",
        "- high: CPU 1.20 (1.10-1.30)",
        "The spread leaves these undecided:",
        "- mixed: rate 1.20 (0.90-1.30), CPU 1.20 (0.90-1.30)",
    ]
    assert "Everything is undecided" in str(hasty)


def test_cpu_is_divided_among_the_processes(served):
    usage = front_ends.usage_sampler(served, 1, 0.3)()
    assert usage.total == pytest.approx(usage.main + usage.worker)
    assert usage.busiest == max(usage.main, usage.worker) > 0
    with pytest.raises(RuntimeError, match="expected 1 worker and 3 front-end processes"):
        front_ends.usage_sampler(served, 3, 0.1)


@pytest.mark.parametrize("name", MEASURES)
def test_each_speed_measure_can_still_be_turned_off(name, tmp_path):
    copy = copy_source(tmp_path, MEASURES[name].edits) / PACKAGE.name
    files = [file.relative_to(copy) for file in copy.rglob("*.py")]
    assert any((copy / file).read_bytes() != (PACKAGE / file).read_bytes() for file in files)
    assert MEASURES[name].workloads()


@pytest.mark.parametrize("text", ["nowhere_in_the_source", "import asyncio"])
def test_an_edit_must_apply_exactly_once(text, tmp_path):
    with pytest.raises(LookupError, match=f"'{text}' must stand once"):
        copy_source(tmp_path, {text: "pass"})


def test_the_edited_copy_is_what_runs(served):
    main, *children = served.processes()
    assert os.sched_getscheduler(main.pid) == os.sched_getscheduler(0)
    for child in children:
        with contextlib.suppress(ProcessLookupError):  # an idle fork server ends at any moment
            assert os.sched_getscheduler(child.pid) == os.sched_getscheduler(0)
