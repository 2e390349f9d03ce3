"""Dynamic batching, as a pure decision over what is waiting."""

from collections.abc import Hashable, Iterable
from typing import Generic, NamedTuple, Protocol, TypeVar

from inferlane.core.spec import BatchPolicy


class Waiting(Protocol):
    rows: int
    arrived: float
    batch_key: Hashable


W = TypeVar("W", bound=Waiting)


class Candidate(NamedTuple, Generic[W]):
    jobs: list[W]
    due: float  # when it must leave, if nothing more arrives
    closed: bool  # waiting cannot improve it


def next_batch(waiting: Iterable[W], policy: BatchPolicy, now: float) -> Candidate[W] | None:
    """The batch at the head of the queue. Requests keep their order and are never split."""
    limit = max(policy.preferred_rows, default=policy.max_rows)
    jobs: list[W] = []
    rows = preferred_count = 0
    closed = False
    for job in waiting:
        if jobs and (rows + job.rows > limit or job.batch_key != jobs[0].batch_key):
            closed = True
            break
        jobs.append(job)
        rows += job.rows
        if rows in policy.preferred_rows:
            preferred_count = len(jobs)
    if not jobs:
        return None
    closed = closed or rows >= limit
    due = min([job.arrived for job in jobs]) + policy.max_delay
    overdue = policy.max_delay > 0 and now >= due
    if preferred_count and not overdue:
        return Candidate(jobs[:preferred_count], now, True)
    return Candidate(jobs, now if closed else due, closed)
