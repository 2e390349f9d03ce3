"""The queue of a stateful model: each sequence holds a slot of one instance, and runs in order."""

import asyncio
import heapq
import time
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from inferlane.core.errors import Code, InferenceError, invalid
from inferlane.core.request import SEQUENCE_END, SEQUENCE_START, Request, Response, Tensor
from inferlane.core.spec import ModelSpec
from inferlane.core.statistics import Failure
from inferlane.pool.job import Batch, Job
from inferlane.pool.lane import Lane
from inferlane.scheduling.queue import Dispatcher
from inferlane.scheduling.sequence_batches import SequenceBatcher
from inferlane.scheduling.sequence_inputs import SequenceInputs

_Id: TypeAlias = int | str

_MAX_REMEMBERED_ENDINGS = 4096
_MAX_ID_LENGTH = 1024
_MAX_OWN_ID = (1 << 31) - 1  # so that any CORRID control holds it

_CANCELLED = "one of its requests was cancelled"
_NOT_RUN = "one of its requests could not be run"
_DIED = "its instance died, and its state with it"
_TIMED_OUT = "no slot came free within the timeout of one of its requests"

_CAUSES = {Failure.CANCELED: _CANCELLED, Failure.REJECTED: _TIMED_OUT}


class _Sequence:
    """All that is accepted under one id. A START may follow an END that has not yet run."""

    def __init__(self, sequence_id: _Id) -> None:
        self.id = sequence_id
        self.waiting: deque[Job] = deque()
        self.running: Job | None = None
        self.given: list[Tensor] = []  # its inputs as they came, in case it is rescheduled
        self.accepting = True  # it takes a request without START
        self.begun = False  # the model holds state of it
        self.seats: _Seats | None = None
        self.slot = 0
        self.state: dict[str, Tensor] = {}
        self.next_state: dict[str, Tensor] = {}  # counts only if the running request succeeds
        self.idle: asyncio.TimerHandle | None = None

    def stop_running(self, job: Job) -> None:
        if not job.failure:
            self.state |= self.next_state
        self.running, self.given, self.next_state = None, [], {}


class _Seats:
    """The slots of one lane."""

    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        self.taken: dict[int, _Sequence] = {}
        self.freed: list[int] = []  # a heap, since low slots make for short batches
        self.ready: dict[_Sequence, None] = {}


class SequenceQueue:
    """Implements `Queue`."""

    def __init__(self, spec: ModelSpec, lanes: Sequence[Lane], dispatcher: Dispatcher) -> None:
        assert spec.sequences
        self._spec = spec
        self._policy = spec.sequences
        self._dispatcher = dispatcher
        self._inputs = SequenceInputs(spec, spec.sequences)
        self._batcher = SequenceBatcher(spec, self._inputs)
        self._seats = {lane: _Seats(lane) for lane in lanes}
        self._sequences: dict[_Id, _Sequence] = {}
        self._backlog: OrderedDict[_Sequence, None] = OrderedDict()
        self._waiting: dict[Job, _Sequence] = {}
        self._running: dict[Job, _Sequence] = {}
        self._endings: OrderedDict[_Id, str] = OrderedDict()  # those that no client asked for
        self._own_id = 0
        self._closing = False

    def __len__(self) -> int:
        return len(self._waiting)

    def __iter__(self) -> Iterator[Job]:
        return iter(self._waiting)

    @property
    def sequences(self) -> int:
        return len(self._sequences)

    def add(self, job: Job) -> None:
        request = job.request
        if self._policy.iterative and not request.correlation_id:
            request.correlation_id, request.flags = self._unused_id(), SEQUENCE_START
        self._check(job)
        sequence = self._sequences.get(request.correlation_id)
        if sequence is None:
            sequence = self._sequences[request.correlation_id] = _Sequence(request.correlation_id)
            self._endings.pop(sequence.id, None)
        sequence.accepting = not (request.flags & SEQUENCE_END or self._policy.iterative)
        sequence.waiting.append(job)
        self._waiting[job] = sequence
        self._review(sequence)
        if request.timeout_us:
            loop = asyncio.get_running_loop()
            job.timer = loop.call_later(request.timeout_us / 1e6, self._time_out, job)

    def remove(self, job: Job) -> None:
        if job.timer:
            job.timer.cancel()
        # Later requests must not run as if one that may not have run had.
        if sequence := self._waiting.pop(job, None):
            position = sequence.waiting.index(job)
            del sequence.waiting[position]
            self._break_off(sequence, position, _CAUSES.get(job.failure or Failure.OTHER, _NOT_RUN))
        elif sequence := self._running.get(job):
            if job.cancelled:
                self._break_off(sequence, 0, _CANCELLED)
            elif job.failure is Failure.OTHER:  # the server failed it, and not the model
                is_up = sequence.seats and sequence.seats.lane.up
                self._break_off(sequence, 0, _NOT_RUN if is_up else _DIED)
            self._finish(job)

    def park(self, job: Job, parked: bool) -> None:
        """`take_for` sees it on the job."""

    def take_for(self, lane: Lane) -> list[Job]:
        seats = self._seats[lane]
        heads = {s.waiting[0]: s.slot for s in seats.ready if not s.waiting[0].is_parked}
        now = time.monotonic()
        jobs, due = self._batcher.choose(heads, now)
        if due > now:
            self._dispatcher.dispatch_soon(due - now)
            return []
        for job in jobs:
            sequence = self._running[job] = self._waiting.pop(job)
            del seats.ready[sequence]
            sequence.running, sequence.begun = sequence.waiting.popleft(), True
            request = job.request
            if request.flags & SEQUENCE_START:
                sequence.state = self._inputs.initial_state()
            sequence.given = request.inputs
            self._inputs.complete(request, sequence.state)
        return self._batcher.arrange(jobs, heads)

    def lanes_for(self, job: Job) -> Sequence[Lane]:
        sequence = self._sequences.get(job.request.correlation_id)
        return [sequence.seats.lane] if sequence and sequence.seats else list(self._seats)

    def on_answer(self, job: Job, response: Response) -> None:
        if self._policy.states and response.outputs:
            state = self._inputs.next_state(response.outputs)
            if sequence := self._running.get(job):
                sequence.next_state |= state
            response.outputs = [t for t in response.outputs if t.name not in job.hidden]

    def on_done(self, batch: Batch) -> None:
        for job in batch.jobs:
            if job.rescheduled and job in self._running:
                sequence = self._waiting[job] = self._running.pop(job)
                job.rescheduled, job.request.flags, job.request.inputs = False, 0, sequence.given
                sequence.stop_running(job)
                sequence.waiting.appendleft(job)
                self._review(sequence)
            elif job in self._running and not self._policy.states:
                self._finish(job)  # it may answer later, but the next request need not wait

    def on_lanes_changed(self) -> None:
        for seats in self._seats.values():
            for sequence in [] if seats.lane.up else list(seats.taken.values()):
                if sequence.begun:
                    self._break_off(sequence, 0, _DIED)
                else:
                    self._review(sequence)
        self._seat_backlog()

    def claims(self, request: Request) -> bool:
        sequence = self._sequences.get(request.correlation_id)
        if sequence and sequence.accepting and request.flags & SEQUENCE_START:
            sequence.accepting = False  # it starts afresh in the successor
            self._review(sequence)
        return bool(sequence and sequence.accepting)

    def begin_closing(self) -> None:
        self._closing = True
        self._seat_backlog()
        self._dispatcher.dispatch_soon()

    def close(self) -> None:
        for sequence in list(self._sequences.values()):
            sequence.accepting = False
            self._review(sequence)

    def _unused_id(self) -> int:
        while True:
            self._own_id = self._own_id % _MAX_OWN_ID + 1
            if self._own_id not in self._sequences:
                return self._own_id

    def _check(self, job: Job) -> None:
        request, name = job.request, self._spec.name
        sequence_id = request.correlation_id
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
        if not (request.flags & SEQUENCE_START or (sequence and sequence.accepting)):
            cause = self._endings.get(sequence_id)
            raise invalid(
                f"inference request for sequence {sequence_id} to model '{name}' must specify the "
                "START flag on the first request of the sequence"
                + (f"; it was ended because {cause}" if cause else "")
            )
        outputs = (state.output for state in self._policy.states)
        job.hidden = tuple(output for output in outputs if output not in request.outputs)
        request.outputs += job.hidden

    def _finish(self, job: Job) -> None:
        """The sequence's next request may run."""
        if (sequence := self._running.pop(job, None)) is None:
            return
        sequence.stop_running(job)
        if job.request.flags & SEQUENCE_END or self._policy.iterative:
            sequence.begun = False
            self._unseat(sequence)  # a START under the same id takes its turn in the backlog
        self._review(sequence)

    def _break_off(self, sequence: _Sequence, position: int, cause: str) -> None:
        """End the sequence at this place in its queue, failing what follows up to a START."""
        waiting, lost = sequence.waiting, []
        while position < len(waiting) and not waiting[position].request.flags & SEQUENCE_START:
            lost.append(waiting[position])
            del self._waiting[waiting[position]], waiting[position]
        if position == len(waiting) and sequence.accepting:
            sequence.accepting = False
            self._remember(sequence, cause)
        if not position and sequence.running is None:
            sequence.begun = False
            self._unseat(sequence)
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
        if sequence is None or sequence.seats:
            return
        so_far = list(sequence.waiting)[: sequence.waiting.index(job) + 1]
        starts = [each for each in so_far if each.request.flags & SEQUENCE_START]
        (starts or so_far[:1])[-1].fail(*self._failure(sequence, _TIMED_OUT))

    def _review(self, sequence: _Sequence) -> None:
        """Put the sequence where its state says: ready, in the backlog, idle or gone."""
        if sequence.idle:
            sequence.idle.cancel()
            sequence.idle = None
        if sequence.running:
            return
        if sequence.seats and not sequence.seats.lane.up and not sequence.begun:
            self._unseat(sequence)
        if sequence.waiting and sequence.seats:
            sequence.seats.ready[sequence] = None
        elif sequence.waiting:
            self._backlog[sequence] = None
        elif sequence.accepting:
            loop = asyncio.get_running_loop()
            sequence.idle = loop.call_later(self._policy.max_idle, self._expire, sequence)
        else:
            self._unseat(sequence)
            self._backlog.pop(sequence, None)
            self._sequences.pop(sequence.id, None)
        self._seat_backlog()
        self._dispatcher.dispatch_soon()

    def _expire(self, sequence: _Sequence) -> None:
        sequence.accepting = False
        idle = f"{self._policy.max_idle:g} s"
        self._remember(sequence, f"it was idle for {idle} (max_sequence_idle_microseconds)")
        self._review(sequence)

    def _remember(self, sequence: _Sequence, cause: str) -> None:
        self._endings[sequence.id] = cause
        if len(self._endings) > _MAX_REMEMBERED_ENDINGS:
            self._endings.popitem(last=False)

    def _seat_backlog(self) -> None:
        while self._backlog:
            up = (seats for seats in self._seats.values() if seats.lane.up)
            seats = min(up, key=lambda seats: len(seats.taken), default=None)
            if seats is None or len(seats.taken) >= self._policy.slots:
                if self._closing and self._drop_an_idle_sequence():
                    continue
                return
            sequence, _ = self._backlog.popitem(last=False)
            sequence.slot = heapq.heappop(seats.freed) if seats.freed else len(seats.taken)
            sequence.seats = seats
            seats.taken[sequence.slot] = sequence
            seats.ready[sequence] = None

    def _drop_an_idle_sequence(self) -> bool:
        for sequence in self._sequences.values():
            if sequence.idle:
                sequence.idle.cancel()
                self._remember(sequence, "the server is stopping")
                self._unseat(sequence)
                del self._sequences[sequence.id]
                return True
        return False

    def _unseat(self, sequence: _Sequence) -> None:
        if seats := sequence.seats:
            sequence.seats, sequence.state = None, {}
            del seats.taken[sequence.slot]
            seats.ready.pop(sequence, None)
            heapq.heappush(seats.freed, sequence.slot)
