"""The queue of a stateful model: each sequence holds a slot of one instance, and runs in order."""

import asyncio
import functools
import heapq
import time
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from inferlane.core.errors import Code, InferenceError, invalid
from inferlane.core.origin import Origin
from inferlane.core.request import SEQUENCE_END, SEQUENCE_START, Pauser, Request, Response, Tensor
from inferlane.core.spec import ModelSpec
from inferlane.core.statistics import Failure
from inferlane.server.scheduling.executor import Batch, Executor
from inferlane.server.scheduling.job import Job
from inferlane.server.scheduling.queues.base import Queue, Waker
from inferlane.server.scheduling.queues.sequence_batches import SequenceBatcher
from inferlane.server.scheduling.queues.sequence_inputs import SequenceInputs

_Id: TypeAlias = int | str

_MAX_REMEMBERED_ENDINGS = 4096
_MAX_ID_LENGTH = 1024
_MAX_OWN_ID = (1 << 31) - 1  # so that any CORRID control holds it

_CANCELLED = "one of its requests was cancelled"
_NOT_RUN = "one of its requests could not be run"
_DIED = "its instance died, and its state with it"
_TIMED_OUT = "no slot came free within the timeout of one of its requests"
_DISCONNECTED = "the stream that started it has ended"

_CAUSES = {Failure.CANCELED: _CANCELLED, Failure.REJECTED: _TIMED_OUT}
# What a model's `on_sequence_abort` is told. It is "error" for any other cause.
_REASONS = {_CANCELLED: "cancel", _DISCONNECTED: "disconnect"}


class _Sequence:
    """All that is accepted under one id. A START may follow an END that has not yet run."""

    def __init__(self, sequence_id: _Id) -> None:
        self.id = sequence_id
        self.waiting: deque[Job] = deque()
        self.running: Job | None = None
        self.streaming: set[Job] = set()  # run since the last START, and still open
        self.given: list[Tensor] = []  # its inputs as they came, in case it is rescheduled
        self.accepting = True  # it takes a request without START
        self.begun = False  # the model holds state of it
        self.awaits_end = False  # the model has run some of it, and must hear if no END comes
        self.abort_reason = ""  # the first, since a disconnect also cancels
        self.origin: Origin | None = None  # the stream with which it ends
        self.slots: _Slots | None = None
        self.slot = 0
        self.state: dict[str, Tensor] = {}
        self.next_state: dict[str, Tensor] = {}  # counts only if the running request succeeds
        self.idle: asyncio.TimerHandle | None = None

    def stop_running(self, job: Job) -> None:
        if not job.failure:
            self.state |= self.next_state
        self.running, self.given, self.next_state = None, [], {}

    def abort_in_model(self, default_reason: str) -> None:
        if self.awaits_end and self.slots:
            self.slots.executor.abort_sequence(self.id, self.abort_reason or default_reason)
            self.awaits_end, self.abort_reason = False, ""

    def untie(self) -> None:
        if self.origin:
            self.origin.forget(self)
            self.origin = None


class _Slots:
    """The slots of one instance."""

    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self.taken: dict[int, _Sequence] = {}
        self.freed: list[int] = []  # a heap, since low slots make for short batches
        self.ready: dict[_Sequence, None] = {}


class SequenceQueue(Queue):
    def __init__(self, spec: ModelSpec, executors: Sequence[Executor], waker: Waker) -> None:
        assert spec.sequences
        self._spec = spec
        self._policy = spec.sequences
        self._waker = waker
        self._inputs = SequenceInputs(spec, spec.sequences)
        self._batcher = SequenceBatcher(spec, self._inputs)
        self._slots = {executor: _Slots(executor) for executor in executors}
        self._sequences: dict[_Id, _Sequence] = {}
        self._backlog: OrderedDict[_Sequence, None] = OrderedDict()
        self._waiting: dict[Job, _Sequence] = {}
        self._running: dict[Job, _Sequence] = {}
        self._endings: OrderedDict[_Id, str] = OrderedDict()  # those that no client asked for
        self._hidden: dict[Job, tuple[str, ...]] = {}  # state that the caller did not ask for
        self._emptied = asyncio.Event()
        self._own_id = 0
        self._closing = False

    def __len__(self) -> int:
        return len(self._waiting)

    def __iter__(self) -> Iterator[Job]:
        return iter(self._waiting)

    @property
    def has_sequences(self) -> bool:
        return bool(self._sequences)

    def add(self, job: Job) -> None:
        if self._policy.iterative and not job.request.header.correlation_id:
            job.request.amend(correlation_id=self._unused_id(), flags=SEQUENCE_START)
        self._check(job)
        if self._policy.states:
            self._hidden[job] = self._inputs.ask_for_state(job.request)
        header = job.request.header
        if (sequence := self._sequences.get(header.correlation_id)) is None:
            sequence = self._sequences[header.correlation_id] = _Sequence(header.correlation_id)
            self._endings.pop(sequence.id, None)
        sequence.accepting = not (header.flags & SEQUENCE_END or self._policy.iterative)
        sequence.waiting.append(job)
        self._waiting[job] = sequence
        job.at_end(functools.partial(self._on_end, sequence))
        if header.flags & SEQUENCE_START and not sequence.awaits_end:
            sequence.abort_reason = ""
        if header.flags & SEQUENCE_START and self._policy.ends_with_stream:
            self._tie(sequence, job.request.origin)
        self._review(sequence)
        if seconds := header.timeout_us / 1e6:
            timer = asyncio.get_running_loop().call_later(seconds, self._time_out, job)
            job.at_end(lambda _: timer.cancel())

    def take_for(self, executor: Executor) -> list[Job]:
        slots = self._slots[executor]
        heads = {
            s.waiting[0]: s.slot
            for s in slots.ready
            if s.waiting[0].flow.paused_by is not Pauser.CLIENT
        }
        now = time.monotonic()
        jobs, due = self._batcher.choose(heads, now)
        if due > now:
            self._waker.dispatch_soon(due - now)
            return []
        for job in jobs:
            sequence = self._running[job] = self._waiting.pop(job)
            del slots.ready[sequence]
            sequence.running, sequence.begun = sequence.waiting.popleft(), True
            request = job.request
            if request.header.flags & SEQUENCE_START:
                sequence.abort_in_model("restart")
                sequence.state = self._inputs.initial_state()
                sequence.streaming.clear()
            sequence.awaits_end = not request.header.flags & SEQUENCE_END
            sequence.given = request.inputs
            self._inputs.complete(request, sequence.state)
        return self._batcher.arrange(jobs, heads)

    def executors_for(self, job: Job) -> Sequence[Executor]:
        sequence = self._sequences.get(job.request.header.correlation_id)
        return [sequence.slots.executor] if sequence and sequence.slots else list(self._slots)

    def on_response(self, job: Job, response: Response) -> None:
        if self._policy.states and response.outputs:
            state = self._inputs.next_state(response.outputs)
            if sequence := self._running.get(job):
                sequence.next_state |= state
            hidden = self._hidden.get(job, ())
            response.outputs = [t for t in response.outputs if t.name not in hidden]

    def on_batch_done(self, batch: Batch) -> None:
        for job in batch.jobs:
            if (sequence := self._running.get(job)) is None:
                continue
            if job in batch.rescheduled:
                self._waiting[job] = self._running.pop(job)
                job.request.inputs = sequence.given
                job.request.amend(flags=0)
                job.requeue()
                sequence.stop_running(job)
                sequence.waiting.appendleft(job)
                self._review(sequence)
            elif not self._policy.states:  # it may answer later, but the next need not wait
                sequence.streaming.add(job)
                self._finish(job)

    def on_instance_change(self) -> None:
        for slots in self._slots.values():
            for sequence in [] if slots.executor.instance.is_up else list(slots.taken.values()):
                if sequence.begun:
                    self._break_off(sequence, 0, _DIED)
                else:
                    self._review(sequence)
        self._assign_slots()

    def continues(self, request: Request) -> bool:
        sequence = self._sequences.get(request.header.correlation_id)
        if sequence and sequence.accepting and request.header.flags & SEQUENCE_START:
            sequence.accepting = False  # it starts afresh in the successor
            sequence.abort_reason = "restart"
            self._review(sequence)
        return bool(sequence and sequence.accepting)

    def begin_closing(self) -> None:
        self._closing = True
        self._assign_slots()
        self._waker.dispatch_soon()

    def close(self) -> None:
        for sequence in list(self._sequences.values()):
            sequence.accepting = False
            self._review(sequence)

    async def sequences_ended(self) -> None:
        while self._sequences:
            self._emptied.clear()
            await self._emptied.wait()

    def _tie(self, sequence: _Sequence, origin: Origin | None) -> None:
        """Only its last START counts, so that a caller may come back on a new stream."""

        def on_close() -> None:
            if sequence.accepting:  # what other callers have sent for it still runs
                self._break_off(sequence, len(sequence.waiting), _DISCONNECTED)

        sequence.untie()
        if origin and not origin.is_closed:  # if it is, this request is about to be cancelled
            sequence.origin = origin
            origin.at_close(sequence, on_close)

    def _unused_id(self) -> int:
        while True:
            self._own_id = self._own_id % _MAX_OWN_ID + 1
            if self._own_id not in self._sequences:
                return self._own_id

    def _check(self, job: Job) -> None:
        request, name = job.request, self._spec.name
        sequence_id = request.header.correlation_id
        if job.rows != 1:
            raise invalid(
                f"inference request to model '{name}' must specify batch-size 1 due to "
                f"requirements of sequence batcher, got {job.rows}"
            )
        if not sequence_id:
            raise invalid(
                f"inference request to model '{name}' must specify a non-zero or non-empty "
                "correlation ID; set the parameter sequence_id"
            )
        if isinstance(sequence_id, str) and len(sequence_id) > _MAX_ID_LENGTH:
            raise invalid(f"a sequence_id has at most {_MAX_ID_LENGTH} characters")
        self._inputs.check(request)
        sequence = self._sequences.get(sequence_id)
        if not (request.header.flags & SEQUENCE_START or (sequence and sequence.accepting)):
            cause = self._endings.get(sequence_id)
            raise invalid(
                f"inference request for sequence {sequence_id} to model '{name}' must specify the "
                "START flag on the first request of the sequence"
                + (f"; it was ended because {cause}" if cause else "")
            )

    def _on_end(self, sequence: _Sequence, job: Job) -> None:
        """A request that was cancelled, or may not have run, ends its sequence."""
        self._hidden.pop(job, None)
        if self._waiting.pop(job, None):
            position = sequence.waiting.index(job)
            del sequence.waiting[position]
            self._break_off(sequence, position, _CAUSES.get(job.failure or Failure.OTHER, _NOT_RUN))
        elif job in self._running or job in sequence.streaming:
            sequence.streaming.discard(job)
            if job.cancelled:
                self._break_off(sequence, 0, _CANCELLED)
            elif job.failure is Failure.OTHER:  # the server failed it, and not the model
                is_up = sequence.slots and sequence.slots.executor.instance.is_up
                self._break_off(sequence, 0, _NOT_RUN if is_up else _DIED)
            self._finish(job)

    def _finish(self, job: Job) -> None:
        """The sequence's next request may run."""
        if (sequence := self._running.pop(job, None)) is None:
            return
        sequence.stop_running(job)
        if job.request.header.flags & SEQUENCE_END or self._policy.iterative:
            sequence.begun = False
            sequence.awaits_end &= job.cancelled  # the model ends an iterative one itself
            self._free_slot(sequence)  # a START under the same id takes its turn in the backlog
        self._review(sequence)

    def _break_off(self, sequence: _Sequence, position: int, cause: str) -> None:
        """End the sequence at this place in its queue, failing what follows up to a START."""
        waiting, lost = sequence.waiting, []
        sequence.abort_reason = sequence.abort_reason or _REASONS.get(cause, "error")
        while (
            position < len(waiting) and not waiting[position].request.header.flags & SEQUENCE_START
        ):
            lost.append(waiting[position])
            del self._waiting[waiting[position]], waiting[position]
        if position == len(waiting) and sequence.accepting:
            sequence.accepting = False
            self._remember(sequence, cause)
        if not position and sequence.running is None:
            sequence.begun = False
            self._free_slot(sequence)
        self._review(sequence)
        for job in lost:
            # Not at once: the request that caused this is answered first.
            asyncio.get_running_loop().call_soon(job.fail, *self._failure(sequence, cause))

    def _failure(self, sequence: _Sequence, cause: str) -> tuple[InferenceError, Failure]:
        text = f"sequence {sequence.id} to model '{self._spec.name}' was ended because {cause}"
        if cause is _CANCELLED:
            return InferenceError(Code.CANCELLED, text), Failure.CANCELED
        if cause is _TIMED_OUT:
            text = f"timeout of the corresponding sequence has been expired: {text}"
            return InferenceError(Code.UNAVAILABLE, text), Failure.REJECTED
        return InferenceError(Code.INTERNAL, text), Failure.OTHER

    def _time_out(self, job: Job) -> None:
        """A timeout bounds only the wait for a slot, and takes the sequence from its START on."""
        sequence = self._waiting.get(job)
        if sequence is None or sequence.slots:
            return
        so_far = list(sequence.waiting)[: sequence.waiting.index(job) + 1]
        starts = [each for each in so_far if each.request.header.flags & SEQUENCE_START]
        (starts or so_far[:1])[-1].fail(*self._failure(sequence, _TIMED_OUT))

    def _review(self, sequence: _Sequence) -> None:
        """Put the sequence where its state says: ready, in the backlog, idle or gone."""
        if sequence.idle:
            sequence.idle.cancel()
            sequence.idle = None
        if sequence.running:
            return
        if sequence.slots and not sequence.slots.executor.instance.is_up and not sequence.begun:
            self._free_slot(sequence)
        if sequence.waiting and sequence.slots:
            sequence.slots.ready[sequence] = None
        elif sequence.waiting:
            self._backlog[sequence] = None
        elif sequence.accepting:
            loop = asyncio.get_running_loop()
            sequence.idle = loop.call_later(self._policy.max_idle, self._expire, sequence)
        else:
            self._drop(sequence)
        self._assign_slots()
        self._waker.dispatch_soon()

    def _expire(self, sequence: _Sequence) -> None:
        sequence.accepting, sequence.abort_reason = False, "idle"
        idle = f"{self._policy.max_idle:g} s"
        self._remember(sequence, f"it was idle for {idle} (max_sequence_idle_microseconds)")
        self._review(sequence)

    def _remember(self, sequence: _Sequence, cause: str) -> None:
        self._endings[sequence.id] = cause
        if len(self._endings) > _MAX_REMEMBERED_ENDINGS:
            self._endings.popitem(last=False)

    def _assign_slots(self) -> None:
        while self._backlog:
            up = (slots for slots in self._slots.values() if slots.executor.instance.is_up)
            slots = min(up, key=lambda slots: len(slots.taken), default=None)
            if slots is None or len(slots.taken) >= self._policy.slots:
                if self._closing and self._drop_an_idle_sequence():
                    continue
                return
            sequence, _ = self._backlog.popitem(last=False)
            sequence.slot = heapq.heappop(slots.freed) if slots.freed else len(slots.taken)
            sequence.slots = slots
            slots.taken[sequence.slot] = sequence
            slots.ready[sequence] = None

    def _drop_an_idle_sequence(self) -> bool:
        for sequence in self._sequences.values():
            if sequence.idle:
                sequence.idle.cancel()
                self._remember(sequence, "the server is stopping")
                self._drop(sequence)
                return True
        return False

    def _drop(self, sequence: _Sequence) -> None:
        self._free_slot(sequence)
        sequence.untie()
        self._backlog.pop(sequence, None)
        self._sequences.pop(sequence.id, None)
        if not self._sequences:
            self._emptied.set()
            self._waker.on_sequences_ended()

    def _free_slot(self, sequence: _Sequence) -> None:
        sequence.abort_in_model("unload")
        if slots := sequence.slots:
            sequence.slots, sequence.state = None, {}
            sequence.streaming.clear()
            del slots.taken[sequence.slot]
            slots.ready.pop(sequence, None)
            heapq.heappush(slots.freed, sequence.slot)
