import itertools
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferlane.core.spec import BatchPolicy
from inferlane.server.scheduling.queues.length_batcher import next_padded_batch, next_text_batch

EIGHT = BatchPolicy(8)
BUDGET = 1280  # which allows 20 positions of padding


@dataclass(eq=False)
class Job:
    length: int = 0
    rows: int = 1
    batch_key: str = "a"
    nbytes: int = 0
    arrived: float = 0.0


@pytest.mark.parametrize(
    ("texts", "taken", "closed"),
    [
        pytest.param([(1, 40), (2, 40)], 2, False, id="all that waits goes at once"),
        pytest.param([(1, 192)] * 3, 2, True, id="the budget closes it"),
        pytest.param([(1, 192)] * 2, 2, True, id="a batch at its budget cannot grow"),
        pytest.param([(1, 4000), (1, 4)], 1, True, id="a text over the budget goes alone"),
        pytest.param([(1, 4), (1, 4000), (1, 4)], 1, True, id="a long text is not overtaken"),
        pytest.param([(5, 20), (3, 12), (1, 4)], 2, True, id="the rows close it"),
    ],
)
def test_texts_leave_in_order_within_the_budget(texts, taken, closed):
    jobs = [Job(0, rows, str(n), nbytes) for n, (rows, nbytes) in enumerate(texts)]
    batch = next_text_batch(jobs, EIGHT, 100, 0)
    assert batch == (jobs[:taken], 0, closed)


@pytest.mark.parametrize(
    ("ranks", "taken"),
    [
        pytest.param([[10, 90, 12, 95, 9]], [10, 12, 9], id="like lengths go together"),
        pytest.param([[90, 10, 12, 95, 9]], [90, 95], id="the oldest goes although it is rare"),
        pytest.param([[10, 30]], [10, 30], id="padding up to the allowance"),
        pytest.param([[10, 31]], [10], id="and no more"),
        pytest.param([[10, 19, *[10] * 7]], [10] * 8, id="the nearest fill a full batch"),
        pytest.param([[600, 600, 600]], [600, 600], id="the budget closes it"),
        pytest.param([[1300, 1300]], [1300], id="a request over the budget goes alone"),
        pytest.param([[0, 0, 3]], [0, 0, 3], id="empty ones"),
        pytest.param([[], [10], [90, 11]], [10, 11], id="a lower rank fills the room"),
        pytest.param([[10, 90], [10]], [10], id="but does not overtake a higher one"),
    ],
)
def test_padded_batch(ranks, taken):
    batch = next_padded_batch([map(Job, rank) for rank in ranks], EIGHT, BUDGET, 0)
    assert [job.length for job in batch.jobs] == taken
    assert batch.due == 0


def test_only_a_delay_in_the_config_makes_a_batch_wait():
    jobs = [Job(5, arrived=2), Job(6, arrived=3)]
    assert next_padded_batch([jobs], EIGHT, BUDGET, 3) == (jobs, 2, False)
    assert next_padded_batch([jobs], BatchPolicy(8, max_delay=5), BUDGET, 3) == (jobs, 7, False)
    assert next_padded_batch([jobs], BatchPolicy(2, max_delay=5), BUDGET, 3) == (jobs, 3, True)
    assert next_padded_batch([[], []], EIGHT, BUDGET, 3) is None


@pytest.mark.parametrize(
    "decide", [next_text_batch, lambda jobs, *rest: next_padded_batch([jobs], *rest)]
)
def test_a_decision_reads_only_the_head_of_a_long_queue(decide):
    lengths = iter(range(16_000))
    assert decide(map(Job, lengths), EIGHT, BUDGET, 0).closed
    assert next(lengths) <= 256


_JOBS = st.builds(
    Job,
    st.one_of(st.integers(0, 20), st.integers(0, 1400)),
    st.sampled_from([1, 1, 1, 2, 3, 8]),
    st.sampled_from("aaab"),
)


@given(st.lists(st.lists(st.tuples(st.integers(0, 1), _JOBS), max_size=12)), st.booleans())
def test_every_request_leaves_once_in_a_legal_batch_and_within_its_bound(arrivals, in_order):
    ranks, left, last_turn = ([], []), [], {}
    for turn in itertools.count():
        for rank, job in arrivals[turn] if turn < len(arrivals) else ():
            if rank == 0:
                last_turn[job] = turn + len(ranks[0])
            ranks[rank].append(job)
        queue = [*ranks[0], *ranks[1]]
        if not queue and turn >= len(arrivals):
            break
        batch = next_padded_batch(ranks, EIGHT, BUDGET, 0, in_order=in_order)
        assert (batch is None) == (not queue)
        if batch is None:
            continue
        jobs, rows = batch.jobs, sum(job.rows for job in batch.jobs)
        padded = rows * max(job.length for job in jobs)
        assert jobs[0] is queue[0]
        assert jobs == (queue[: len(jobs)] if in_order else [job for job in queue if job in jobs])
        assert rows <= 8
        assert padded <= BUDGET or len(jobs) == 1
        assert padded - sum(job.rows * job.length for job in jobs) <= 20
        assert len({job.batch_key for job in jobs}) == 1
        assert set(jobs) >= set(ranks[0]) or set(jobs).isdisjoint(ranks[1])
        assert all(turn <= last_turn.get(job, turn) for job in jobs)
        left += jobs
        for rank in ranks:
            rank[:] = [job for job in rank if job not in jobs]
    assert sorted(map(id, left)) == sorted(id(job) for turn in arrivals for _, job in turn)
