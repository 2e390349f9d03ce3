"""A model as its callers see it: admits requests, and hands its queue's batches to its lanes."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence

from inferlane.core.errors import Code, InferenceError
from inferlane.core.request import Deliver, Request, Response, Servable
from inferlane.core.spec import ModelSpec
from inferlane.core.statistics import Backlog, Failure, Statistics
from inferlane.ipc.messages import Done
from inferlane.pool.deadlock import would_deadlock
from inferlane.pool.job import Batch, Job
from inferlane.pool.lane import Lane
from inferlane.scheduling.hosted_inputs import HostedInputChecker
from inferlane.scheduling.inputs import InputChecker
from inferlane.scheduling.ordering import Ordering
from inferlane.scheduling.outputs import OutputChecker
from inferlane.scheduling.pacing import MAX_HOLD_SECONDS, Pace
from inferlane.scheduling.priority_queue import PriorityQueue
from inferlane.scheduling.queue import Queue, full, too_many_bytes
from inferlane.scheduling.sequence_queue import SequenceQueue
from inferlane.scheduling.stalls import StallBreaker

MAX_OPEN_REQUESTS = 16_384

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
        statistics: Statistics,
        *,
        strict_outputs: bool,
        on_change: Callable[[], None],
        stall_seconds: float = 60.0,
    ) -> None:
        self.spec = spec
        self.statistics = statistics
        self.leaves: frozenset[Hashable] = frozenset([self])
        # A sequence stays on its instance, so no caller may choose the worker.
        self.homes: frozenset[Hashable] = frozenset(
            lane.worker for lane in lanes if lane.worker.shared and not spec.sequences
        )
        self._lanes = deque(lanes)
        self._queue: Queue = (SequenceQueue if spec.sequences else PriorityQueue)(spec, lanes, self)
        self._ordering = Ordering(self._pass_on) if spec.queue.preserve_ordering else None
        self._on_change = on_change
        self._inputs = (HostedInputChecker if spec.plan else InputChecker)(spec)
        self._outputs = OutputChecker(spec, strict_outputs)
        self._loop = asyncio.get_running_loop()
        self._again: deque[list[Job]] = deque()
        self._open: set[Job] = set()
        self._open_bytes = 0
        self._watch = StallBreaker(spec.name, self._open, stall_seconds).watch
        self._wakeup: asyncio.Handle | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = 0.0
        self._pace = Pace()
        self._hold: asyncio.TimerHandle | None = None
        self._any_broken = False
        self._answer_bytes = _MAX_BYTES_SENT_AHEAD // 4  # of the last one; a guess until then
        self._predecessor: ScheduledModel | None = None
        self._successor: ScheduledModel | None = None
        self._drained: asyncio.Event | None = None
        self._sends_ahead = len(lanes) == 1 and spec.batching is None
        self._overlaps = any(lane.overlaps for lane in lanes)
        for lane in lanes:
            lane.owner = self

    def submit(self, request: Request, deliver: Deliver) -> Job:
        if self._predecessor and (earlier := self._predecessor._claimant(request)):
            return earlier.submit(request, deliver)
        rows, batch_key, _, _ = self._inputs.accept(request)
        nbytes = sum([tensor.nbytes for tensor in request.inputs]) + len(request.id)
        if request.parameters:
            nbytes += sum([len(k) + len(str(v)) for k, v in request.parameters.items()])
        job = Job(self, request, deliver, rows, nbytes, batch_key)
        try:
            self._admit(job)
        except InferenceError as error:
            if error.code is Code.UNAVAILABLE:  # a malformed request is no failure of the model
                self.statistics.failed(job.arrived, Failure.REJECTED)
            raise
        job.on_blocked = self._watch
        self._open.add(job)
        self._open_bytes += nbytes
        if self._pace.holds(job.arrived, len(self._queue), is_alone=len(self._open) == 1):
            self._hold = self._hold or self._loop.call_later(MAX_HOLD_SECONDS, self._on_held)
        elif self.spec.batching is None:
            self.dispatch()
            if job.channel and len(self._open) == 1:  # the worker idles, and can begin meanwhile
                job.channel.flush()
        else:  # so that requests that arrive together leave together
            self.dispatch_soon()
        return job

    async def is_ready(self) -> bool:
        up = [lane for lane in self._lanes if lane.up]
        if not any(lane.has_probe for lane in up):
            return bool(up)
        return all(await asyncio.gather(*(lane.is_ready() for lane in up)))

    def backlog(self) -> Backlog:
        sent_ahead = (batch.jobs for lane in self._lanes for batch in list(lane.batches)[1:])
        waiting = len(self._queue) + sum(map(len, (*self._again, *sent_ahead)))
        return Backlog(waiting, self._open_bytes)

    def succeed(self, predecessor: Servable) -> None:
        if isinstance(predecessor, ScheduledModel) and predecessor.spec.sequences:
            self._predecessor, predecessor._successor = predecessor, self

    def begin_closing(self) -> None:
        self._queue.begin_closing()
        if self._predecessor:
            self._predecessor.begin_closing()

    async def drained(self) -> None:
        model = None if self._successor else self
        while model:  # it was unloaded, and with it the way to its predecessors
            model._queue.close()
            model = model._predecessor
        if self._predecessor:  # requests reach it through this one
            await self._predecessor.drained()
        self._drained = self._drained or asyncio.Event()
        while self._open or (self._successor and self._queue.sequences):
            self._drained.clear()
            await self._drained.wait()
        if self._successor:
            self._successor._predecessor = None
            self._successor = None

    def dispatch(self) -> None:
        if self._hold:
            self._hold.cancel()
            self._hold = None
        while (self._queue or self._again) and self._dispatch_one():
            pass
        if self._drained:
            self._drained.set()

    def dispatch_soon(self, seconds: float = 0.0) -> None:
        if not seconds:
            self._wakeup = self._wakeup or self._loop.call_soon(self._wake)
            return
        due = time.monotonic() + seconds
        if self._timer is None or due < self._timer_due - 0.001:
            if self._timer:
                self._timer.cancel()
            self._timer, self._timer_due = self._loop.call_later(seconds, self._on_timer), due

    def lanes_for(self, job: Job) -> Sequence[Lane]:
        return self._queue.lanes_for(job)

    def on_response(self, job: Job, response: Response) -> None:
        if response.outputs is not None and job.deliver:
            rows = None if self.spec.decoupled or not job.request.inputs else job.rows
            self._answer_bytes = 0
            for tensor in response.outputs:
                self._answer_bytes += tensor.nbytes
            try:
                self._queue.on_answer(job, response)
                self._outputs.check(response.outputs, rows)
            except InferenceError as error:
                response = Response(error=error.with_traceback(None), final=response.final)
        if response.error:
            cancelled = response.error.code is Code.CANCELLED
            job.failure = job.failure or (Failure.CANCELED if cancelled else Failure.BACKEND)
        (self._ordering.pass_on if self._ordering else self._pass_on)(job, response)

    def on_parked(self, job: Job, parked: bool) -> None:
        self._queue.park(job, parked)
        if not parked and job.channel is None:
            self.dispatch_soon()

    def withdraw(self, job: Job) -> None:
        self._end(job)

    def run_again(self, jobs: list[Job]) -> None:
        for job in jobs:
            if job.cancelled:
                self._end(job)
        self._again.appendleft(jobs)
        self.dispatch_soon()

    def on_done(self, batch: Batch, done: Done) -> None:
        rows, output_seconds = 0, 0.0
        for job in batch.jobs:
            rows += 0 if job.times and not job.times[0] else job.rows  # the worker left it out
            output_seconds += job.times[3] if job.times else 0.0
        if rows:
            infer_seconds = max(done.seconds - done.input_seconds - output_seconds, 0.0)
            self.statistics.executed(rows, done.input_seconds, infer_seconds, output_seconds)
        self._queue.on_done(batch)
        if not self._hold:
            self.dispatch()

    def on_lane_changed(self) -> None:
        self._any_broken = any(lane.broken for lane in self._lanes)
        self._queue.on_lanes_changed()
        for job in [*(job for jobs in self._again for job in jobs), *self._queue]:
            if job in self._open and (error := self._unservable(job)):
                job.fail(error)
        self.dispatch()
        self._on_change()

    def _claimant(self, request: Request) -> "ScheduledModel | None":
        if self._queue.claims(request):
            return self
        return self._predecessor._claimant(request) if self._predecessor else None

    def _admit(self, job: Job) -> None:
        name, max_bytes = self.spec.name, self.spec.queue.max_bytes
        if self._open_bytes >= max_bytes:
            raise too_many_bytes(name, self._open_bytes, max_bytes)
        if len(self._open) >= MAX_OPEN_REQUESTS:
            raise full(f"model '{name}' holds {len(self._open)} requests")
        if self._any_broken and (error := self._unservable(job)):
            raise error
        waiter = job.request.waiter
        if isinstance(waiter, Batch) and would_deadlock(waiter, self.lanes_for(job)):
            raise InferenceError(
                Code.UNAVAILABLE,
                f"the call from '{waiter.lane.spec.name}' would deadlock: every instance of "
                f"'{name}' is waiting for it, directly or through other models. Break the "
                "cycle, or raise the count in instance_group",
            )
        self._queue.add(job)
        if isinstance(waiter, Batch):
            waiter.awaited.add(job)

    def _unservable(self, job: Job) -> InferenceError | None:
        lanes = self.lanes_for(job)
        if not all(lane.broken for lane in lanes):
            return None
        return InferenceError(Code.UNAVAILABLE, f"model '{self.spec.name}' {lanes[0].broken}")

    def _pass_on(self, job: Job, response: Response) -> None:
        deliver = job.deliver
        if response.final:
            self._end(job)
        if deliver:
            deliver(response)

    def _end(self, job: Job) -> None:
        job.deliver = None
        if job not in self._open:
            return
        self._open.remove(job)
        self._open_bytes -= job.nbytes
        self._record(job)
        request = job.request
        if isinstance(request.waiter, Batch):
            request.waiter.awaited.discard(job)
        self._queue.remove(job)
        request.inputs = []  # frees their buffers, whoever still holds the job
        if self._ordering:
            self._ordering.leave(job)
        if self._drained:
            self._drained.set()

    def _record(self, job: Job) -> None:
        statistics = self.statistics
        if job.failure or job.times is None:
            statistics.failed(job.arrived, job.failure or Failure.OTHER)
            return
        began, input_seconds, infer_seconds, output_seconds = job.times
        statistics.succeeded(job.arrived, job.rows)
        statistics.queue_seconds += began - job.arrived
        statistics.compute.add(input_seconds, infer_seconds, output_seconds)
        if spent := job.request.spent:
            spent.add(input_seconds, infer_seconds, output_seconds)

    def _wake(self) -> None:
        self._wakeup = None
        self.dispatch()

    def _on_held(self) -> None:
        self._pace.on_timeout(time.monotonic())
        self.dispatch()

    def _on_timer(self) -> None:
        self._timer = None
        self.dispatch()

    def _dispatch_one(self) -> bool:
        lanes: Iterable[Lane] = self._lanes
        if self._overlaps:  # an idle lane before one that only has room
            lanes = sorted(lanes, key=lambda lane: len(lane.batches))
        for lane in lanes:
            if not (lane.up and self._has_room(lane)):
                continue
            if jobs := (self._again and self._take_again(lane)) or self._queue.take_for(lane):
                if len(self._lanes) > 1:  # the lane that has rested longest goes first
                    self._lanes.remove(lane)
                    self._lanes.append(lane)
                if self._ordering:
                    self._ordering.enter(job for job in jobs if job in self._open)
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
            and sent * (lane.batches[-1].jobs[0].nbytes + self._answer_bytes)
            < _MAX_BYTES_SENT_AHEAD
        )

    def _take_again(self, lane: Lane) -> list[Job]:
        for batch in list(self._again):
            jobs = [job for job in batch if job in self._open]
            if all(lane in self.lanes_for(job) for job in jobs):
                self._again.remove(batch)
                if jobs:
                    return jobs
        return []
