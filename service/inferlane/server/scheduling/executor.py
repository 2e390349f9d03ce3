"""Runs batches on one instance, and keeps the table of the requests that its worker holds."""

import asyncio
import time
from collections import deque
from typing import Protocol, assert_never

from inferlane.core.errors import InferenceError
from inferlane.core.request import Response
from inferlane.core.spec import DEFAULT_QUEUE_BYTES
from inferlane.core.statistics import Failure, Usage
from inferlane.core.window import Window
from inferlane.ipc import messages as m
from inferlane.server.pool.instance import Instance
from inferlane.server.scheduling.admission import MAX_REQUESTS
from inferlane.server.scheduling.job import ENDED, QUEUED, Job

# So that one window bounds both the bytes and the number of cancelled requests.
_CANCELLED_OVERHEAD = DEFAULT_QUEUE_BYTES // MAX_REQUESTS


class Batch:
    __slots__ = ("jobs", "rescheduled")

    def __init__(self, jobs: list[Job]) -> None:
        self.jobs = jobs
        self.rescheduled: list[Job] = []  # those that the model wants to be given again


class Owner(Protocol):
    def on_response(self, job: Job, response: Response) -> None: ...

    def on_blocked(self, job: Job) -> None:
        """The job's producer needs credit, and its consumer allows none."""

    def on_batch_done(self, batch: Batch, done: m.Done) -> None: ...

    def on_usage(self, usage: Usage) -> None: ...

    def on_returned(self, jobs: list[Job]) -> None:
        """Run these again as one batch, before all that waits. Even with none, it may have room."""


class Revocable(Protocol):
    """A lease, as the executors at its two ends see it."""

    @property
    def open_bytes(self) -> int | None:
        """The size of the call that is open, if one is."""

    def revoke(self) -> None: ...

    def adopt(self, rows: int, arrived: float) -> None:
        """Revoke it, knowing that this call is open."""


class Executor:
    """Implements `Listener`.

    `jobs` is the only record of what is in flight. A job is in it from when it is sent until the
    worker sends its final response, hands it back or dies, and a death fails exactly these. A job
    that is cancelled ends at once, but stays in the table until the model has let go of it.
    One that the model has rescheduled stays in it too, while it is queued again.
    """

    def __init__(self, instance: Instance, owner: Owner) -> None:
        self.instance = instance
        self.jobs: dict[int, Job] = {}
        self.batches: deque[Batch] = deque()  # sent and not yet done; the first is running
        # On a GPU, one batch uploads while another computes.
        self.overlaps = instance.spec.has_streams(instance.placement)
        # It closes if the model sits on too many cancelled requests, and new ones then wait.
        limit = max(instance.spec.queue.max_bytes, DEFAULT_QUEUE_BYTES)
        self.cancelled = Window(limit, lambda: owner.on_returned([]))
        self.usage = Usage()  # the last that its worker reported
        self.is_lent = False
        self._is_lendable = True
        self._lease: Revocable | None = None  # the last one on this instance
        self._held: dict[Executor, Revocable] = {}  # this instance's leases on others
        self._owner = owner
        self._progressed = 0.0
        self._idle: asyncio.Event | None = None

    @property
    def is_busy(self) -> bool:
        if self.batches or not self.jobs:
            return bool(self.batches)
        return any(job.state is not QUEUED for job in self.jobs.values())

    @property
    def may_be_lent(self) -> bool:
        instance = self.instance
        if self.batches or self.jobs or self.is_lent or not (self._is_lendable and instance.is_up):
            return False
        has_own_worker = not instance.worker.launcher.shared
        return has_own_worker and not instance.has_probe and instance.input_gpu is None

    @property
    def may_hold_lease(self) -> bool:
        """A call for a traced request needs a span. One for a cancelled request must run on."""
        if not self.instance.is_up or self.instance.is_warming_up:
            return False
        return not any(job.request.trace or job.state is ENDED for job in self.jobs.values())

    def direct_call_bytes(self) -> int | None:
        """None unless it is lent and has a call."""
        return self._lease.open_bytes if self._lease and self.is_lent else None

    def lend(self, lease: Revocable, holder: "Executor") -> None:
        self._lease = holder._held[self] = lease
        self.is_lent = True

    def take_back(self, job: Job, holder: "Executor") -> None:
        """The lease has ended, and `job` stands for the call that may be running."""
        del holder._held[self]
        self.is_lent = False
        job.start()
        self.jobs[job.id] = job
        job.at_end(self._cancel_in_worker)
        self.batches.append(Batch([job]))

    def revoke_lease(self) -> None:
        if self._lease:
            self._lease.revoke()

    def stop_lending(self) -> None:
        self._is_lendable = False
        self.revoke_lease()

    def quiet_seconds(self) -> float:
        waits_for_consumer = (
            job.flow.is_blocked and job.state is not ENDED for job in self.jobs.values()
        )
        if not self.is_busy or any(waits_for_consumer):
            return 0.0
        return time.monotonic() - self._progressed

    async def finish_batches(self) -> None:
        self.stop_lending()
        if self.batches:
            self._idle = asyncio.Event()
            await self._idle.wait()

    def run(self, jobs: list[Job]) -> None:
        connection, requests = self.instance.connection, []
        if not (self.batches or self.is_busy):
            self._progressed = time.monotonic()
        for job in jobs:
            job.start()
            if self._held and job.request.trace:
                self._revoke_held()
            try:
                inputs = connection.payloads.pack(job.request.inputs, self.instance.input_gpu)
            except InferenceError as error:
                # Not at once, since its caller may still be inside `submit`.
                asyncio.get_running_loop().call_soon(job.fail, error.with_traceback(None))
                continue
            requests.append((job.id, job.request.header[:], inputs, job.arrived))
            if job.id not in self.jobs:  # a rescheduled one has never left
                self.jobs[job.id] = job
                job.at_end(self._cancel_in_worker)
        self.batches.append(Batch(jobs))
        connection.channel.send(m.Run(self.instance.lane_id, requests))

    def abort_sequence(self, sequence_id: int | str, reason: str) -> None:
        """The model hears of it after the batches that it has been sent, and before the next."""
        if self.instance.is_up:  # or else the sequence's state has died with it
            message = m.AbortSequence(self.instance.lane_id, sequence_id, reason)
            self.instance.connection.channel.send(message)

    def send_credit(self, job: Job) -> None:
        if credit := job.flow.take_credit():
            self._progressed = time.monotonic()
            self.instance.connection.channel.send(m.Credit(job.id, credit))
        elif job.flow.is_blocked and job.state is not ENDED:
            self._owner.on_blocked(job)

    def handle(self, message: m.FromLane) -> None:
        match message:
            case m.Reply():
                self._on_reply(message)
            case m.Done():
                batch = self.batches.popleft()
                # An async model accepts batches even while it is stuck, so that alone is no sign.
                if self.batches or batch.rescheduled:
                    self._progressed = time.monotonic()
                if self._idle and not self.batches:
                    self._idle.set()
                self._owner.on_batch_done(batch, message)
            case m.Retry(_, call_ids):
                self._progressed = time.monotonic()
                self._hand_back([self._remove(self.jobs[i]) for i in call_ids if i in self.jobs])
            case m.Reschedule(_, call_id):
                if job := self.jobs.get(call_id):
                    self.batches[0].rescheduled.append(job)
            case m.ReportUsage(_, fields):
                self._progressed = time.monotonic()
                self.usage = Usage(*fields)
                self._owner.on_usage(self.usage)
            case m.HandOver(_, rows, arrived):
                assert self._lease
                self._lease.adopt(rows, arrived)
            case _:
                assert_never(message)

    def on_lost(self, error: InferenceError) -> None:
        self.revoke_lease()
        self._revoke_held()
        # Unless batches overlap, the worker reports each one done before it begins the next.
        not_begun = [] if self.overlaps else list(self.batches)[1:]
        self.batches.clear()
        self.usage = Usage()
        if self._idle:
            self._idle.set()
        returned = [[self._remove(j) for j in b.jobs if j.id in self.jobs] for b in not_begun]
        for job in [self._remove(job) for job in list(self.jobs.values())]:
            job.blame(Failure.OTHER)
            self._owner.on_response(job, Response(error=error))
        for jobs in reversed(returned or [[]]):
            self._hand_back(jobs)

    def _on_reply(self, reply: m.Reply) -> None:
        call_id, tensors, parameters, error, final, times, _ = reply
        outputs = None if tensors is None else self.instance.connection.payloads.unpack(tensors)
        if (job := self.jobs.get(call_id)) is None:
            return
        self._progressed = time.monotonic()
        if final:
            self._remove(job).note_times(times)
        if job.state is not ENDED:
            failure = m.read_error(error) if error else None
            self._owner.on_response(job, Response(outputs, parameters, failure, final))
        if not final:
            job.flow.receive(m.window_cost(tensors))
            self.send_credit(job)

    def _hand_back(self, jobs: list[Job]) -> None:
        for job in jobs:
            job.requeue()
        self._owner.on_returned([job for job in jobs if job.state is QUEUED])

    def _remove(self, job: Job) -> Job:
        del self.jobs[job.id]
        job.forget(self._cancel_in_worker)
        if job.state is ENDED:
            self.cancelled.drain(job.nbytes + _CANCELLED_OVERHEAD)
        return job

    def _revoke_held(self) -> None:
        for lease in list(self._held.values()):
            lease.revoke()

    def _cancel_in_worker(self, job: Job) -> None:
        self._revoke_held()  # so that a direct call for the job can be cancelled too
        if job.flow.is_blocked:  # its wait for the consumer was no hang
            self._progressed = time.monotonic()
        self.cancelled.fill(job.nbytes + _CANCELLED_OVERHEAD)
        channel = self.instance.connection.channel
        channel.send(m.Cancel(job.id))
        channel.flush()  # the job has ended, so the worker must not begin it later in this turn
