"""Finds BLS calls that could never run, because every instance they need waits for them."""

from collections.abc import Sequence

from inferlane.pool.job import Batch, Job
from inferlane.pool.lane import Lane


def would_deadlock(waiter: Batch, candidates: Sequence[Lane]) -> bool:
    """Whether, once `waiter` blocks on a job for one of `candidates`, none can ever take it."""
    caller = waiter.lane
    if not caller.batches or caller.batches[0] is not waiter:
        return False
    if any(lane is not caller and not _awaited(lane) for lane in candidates):
        return False

    # Suppose that every lane within reach is stuck, then clear those that have a way out.
    needs: dict[Lane, list[Sequence[Lane]]] = {caller: [candidates]}
    unvisited = list(candidates)
    while unvisited:
        if (lane := unvisited.pop()) not in needs:
            needs[lane] = [lanes for job in _awaited(lane) if (lanes := _needed_by(job))]
            unvisited += [other for lanes in needs[lane] for other in lanes]
    stuck = set(needs)
    while free := {lane for lane in stuck if not any(map(stuck.issuperset, needs[lane]))}:
        stuck -= free
    return caller in stuck


def _awaited(lane: Lane) -> set[Job]:
    return lane.batches[0].awaited if lane.batches else set()


def _needed_by(job: Job) -> Sequence[Lane]:
    """The lanes of which one must move for the job to end; none if a model's thread has it."""
    if job.batch:
        return (job.batch.lane,)
    return () if job.channel else job.owner.lanes_for(job)
