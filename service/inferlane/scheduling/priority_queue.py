"""The queue of a model without sequences: by priority, then by arrival, in dynamic batches."""

import asyncio
import itertools
import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence

from inferlane.core.errors import Code, InferenceError
from inferlane.core.request import Request, Response
from inferlane.core.spec import ModelSpec
from inferlane.core.statistics import Failure
from inferlane.pool.job import Batch, Job
from inferlane.pool.lane import Lane
from inferlane.scheduling.batcher import next_batch
from inferlane.scheduling.queue import Dispatcher, full


class _Level:
    __slots__ = ("delayed", "timely")

    def __init__(self) -> None:
        self.timely: OrderedDict[Job, None] = OrderedDict()
        self.delayed: OrderedDict[Job, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self.timely) + len(self.delayed)

    def __iter__(self) -> Iterator[Job]:
        return itertools.chain(self.timely, self.delayed) if self.delayed else iter(self.timely)


class PriorityQueue:
    """Implements `Queue`."""

    sequences = 0

    def __init__(self, spec: ModelSpec, lanes: Sequence[Lane], dispatcher: Dispatcher) -> None:
        self._spec = spec
        self._lanes = lanes
        self._dispatcher = dispatcher
        self._one_worker = len({lane.worker for lane in lanes}) == 1
        # There may be 2**64 of them, so only the default one stays while it is empty.
        self._levels = {spec.queue.default_level: _Level()}
        self._waiting: set[Job] = set()
        self._parked: set[Job] = set()

    def __len__(self) -> int:
        return len(self._waiting)

    def __iter__(self) -> Iterator[Job]:
        if len(self._levels) == 1:
            return iter(self._levels[self._spec.queue.default_level])
        return itertools.chain.from_iterable(self._levels[n] for n in sorted(self._levels))

    def add(self, job: Job) -> None:
        queue, request = self._spec.queue, job.request
        job.level = number = (
            request.priority if 0 < request.priority <= queue.levels else queue.default_level
        )
        policy = queue.by_level.get(number, queue.default)
        if policy.max_waiting and len(self._levels.get(number, ())) >= policy.max_waiting:
            self._dispatcher.dispatch()  # some may only be waiting for the end of this turn
            if len(self._levels.get(number, ())) >= policy.max_waiting:
                name = self._spec.name
                raise full(f"model '{name}' has a max_queue_size of {policy.max_waiting}")
        if number not in self._levels:
            self._levels[number] = _Level()
        self._levels[number].timely[job] = None
        self._waiting.add(job)
        timeout = policy.timeout_us
        if policy.allow_timeout_override and request.timeout_us:
            timeout = min(timeout or request.timeout_us, request.timeout_us)
        if timeout:
            self._expire_at(job.arrived + timeout / 1e6, job, policy.delays)

    def remove(self, job: Job) -> None:
        if job not in self._waiting:
            return
        self._waiting.remove(job)
        self._parked.discard(job)
        level = self._levels[job.level]
        del (level.timely if job in level.timely else level.delayed)[job]
        if job.level != self._spec.queue.default_level and not level:
            del self._levels[job.level]
        if job.timer:
            job.timer.cancel()

    def park(self, job: Job, parked: bool) -> None:
        if job in self._waiting:
            (self._parked.add if parked else self._parked.discard)(job)

    def take_for(self, lane: Lane) -> list[Job]:
        waiting: Iterable[Job] = self
        if self._parked:
            waiting = itertools.filterfalse(self._parked.__contains__, waiting)
        if not self._one_worker:
            waiting = (job for job in waiting if job.request.home in (None, lane.worker))
        if (policy := self._spec.batching) is None:
            for job in waiting:
                self.remove(job)
                return [job]
            return []
        now = time.monotonic()
        candidate = next_batch(waiting, policy, now)
        # A lane that is busy gains nothing from a batch that could still grow.
        if candidate is None or (lane.batches and not candidate.closed):
            return []
        if candidate.due > now:
            self._dispatcher.dispatch_soon(candidate.due - now)
            return []
        for job in candidate.jobs:
            self.remove(job)
        return candidate.jobs

    def lanes_for(self, job: Job) -> Sequence[Lane]:
        home = job.request.home
        return self._lanes if home is None else [x for x in self._lanes if x.worker is home]

    def on_answer(self, job: Job, response: Response) -> None:
        pass

    def on_done(self, batch: Batch) -> None:
        pass

    def on_lanes_changed(self) -> None:
        pass

    def claims(self, request: Request) -> bool:
        return False

    def begin_closing(self) -> None:
        pass

    def close(self) -> None:
        pass

    def _expire_at(self, due: float, job: Job, delays: bool) -> None:
        loop = asyncio.get_running_loop()
        job.timer = loop.call_later(due - time.monotonic(), self._expire, due, job, delays)

    def _expire(self, due: float, job: Job, delays: bool) -> None:
        if time.monotonic() < due:  # the loop rounds to milliseconds
            self._expire_at(due, job, delays)
            return
        if delays:
            level = self._levels[job.level]
            level.delayed[job] = level.timely.pop(job)
        else:
            job.fail(InferenceError(Code.UNAVAILABLE, "Request timeout expired"), Failure.REJECTED)
        self._dispatcher.dispatch_soon()  # those behind it may now make a batch
