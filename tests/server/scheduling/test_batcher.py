from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferlane.core.spec import BatchPolicy
from inferlane.server.scheduling.queues.batcher import next_batch


class Job(NamedTuple):
    rows: int
    arrived: float = 0.0
    batch_key: str = "a"


def policy(*preferred, delay=10.0):
    return BatchPolicy(8, frozenset(preferred), delay)


def test_an_empty_queue_has_no_batch():
    assert next_batch([], policy(4), 0) is None


@pytest.mark.parametrize(
    ("rows", "rules", "now", "taken", "due"),
    [
        pytest.param([1, 1], policy(4), 1, 2, 10, id="too few wait out the delay"),
        pytest.param([1, 3], policy(4), 1, 2, 1, id="a preferred size goes at once"),
        pytest.param([1] * 5, policy(2, 4, 8), 1, 4, 1, id="the largest preferred size wins"),
        pytest.param([1] * 5, policy(2, 4, 8), 10, 5, 10, id="an overdue batch takes all"),
        pytest.param([1] * 5, policy(4, 8, delay=0), 1, 4, 1, id="no delay still prefers"),
        pytest.param([3, 2], policy(4), 1, 1, 1, id="passing the preferred size closes it"),
        pytest.param([6, 1], policy(4), 1, 1, 1, id="a request above it goes alone"),
        pytest.param([4, 4, 1], policy(), 1, 2, 1, id="with no preference a full batch goes"),
    ],
)
def test_decision(rows, rules, now, taken, due):
    jobs = [Job(count) for count in rows]
    candidate = next_batch(jobs, rules, now)
    assert (candidate.jobs, candidate.due) == (jobs[:taken], due)


def test_the_delay_runs_from_the_oldest_request():
    assert next_batch([Job(1, arrived=2), Job(1, arrived=7)], policy(4), 8).due == 12


def test_another_shape_closes_the_batch_and_is_not_overtaken():
    jobs = [Job(1), Job(1, batch_key="b"), Job(1)]
    assert next_batch(jobs, policy(4), 1) == (jobs[:1], 1, True)


@given(
    st.lists(st.tuples(st.integers(1, 8), st.integers(0, 5), st.sampled_from("aaab")), max_size=30),
    st.frozensets(st.integers(1, 8)),
    st.integers(0, 10),
)
def test_every_request_leaves_once_in_order_in_time_and_in_a_legal_batch(arrivals, sizes, delay):
    rules = BatchPolicy(8, sizes, delay)
    jobs, waiting, left, now = [], [], [], 0

    def dispatch_until(end):
        nonlocal now
        while (candidate := next_batch(waiting, rules, now)) and candidate.due <= end:
            now = max(now, candidate.due)
            assert len({job.batch_key for job in candidate.jobs}) == 1
            rows = sum(job.rows for job in candidate.jobs)
            assert len(candidate.jobs) == 1 or rows <= max(sizes, default=8)
            assert all(now <= job.arrived + delay for job in candidate.jobs)
            left.extend(candidate.jobs)
            del waiting[: len(candidate.jobs)]
        now = end

    for rows, gap, key in arrivals:
        dispatch_until(now + gap)
        jobs.append(Job(rows, now, key))
        waiting.append(jobs[-1])
    dispatch_until(now + delay)
    assert list(map(id, left)) == list(map(id, jobs))
