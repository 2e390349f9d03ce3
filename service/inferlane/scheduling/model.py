"""A model's queue: admits requests, and hands them to whichever of its lanes is free."""

import asyncio
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence

from inferlane.core.errors import Code, InferenceError
from inferlane.core.request import Deliver, Request, Response
from inferlane.core.spec import ModelSpec
from inferlane.pool.deadlock import would_deadlock
from inferlane.pool.job import Batch, Job
from inferlane.pool.lane import Lane
from inferlane.scheduling.batcher import next_batch
from inferlane.scheduling.inputs import InputChecker
from inferlane.scheduling.outputs import OutputChecker

MAX_OPEN_REQUESTS = 65_536

# A lone instance runs its requests in order whoever holds them, so they may wait in its worker.
# It then never idles while the front end is busy, and their messages share writes.
_MAX_SENT_AHEAD = 32
_MAX_BYTES_SENT_AHEAD = 8 << 20
# One batch uploads while the one before it computes and the one before that downloads.
_OVERLAPPING_BATCHES = 3


class ScheduledModel:
    """Implements `Servable` over lanes that are up."""

    def __init__(
        self,
        spec: ModelSpec,
        lanes: Sequence[Lane],
        *,
        strict_outputs: bool,
        on_change: Callable[[], None],
    ) -> None:
        self.spec = spec
        self.homes: frozenset[Hashable] = frozenset(x.worker for x in lanes if x.worker.shared)
        self._lanes = deque(lanes)
        self._on_change = on_change
        self._inputs = InputChecker(spec)
        self._outputs = OutputChecker(spec, strict_outputs)
        self._loop = asyncio.get_running_loop()
        self._waiting: OrderedDict[Job, None] = OrderedDict()
        self._again: deque[list[Job]] = deque()
        self._open: set[Job] = set()
        self._open_bytes = 0
        self._wakeup: asyncio.Handle | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._any_broken = False
        self._one_worker = len({lane.worker for lane in lanes}) == 1
        self._sends_ahead = len(lanes) == 1 and spec.batching is None
        self._overlaps = any(lane.overlaps for lane in lanes)
        for lane in lanes:
            lane.owner = self

    def submit(self, request: Request, deliver: Deliver) -> Job:
        rows, batch_key, _, _ = self._inputs.accept(request)
        nbytes = sum([tensor.nbytes for tensor in request.inputs])
        job = Job(self, request, deliver, rows, nbytes, batch_key)
        self._admit(job)
        self._open.add(job)
        self._open_bytes += nbytes
        self._waiting[job] = None
        if self.spec.batching is None:
            self.dispatch()
            return job
        job.arrived = time.monotonic()
        if timeout := self._timeout_of(request):
            job.timer = self._loop.call_later(timeout, self._expire, job)
        # At the end of the turn, so that requests that arrive together leave together.
        self._wakeup = self._wakeup or self._loop.call_soon(self._wake)
        return job

    async def is_ready(self) -> bool:
        up = [lane for lane in self._lanes if lane.up]
        if not any(lane.has_probe for lane in up):
            return bool(up)
        return all(await asyncio.gather(*(lane.is_ready() for lane in up)))

    def dispatch(self) -> None:
        while (self._waiting or self._again) and self._dispatch_one():
            pass

    def lanes_for(self, job: Job) -> Sequence[Lane]:
        home = job.request.home
        return self._lanes if home is None else [x for x in self._lanes if x.worker is home]

    def on_response(self, job: Job, response: Response) -> None:
        deliver = job.deliver
        rows = None if self.spec.decoupled or not job.request.inputs else job.rows
        if response.final:
            self._end(job)
        if deliver is None:
            return
        if response.outputs and (error := self._outputs.check(response.outputs, rows)):
            response = Response(error=error, final=response.final)
        deliver(response)

    def withdraw(self, job: Job) -> None:
        self._end(job)

    def run_again(self, jobs: list[Job]) -> None:
        for job in jobs:
            if job.cancelled:
                self._end(job)
        self._again.appendleft(jobs)
        self._wakeup = self._wakeup or self._loop.call_soon(self._wake)

    def on_lane_changed(self) -> None:
        self._any_broken = any(lane.broken for lane in self._lanes)
        for job in [*(job for jobs in self._again for job in jobs), *self._waiting]:
            if job in self._open and (error := self._unservable(job)):
                job.fail(error)
        self.dispatch()
        self._on_change()

    def _admit(self, job: Job) -> None:
        name, policy = self.spec.name, self.spec.queue
        if self._open and self._open_bytes + job.nbytes > policy.max_bytes:
            raise _full(
                f"model '{name}' holds {self._open_bytes} bytes of requests, and its parameter "
                f"inferlane.max_queue_bytes is {policy.max_bytes}"
            )
        if len(self._open) >= MAX_OPEN_REQUESTS:
            raise _full(f"model '{name}' holds {len(self._open)} requests")
        if policy.max_waiting and len(self._waiting) >= policy.max_waiting:
            self.dispatch()  # some of them may only be waiting for the end of this turn
            if len(self._waiting) >= policy.max_waiting:
                raise _full(f"model '{name}' has a max_queue_size of {policy.max_waiting}")
        if self._any_broken and (error := self._unservable(job)):
            raise error
        if isinstance(waiter := job.request.waiter, Batch):
            if would_deadlock(waiter, self.lanes_for(job)):
                raise InferenceError(
                    Code.UNAVAILABLE,
                    f"the call from '{waiter.lane.spec.name}' would deadlock: every instance of "
                    f"'{name}' is waiting for it, directly or through other models. Break the "
                    "cycle, or raise the count in instance_group",
                )
            waiter.awaited.add(job)

    def _unservable(self, job: Job) -> InferenceError | None:
        lanes = self.lanes_for(job)
        if not all(lane.broken for lane in lanes):
            return None
        return InferenceError(Code.UNAVAILABLE, f"model '{self.spec.name}' {lanes[0].broken}")

    def _timeout_of(self, request: Request) -> float:
        policy = self.spec.queue
        timeouts = (policy.timeout_us, request.timeout_us if policy.allow_timeout_override else 0)
        return min((us for us in timeouts if us > 0), default=0) / 1e6

    def _expire(self, job: Job) -> None:
        job.fail(InferenceError(Code.UNAVAILABLE, "Request timeout expired"))

    def _end(self, job: Job) -> None:
        job.deliver = None
        if job not in self._open:
            return
        self._open.remove(job)
        self._open_bytes -= job.nbytes
        self._waiting.pop(job, None)
        if job.timer:
            job.timer.cancel()
        if isinstance(waiter := job.request.waiter, Batch):
            waiter.awaited.discard(job)
        job.request.inputs = []  # frees their buffers, whoever still holds the job

    def _wake(self) -> None:
        self._wakeup = None
        self.dispatch()

    def _dispatch_one(self) -> bool:
        lanes: Iterable[Lane] = self._lanes
        if self._overlaps:  # an idle lane before one that only has room
            lanes = sorted(lanes, key=lambda lane: len(lane.batches))
        for lane in lanes:
            if lane.up and self._has_room(lane) and (jobs := self._take_for(lane)):
                if len(self._lanes) > 1:  # the lane that has rested longest goes first
                    self._lanes.remove(lane)
                    self._lanes.append(lane)
                lane.run(jobs)
                return True
        return False

    def _has_room(self, lane: Lane) -> bool:
        if not (sent := len(lane.batches)):
            return True
        if lane.overlaps:
            return sent < _OVERLAPPING_BATCHES
        return (
            self._sends_ahead
            and sent < _MAX_SENT_AHEAD
            and sent * lane.batches[-1].jobs[0].nbytes < _MAX_BYTES_SENT_AHEAD
        )

    def _take_for(self, lane: Lane) -> list[Job]:
        if self._again and (jobs := self._take_again(lane)):
            return jobs
        waiting: Iterable[Job] = self._waiting
        if not self._one_worker:
            waiting = (job for job in waiting if job.request.home in (None, lane.worker))
        if (policy := self.spec.batching) is None:
            for job in waiting:
                del self._waiting[job]
                return [job]
            return []
        now = time.monotonic()
        candidate = next_batch(waiting, policy, now)
        # A lane that is busy gains nothing from a batch that could still grow.
        if candidate is None or (lane.batches and not candidate.closed):
            return []
        if candidate.due > now:
            self._wake_after(candidate.due - now)
            return []
        for job in candidate.jobs:
            del self._waiting[job]
            if job.timer:
                job.timer.cancel()
        return candidate.jobs

    def _take_again(self, lane: Lane) -> list[Job]:
        for batch in list(self._again):
            jobs = [job for job in batch if job in self._open]
            if all(job.request.home in (None, lane.worker) for job in jobs):
                self._again.remove(batch)
                if jobs:
                    return jobs
        return []

    def _wake_after(self, seconds: float) -> None:
        if self._timer is None:  # one that is set belongs to an older request, so it is sooner
            self._timer = self._loop.call_later(seconds, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self.dispatch()


def _full(reason: str) -> InferenceError:
    return InferenceError(Code.UNAVAILABLE, f"Exceeds maximum queue size: {reason}")
