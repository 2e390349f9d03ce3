"""Dispatch: hands a queue's batches to the instances that have room, and their responses on."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from inferlane.core.errors import Code, InferenceError
from inferlane.core.request import Response
from inferlane.core.spec import ModelSpec
from inferlane.core.statistics import Backlog, Statistics, Usage
from inferlane.core.text_models import GENERATE
from inferlane.ipc.messages import Done
from inferlane.server.pool.instance import Instance
from inferlane.server.scheduling.admission import Admission
from inferlane.server.scheduling.executor import Batch, Executor
from inferlane.server.scheduling.job import ENDED, QUEUED, Job
from inferlane.server.scheduling.ordering import Ordering
from inferlane.server.scheduling.queues.base import Queue
from inferlane.server.scheduling.queues.length import LengthQueue
from inferlane.server.scheduling.queues.priority import PriorityQueue
from inferlane.server.scheduling.queues.sequence import SequenceQueue
from inferlane.server.scheduling.stalls import StallBreaker
from inferlane.server.scheduling.validation.outputs import OutputChecker

# A lone instance that does not batch runs its requests in order wherever they wait. If they wait
# in its worker, it never idles while the server is busy.
_MAX_SENT_AHEAD = 32
_MAX_BYTES_SENT_AHEAD = 8 << 20
# One batch uploads while the one before it computes and the one before that downloads.
_OVERLAPPING_BATCHES = 3


class Options(NamedTuple):
    strict_outputs: bool
    stall_seconds: float
    on_change: Callable[[], None]  # an instance has come up, gone down or failed to restart
    # It gets the name of a model that may have just fallen idle.
    on_idle: Callable[[str], None] | None = None


class Dispatcher:
    """Implements `Owner` for each of a model's executors."""

    def __init__(
        self,
        spec: ModelSpec,
        instances: Sequence[Instance],
        statistics: Statistics,
        admission: Admission,
        options: Options,
    ) -> None:
        executors = [Executor(instance, self) for instance in instances]
        kind = SequenceQueue if spec.sequences else LengthQueue if spec.lengths else PriorityQueue
        self.queue: Queue = kind(spec, executors, self)
        self._spec = spec
        self._executors = deque(executors)  # the one that has rested longest is first
        self._statistics = statistics
        self._admission = admission
        self._outputs = OutputChecker(spec, options.strict_outputs)
        self._stalls = StallBreaker(spec.name, admission, options.stall_seconds, self.review_flow)
        self._on_change = options.on_change
        self._on_idle = options.on_idle
        self._ordering = Ordering(self.review_flow) if spec.queue.preserve_ordering else None
        self._returned: deque[list[Job]] = deque()  # batches that run before all that is queued
        self._loop = asyncio.get_running_loop()
        self._wakeup: asyncio.Handle | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = 0.0
        self._any_broken = False
        # The largest of late, or a guess at first. It fades slowly, so that one small response
        # among large ones does not open the way for many more of those.
        self._response_bytes = _MAX_BYTES_SENT_AHEAD // 4
        self._sends_ahead = len(instances) == 1 and spec.batching is None
        self._overlaps = any(executor.overlaps for executor in executors)
        for executor in executors:
            executor.instance.attach(executor, self._on_instance_change)

    def add(self, job: Job) -> None:
        """Raises InferenceError to refuse the job."""
        if self._any_broken and (error := self._unservable(job)):
            raise error
        self.queue.add(job)
        if self._spec.batching:  # so that requests that arrive together leave together
            self.dispatch_soon()
            return
        self.dispatch()
        if self._admission.count == 1 and (executor := self._executor_of(job)):
            executor.instance.connection.channel.flush()  # its worker is idle until then

    def backlog(self) -> Backlog:
        accepted = self._admission.count
        if self._spec.signature.task == GENERATE:  # only an engine knows which of its jobs run
            waiting = max(accepted - sum(each.usage.running for each in self._executors), 0)
        else:
            ahead = (batch.jobs for each in self._executors for batch in list(each.batches)[1:])
            others = (job for jobs in (*self._returned, *ahead) for job in jobs)
            waiting = len(self.queue) + sum(job.state is not ENDED for job in others)
        cache_bytes = sum(each.usage.cache_bytes for each in self._executors)
        direct = [n for each in self._executors if (n := each.direct_call_bytes()) is not None]
        nbytes, running = self._admission.nbytes + sum(direct), accepted - waiting + len(direct)
        return Backlog(waiting, nbytes, running, cache_bytes)

    def executors_needed(self, job: Job) -> Sequence[Executor]:
        """One of these must finish its batch before the job can end.

        There are none if `execute` has returned, and has left the job to a thread of the model.
        """
        if job.state is QUEUED:
            return self.queue.executors_for(job)
        return [e for e in self._executors if any(job in batch.jobs for batch in e.batches)]

    def dispatch(self) -> None:
        while (self.queue or self._returned) and (self._dispatch_one() or self._revoke_leases()):
            pass

    def executor_to_lend(self) -> Executor | None:
        if self.queue or self._returned:
            return None
        return next((executor for executor in self._executors if executor.may_be_lent), None)

    def dispatch_soon(self, seconds: float = 0.0) -> None:
        if not seconds:
            self._wakeup = self._wakeup or self._loop.call_soon(self._on_wakeup)
            return
        due = time.monotonic() + seconds
        if self._timer is None or due < self._timer_due - 0.001:
            if self._timer:
                self._timer.cancel()
            self._timer, self._timer_due = self._loop.call_later(seconds, self._on_timer), due

    def on_sequences_ended(self) -> None:
        if self._on_idle:
            self._on_idle(self._spec.name)

    def review_flow(self, job: Job) -> None:
        """The job has been paused or resumed."""
        if executor := self._executor_of(job):
            executor.send_credit(job)
        if job.state is QUEUED:
            self.dispatch_soon()

    def on_response(self, job: Job, response: Response) -> None:
        if response.outputs is not None:
            rows = None if self._spec.decoupled or not job.has_inputs else job.rows
            self._response_bytes = max(response.cost, self._response_bytes * 3 // 4)
            try:
                self.queue.on_response(job, response)
                self._outputs.check(response.outputs, rows)
            except InferenceError as error:
                response = Response(error=error.with_traceback(None), final=response.final)
        if self._ordering:
            self._ordering.respond(job, response)
        else:
            job.respond(response)

    def on_blocked(self, job: Job) -> None:
        self._stalls.watch(job)

    def on_batch_done(self, batch: Batch, done: Done) -> None:
        rows, output_seconds = 0, 0.0
        for job in batch.jobs:
            rows += 0 if job.times and not job.times[0] else job.rows  # the worker skipped it
            output_seconds += job.times[3] if job.times else 0.0
        if rows:
            infer_seconds = max(done.seconds - done.input_seconds - output_seconds, 0.0)
            self._statistics.executed(rows, done.input_seconds, infer_seconds, output_seconds)
        self.queue.on_batch_done(batch)
        self.dispatch()

    def on_usage(self, usage: Usage) -> None:
        self._statistics.tokens.add(usage)

    def on_returned(self, jobs: list[Job]) -> None:
        if jobs:
            self._returned.appendleft(jobs)
            self._fail_unservable(jobs)
        self.dispatch_soon()

    def _on_instance_change(self) -> None:
        self._any_broken = any(executor.instance.broken for executor in self._executors)
        self._revoke_leases()
        self.queue.on_instance_change()
        self._fail_unservable([*(job for jobs in self._returned for job in jobs), *self.queue])
        self.dispatch()
        self._on_change()

    def _revoke_leases(self) -> bool:
        """All of them, since any may be the idle one. Returns whether there were any."""
        any_lent = False
        for executor in self._executors:
            if executor.is_lent:
                executor.revoke_lease()
                any_lent = True
        return any_lent

    def _fail_unservable(self, jobs: list[Job]) -> None:
        for job in jobs if self._any_broken else ():
            if error := self._unservable(job):
                job.fail(error)

    def _unservable(self, job: Job) -> InferenceError | None:
        causes = [executor.instance.broken for executor in self.queue.executors_for(job)]
        if not all(causes):
            return None
        return InferenceError(Code.UNAVAILABLE, f"model '{self._spec.name}' {causes[0]}")

    def _executor_of(self, job: Job) -> Executor | None:
        for executor in reversed(self._executors):
            if job.id in executor.jobs:
                return executor
        return None

    def _on_wakeup(self) -> None:
        self._wakeup = None
        self.dispatch()

    def _on_timer(self) -> None:
        self._timer = None
        self.dispatch()

    def _dispatch_one(self) -> bool:
        executors: Iterable[Executor] = self._executors
        if self._overlaps:  # an idle one goes before one that only has room
            executors = sorted(executors, key=lambda executor: len(executor.batches))
        elif self._spec.signature.task == GENERATE:  # a full engine would keep the request waiting
            executors = sorted(executors, key=lambda executor: len(executor.jobs))
        for executor in executors:
            if not self._has_room(executor):
                continue
            if jobs := (self._returned and self._take_returned(executor)) or self.queue.take_for(
                executor
            ):
                if len(self._executors) > 1:
                    self._executors.remove(executor)
                    self._executors.append(executor)
                if self._ordering:
                    self._ordering.enter(jobs)
                executor.run(jobs)
                return True
        return False

    def _has_room(self, executor: Executor) -> bool:
        if executor.is_lent or not (executor.instance.is_up and executor.cancelled.is_open):
            return False
        if not (sent := len(executor.batches)):
            return True
        if executor.overlaps:
            return sent < _OVERLAPPING_BATCHES
        each = executor.batches[-1].jobs[0].nbytes + self._response_bytes
        return self._sends_ahead and sent < _MAX_SENT_AHEAD and sent * each < _MAX_BYTES_SENT_AHEAD

    def _take_returned(self, executor: Executor) -> list[Job]:
        for batch in tuple(self._returned):
            jobs = [job for job in batch if job.state is QUEUED]
            if all(executor in self.queue.executors_for(job) for job in jobs):
                self._returned.remove(batch)
                if jobs:
                    return jobs
        return []
