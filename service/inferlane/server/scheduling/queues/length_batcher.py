"""Batching within a token budget, as pure decisions over what is waiting."""

import itertools
from collections.abc import Callable, Hashable, Iterable
from typing import Protocol, TypeVar

from inferlane.core.spec import BatchPolicy
from inferlane.server.scheduling.queues.batcher import Candidate

_BYTES_PER_TOKEN = 4
_SPECIAL_TOKENS = 2  # in each row
# Starting a batch is taken to cost this share of a full one. A batch may have no more padding than
# that, since a second batch would then be cheaper.
_MAX_PADDING = 1 / 64
# So that a decision costs the same however many requests wait.
_MIN_LOOKAHEAD = 256


class Measured(Protocol):
    rows: int
    arrived: float
    batch_key: Hashable
    nbytes: int
    length: int


M = TypeVar("M", bound=Measured)


def next_text_batch(
    waiting: Iterable[M], policy: BatchPolicy, budget: int, now: float
) -> Candidate[M] | None:
    """The head of the queue, by an estimate of its tokens. The worker sorts by the true ones."""
    limit = _max_rows(policy)
    jobs: list[M] = []
    rows = tokens = 0
    for job in waiting:
        rows += job.rows
        tokens += job.nbytes // _BYTES_PER_TOKEN + _SPECIAL_TOKENS * job.rows
        if jobs and (rows > limit or tokens > budget):
            return Candidate(jobs, now, True)
        jobs.append(job)
    return _candidate(jobs, policy, now, is_full=tokens >= budget)


def next_padded_batch(
    ranks: Iterable[Iterable[M]],
    policy: BatchPolicy,
    budget: int,
    now: float,
    *,
    in_order: bool = False,
) -> Candidate[M] | None:
    """The oldest request of the first rank, with those that are nearest to it in length.

    Every batch has the head of the queue, so a request with n others ahead of it runs within n + 1
    batches. A lower rank joins only if all of the higher ones have. `in_order` forbids overtaking.
    """
    limit = _max_rows(policy)
    lookahead = max(_MIN_LOOKAHEAD, 2 * limit)
    jobs: list[M] = []
    rows = longest = tokens = 0
    for rank in ranks:
        if not (waiting := list(itertools.islice(rank, lookahead))):
            continue
        head = jobs[0] if jobs else waiting[0]
        chosen: set[M] = set()
        for job in waiting if in_order else sorted(waiting, key=_distance_from(head)):
            padded = (rows + job.rows) * max(longest, job.length)
            if job is head or (
                rows + job.rows <= limit
                and padded <= budget
                and padded - tokens - job.rows * job.length <= budget * _MAX_PADDING
                and job.batch_key == head.batch_key
            ):
                chosen.add(job)
                rows, longest = rows + job.rows, max(longest, job.length)
                tokens += job.rows * job.length
            elif in_order or rows >= limit:
                break
        jobs += [job for job in waiting if job in chosen]
        if len(chosen) < len(waiting):
            return Candidate(jobs, now, True)
    return _candidate(jobs, policy, now, is_full=(rows + 1) * longest > budget)


def _distance_from(head: Measured) -> Callable[[Measured], int]:
    length = head.length
    return lambda job: abs(job.length - length)


def _max_rows(policy: BatchPolicy) -> int:
    return max(policy.preferred_rows, default=policy.max_rows)


def _candidate(
    jobs: list[M], policy: BatchPolicy, now: float, *, is_full: bool
) -> Candidate[M] | None:
    """For a batch that has taken all that waits."""
    if not jobs:
        return None
    rows = sum([job.rows for job in jobs])
    if is_full or rows >= _max_rows(policy) or rows in policy.preferred_rows:
        return Candidate(jobs, now, True)
    return Candidate(jobs, min([job.arrived for job in jobs]) + policy.max_delay, False)
