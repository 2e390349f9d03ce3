"""The queue of a model without sequences: by priority, then by arrival, in dynamic batches."""

import asyncio
import itertools
import time
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Sequence

from inferlane.core.errors import Code, InferenceError
from inferlane.core.request import Pauser
from inferlane.core.spec import BatchPolicy, ModelSpec
from inferlane.core.statistics import Failure
from inferlane.server.scheduling.admission import queue_is_full
from inferlane.server.scheduling.executor import Executor
from inferlane.server.scheduling.job import Job
from inferlane.server.scheduling.queues.base import Queue, Waker
from inferlane.server.scheduling.queues.batcher import Candidate, next_batch
from inferlane.server.scheduling.queues.shape_advice import ShapeAdvice


class _Level:
    __slots__ = ("delayed", "timely")

    def __init__(self) -> None:
        self.timely: OrderedDict[Job, None] = OrderedDict()
        self.delayed: OrderedDict[Job, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self.timely) + len(self.delayed)

    def __iter__(self) -> Iterator[Job]:
        return itertools.chain(self.timely, self.delayed) if self.delayed else iter(self.timely)


class PriorityQueue(Queue):
    def __init__(self, spec: ModelSpec, executors: Sequence[Executor], waker: Waker) -> None:
        self._spec = spec
        self._executors = executors
        self._waker = waker
        # There may be 2**64 of them, so only the default one stays while it is empty.
        self._levels = {spec.queue.default_level: _Level()}
        self._level_of: dict[Job, int] = {}
        self._timers: dict[Job, asyncio.TimerHandle] = {}
        self._advice = ShapeAdvice(spec)

    def __len__(self) -> int:
        return len(self._level_of)

    def __iter__(self) -> Iterator[Job]:
        if len(self._levels) == 1:
            return iter(self._levels[self._spec.queue.default_level])
        return itertools.chain.from_iterable(self._levels[n] for n in sorted(self._levels))

    def add(self, job: Job) -> None:
        queue, header = self._spec.queue, job.request.header
        number = header.priority if 0 < header.priority <= queue.levels else queue.default_level
        policy = queue.by_level.get(number, queue.default)
        if policy.max_waiting and len(self._levels.get(number, ())) >= policy.max_waiting:
            self._waker.dispatch()  # some may only be waiting for the end of this turn of the loop
            if len(self._levels.get(number, ())) >= policy.max_waiting:
                name = self._spec.name
                raise queue_is_full(f"model '{name}' has a max_queue_size of {policy.max_waiting}")
        if number not in self._levels:
            self._levels[number] = _Level()
        self._levels[number].timely[job] = None
        self._level_of[job] = number
        job.at_end(self._remove)
        timeout = policy.timeout_us
        if policy.allow_timeout_override and header.timeout_us:
            timeout = min(timeout or header.timeout_us, header.timeout_us)
        if timeout:
            self._expire_at(job.arrived + timeout / 1e6, job, policy.delays)

    def take_for(self, executor: Executor) -> list[Job]:
        if (policy := self._spec.batching) is None:
            worker = executor.instance.worker
            for job in self:
                if _may_run(job, worker):
                    self._remove(job)
                    return [job]
            return []
        now = time.monotonic()
        candidate = self._next_batch(executor, policy, now)
        # A busy instance gains nothing from a batch that could still grow.
        if candidate is None or (executor.batches and not candidate.closed):
            return []
        if candidate.due > now:
            self._waker.dispatch_soon(candidate.due - now)
            return []
        for job in candidate.jobs:
            self._remove(job)
        if self._advice.is_pending and self._level_of:
            self._advice.review(candidate.jobs, next(iter(self)))
        return candidate.jobs

    def executors_for(self, job: Job) -> Sequence[Executor]:
        worker = job.request.worker
        return [each for each in self._executors if worker in (None, each.instance.worker)]

    def _next_batch(
        self, executor: Executor, policy: BatchPolicy, now: float
    ) -> Candidate[Job] | None:
        return next_batch(runnable(self, executor.instance.worker), policy, now)

    def _ranks(self) -> Iterator[Iterable[Job]]:
        """The groups of equal urgency, the most urgent first."""
        for number in sorted(self._levels):
            yield self._levels[number].timely
            yield self._levels[number].delayed

    def _remove(self, job: Job) -> None:
        if (number := self._level_of.pop(job, None)) is None:
            return
        level = self._levels[number]
        del (level.timely if job in level.timely else level.delayed)[job]
        if number != self._spec.queue.default_level and not level:
            del self._levels[number]
        if self._timers and (timer := self._timers.pop(job, None)):
            timer.cancel()

    def _expire_at(self, due: float, job: Job, delays: bool) -> None:
        loop = asyncio.get_running_loop()
        self._timers[job] = loop.call_later(due - time.monotonic(), self._expire, due, job, delays)

    def _expire(self, due: float, job: Job, delays: bool) -> None:
        if time.monotonic() < due:  # the loop rounds to milliseconds
            self._expire_at(due, job, delays)
            return
        if delays:
            level = self._levels[self._level_of[job]]
            level.delayed[job] = level.timely.pop(job)
        else:
            job.fail(InferenceError(Code.UNAVAILABLE, "Request timeout expired"), Failure.REJECTED)
        self._waker.dispatch_soon()  # those behind it may now make a batch


def runnable(jobs: Iterable[Job], worker: Hashable) -> Iterator[Job]:
    return (job for job in jobs if _may_run(job, worker))


def _may_run(job: Job, worker: Hashable) -> bool:
    return job.flow.paused_by is not Pauser.CLIENT and job.request.worker in (None, worker)
