"""One request inside a worker, from its arrival to its last response."""

import logging
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from queue import SimpleQueue
from time import monotonic, sleep

from inferlane.core import strings
from inferlane.core.arrays import Array, HostArray
from inferlane.core.errors import Code, InferenceError, describe, invalid
from inferlane.core.padding import Padding
from inferlane.core.request import Parameter, RequestHeader, TensorParameters
from inferlane.core.values import sendable_parameters
from inferlane.core.window import Window
from inferlane.ipc.messages import (
    WINDOW_BYTES,
    Reply,
    Reschedule,
    WireHeader,
    WireTensor,
    window_cost,
    wire_error,
)
from inferlane.worker.connection import Connection
from inferlane.worker.direct.callee import ServedLink
from inferlane.worker.runtimes.base import NamedArrays
from inferlane.worker.services import LaneServices
from inferlane.worker.streams import OutputStreams
from inferlane.worker.tensors import Remote

CANCELLED = InferenceError(Code.CANCELLED, "the request was cancelled before it ran")

_BATCH_LOST = InferenceError(Code.UNAVAILABLE, "another request of its batch has lost an input")
_GIVE_WAY_SECONDS = 5e-5


@dataclass(slots=True)
class TaskContext:
    """What the tasks of one lane share."""

    connection: Connection
    services: LaneServices
    open_tasks: "dict[int, RequestTask]"
    declared_outputs: frozenset[str] = frozenset()
    picks_outputs: bool = False  # the runtime sends only the requested outputs
    reuses_outputs: bool = True
    padding: Padding | None = None
    streams: OutputStreams = field(init=False)

    def __post_init__(self) -> None:
        self.streams = self.connection.tensors.streams_of(self.services.lane_id)

    def wanted(self, outputs: NamedArrays, requested: tuple[str, ...]) -> NamedArrays:
        if self.picks_outputs:
            return outputs
        wanted = []
        for output in outputs:
            if output[0] in requested:
                wanted.append(output)
            elif output[0] not in self.declared_outputs:
                self.services.warn_once(
                    f"output '{output[0]}' is not in the model's config, so it is never sent"
                )
        return wanted


class _Stream:
    """The worker's end of the window for one request's responses."""

    __slots__ = ("credits", "window")

    def __init__(self) -> None:
        self.window = Window(WINDOW_BYTES)
        self.credits: SimpleQueue[int] = SimpleQueue()


class RequestTask:
    __slots__ = (
        "_cancelled",
        "_context",
        "_link",
        "_lock",
        "_on_cancel",
        "_output_seconds",
        "_sent",
        "_stream",
        "_suspended",
        "arrived",
        "began",
        "call_id",
        "call_ids",
        "ended",
        "has_plain_inputs",
        "header",
        "input_parameters",
        "inputs",
        "placed",
        "refusal",
        "remote",
        "saved_state",
    )

    def __init__(
        self, call_id: int, arrived: float, context: TaskContext, link: ServedLink | None = None
    ) -> None:
        self.call_id = call_id
        self.call_ids = [call_id]
        self.arrived = arrived
        self.inputs: NamedArrays = []
        self.remote: tuple[tuple[int, str, Remote], ...] = ()  # to fetch, with their places
        self.input_parameters: dict[str, TensorParameters] = {}
        self.refusal: InferenceError | None = None
        self.ended = False
        self.saved_state: object = None
        self.began = self.placed = self._output_seconds = 0.0
        self._context = context
        self._link = link  # if the request came straight from its caller's worker
        self._cancelled = False
        self._on_cancel: Callable[[], object] | None = None
        self._lock = threading.Lock()
        self._sent = 0
        self._stream: _Stream | None = None  # from its first response that is not final

    def receive(self, header: WireHeader, inputs: list[WireTensor]) -> None:
        self.header = tuple.__new__(RequestHeader, header)
        self._suspended = False  # it waits for the server to submit it again
        self.has_plain_inputs = True  # all are in host memory that nobody else refers to
        for index, tensor in enumerate(inputs):
            if tensor[5]:
                self.input_parameters[tensor[0]] = tensor[5]
            try:
                array = self._context.connection.tensors.claim(tensor)
                if type(array) is not HostArray or array.shared:
                    self.has_plain_inputs = False
                if isinstance(array, Remote):
                    self.remote += ((index, tensor[0], array),)
                else:
                    self.inputs.append((tensor[0], array))
            except ValueError as cause:
                count = math.prod(tensor[2])
                self.refusal = invalid(strings.count_mismatch(tensor[0], count, cause))
            except (MemoryError, OSError) as cause:
                message = f"cannot read input '{tensor[0]}': {describe(cause)}"
                self.refusal = InferenceError(Code.UNAVAILABLE, message)
        inputs.clear()

    def fetch_inputs(self) -> None:
        """Wait for the inputs that are in other processes. One that is lost sets `refusal`."""
        remote, self.remote = self.remote, ()
        try:
            for index, name, tensor in remote:
                self.inputs.insert(
                    index, (name, self._context.connection.calls.fetch(name, tensor))
                )
        except InferenceError as error:
            self.refusal = error.with_traceback(None)

    def place_inputs(self, place: Callable[[Sequence[Array]], Array]) -> None:
        self.inputs = [(name, place((array,))) for name, array in self.inputs]

    def take_inputs(self) -> NamedArrays:
        inputs, self.inputs = self.inputs, []
        return inputs

    def is_cancelled(self) -> bool:
        return self._cancelled

    def cancel(self) -> None:
        self._cancelled = True
        self.credit(0)  # wakes a sender that waits for the consumer
        if callback := self._on_cancel:
            callback()
        if self._suspended:  # the server will not submit it again
            self.abandon(CANCELLED)

    def on_cancel(self, callback: Callable[[], object]) -> None:
        self._on_cancel = callback
        if self._cancelled:
            callback()

    def has_room(self) -> bool:
        if (stream := self._stream) is None:
            return True
        while not stream.credits.empty():
            stream.window.drain(stream.credits.get())
        return stream.window.is_open

    def reschedule(self, saved_state: object) -> None:
        self._suspended = True
        # A request with no correlation id only pads an idle slot, so it has no queue to return to.
        if self._cancelled or not self.header.correlation_id:
            self.respond(None, flush=False)
        with self._lock:
            if not self.ended:
                self.saved_state = saved_state
                self._context.connection.outbox.post(
                    Reschedule(self._context.services.lane_id, self.call_id)
                )

    def credit(self, cost: int) -> None:
        if stream := self._stream:
            stream.credits.put(cost)

    def respond(
        self,
        outputs: NamedArrays | None,
        parameters: dict[str, Parameter] | None = None,
        error: InferenceError | None = None,
        *,
        final: bool = True,
        flush: bool = True,
    ) -> None:
        connection = self._context.connection
        if connection.outbox.inherited:
            raise RuntimeError("a forked child cannot send responses; return them to its parent")
        try:
            parameters = sendable_parameters(parameters) if parameters else None
        except TypeError as cause:
            error = error or InferenceError(Code.INTERNAL, f"cannot send the response: {cause}")
            outputs, parameters, final = None, None, True
            self.cancel()  # so that a model that streams stops
        failure = None
        if error:
            failure = wire_error(error)  # it may raise, so it comes before the task ends
            self._context.services.exit_if_device_faulted()
        with self._lock:
            if self.ended:
                return
            if (stream := self._stream) and (outputs is not None or not final):
                while not (stream.window.is_open or self._cancelled):
                    stream.window.drain(connection.inbox.take(stream.credits))
            if self._cancelled and not final:
                return
            tensors = times = None
            answered = monotonic()
            if outputs is not None and not self._cancelled:
                context, header = self._context, self.header
                tensors = connection.tensors.offer(
                    context.wanted(outputs, header.outputs),
                    header.keep,
                    header.export,
                    context.streams,
                    may_change=context.reuses_outputs,
                )
            before = self._output_seconds
            self._output_seconds += monotonic() - answered
            if final:
                began, placed = self.began, self.placed
                times = (began, placed - began, answered - placed - before, self._output_seconds)
                self.end()
            else:
                stream = self._stream = stream or _Stream()
                stream.window.fill(window_cost(tensors))
            lane_id = self._context.services.lane_id
            reply = Reply(self.call_id, tensors, parameters, failure, final, times, lane_id)
            if self._link:
                self._link.send(reply)
            else:
                (connection.outbox.send if flush else connection.outbox.post)(reply)
            self._sent += 1
        if self._sent == 2 and not final:
            # Give up the core once. A model that sends without a pause would otherwise keep the
            # front end from writing the first response.
            sleep(_GIVE_WAY_SECONDS)

    def abandon(self, error: InferenceError) -> None:
        outbox = self._context.connection.outbox
        if self.ended or outbox.inherited:
            return
        self.end()
        if not self._cancelled:
            self._context.services.log(logging.ERROR, error.message, wait=False)
        lane_id = self._context.services.lane_id
        (self._link or outbox).send(
            Reply(self.call_id, None, None, wire_error(error), True, None, lane_id), wait=False
        )

    def end(self) -> None:
        self.ended = True
        self.inputs, self.remote = [], ()
        self.saved_state = self._on_cancel = None
        self._context.open_tasks.pop(self.call_id, None)


def fetch_inputs(tasks: Sequence[RequestTask], has_sequences: bool) -> None:
    """A sequence model may tell requests apart by their place, so its batch fails as a whole."""
    for task in tasks:
        if task.remote and not task.refusal and (has_sequences or not task.is_cancelled()):
            task.fetch_inputs()
            if task.refusal and has_sequences:
                for other in tasks:
                    other.refusal = other.refusal or _BATCH_LOST
