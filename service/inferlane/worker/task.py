"""One request inside a worker, from its arrival to its last response."""

import logging
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from time import monotonic, sleep

from inferlane.core import strings
from inferlane.core.arrays import Array
from inferlane.core.errors import Code, InferenceError, describe, invalid
from inferlane.core.request import Parameter
from inferlane.ipc.messages import WINDOW_BYTES, Reply, Reschedule, Submit, window_cost, wire_error
from inferlane.runtimes.base import NamedArrays
from inferlane.worker.connection import Connection
from inferlane.worker.services import LaneServices

_GIVE_WAY_SECONDS = 5e-5


@dataclass(slots=True)
class TaskContext:
    """What the tasks of one lane share."""

    connection: Connection
    services: LaneServices
    open_tasks: "dict[int, RequestTask]"
    declared_outputs: frozenset[str] = frozenset()
    picks_outputs: bool = False  # the runtime sees to that itself

    def wanted(self, outputs: NamedArrays, requested: tuple[str, ...]) -> NamedArrays:
        if self.picks_outputs:
            return outputs
        wanted = [output for output in outputs if output[0] in requested]
        if len(wanted) != len(outputs):
            for name, _ in outputs:
                if name not in self.declared_outputs:
                    self.services.warn_once(
                        f"output '{name}' is not in the model's config, so it is never sent"
                    )
        return wanted


class RequestTask:
    __slots__ = (
        "_cancelled",
        "_context",
        "_credits",
        "_lock",
        "_on_cancel",
        "_output_seconds",
        "_sent",
        "_unacknowledged",
        "began",
        "call_ids",
        "ended",
        "header",
        "inputs",
        "keepsake",
        "placed",
        "refusal",
    )

    def __init__(self, submit: Submit, context: TaskContext) -> None:
        self.call_ids = [submit.call_id]
        self.inputs: NamedArrays = []
        self.refusal: InferenceError | None = None
        self.ended = False
        self.keepsake: object = None
        self.began = self.placed = self._output_seconds = 0.0
        self._context = context
        self._cancelled = False
        self._on_cancel: Callable[[], object] | None = None
        self._lock = threading.Lock()
        self._unacknowledged = self._sent = 0
        self._credits: SimpleQueue[int] = SimpleQueue()
        self.receive(submit)

    def receive(self, submit: Submit) -> None:
        self.header = submit
        for tensor in submit.inputs:
            try:
                self.inputs.append((tensor[0], self._context.connection.tensors.claim(tensor)))
            except ValueError as cause:
                count = math.prod(tensor[2])
                self.refusal = invalid(strings.count_mismatch(tensor[0], count, cause))
            except (MemoryError, OSError) as cause:
                message = f"cannot read input '{tensor[0]}': {describe(cause)}"
                self.refusal = InferenceError(Code.UNAVAILABLE, message)
        submit.inputs.clear()

    def place_inputs(self, place: Callable[[Sequence[Array]], Array]) -> None:
        self.inputs = [(name, place((array,))) for name, array in self.inputs]

    def take_inputs(self) -> NamedArrays:
        inputs, self.inputs = self.inputs, []
        return inputs

    def is_cancelled(self) -> bool:
        return self._cancelled

    def cancel(self) -> None:
        self._cancelled = True
        self._credits.put(0)  # wakes a sender that waits for the consumer
        if callback := self._on_cancel:
            callback()

    def on_cancel(self, callback: Callable[[], object]) -> None:
        self._on_cancel = callback
        if self._cancelled:
            callback()

    def has_room(self) -> bool:
        while not self._credits.empty():
            self._unacknowledged -= self._credits.get()
        return self._unacknowledged < WINDOW_BYTES

    def reschedule(self, keepsake: object) -> None:
        # One with no id only holds the place of an idle slot, and no queue would take it back.
        if self._cancelled or not self.header.correlation_id:
            self.respond(None, flush=False)
        with self._lock:
            if not self.ended:
                self.keepsake = keepsake
                self._context.connection.outbox.post(Reschedule(self.header.call_id))

    def credit(self, cost: int) -> None:
        self._credits.put(cost)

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
        if connection.outbox.disowned:
            raise RuntimeError("a forked child cannot send responses; return them to its parent")
        if error:
            self._context.services.exit_if_device_faulted()
        with self._lock:
            if self.ended:
                return
            if outputs is not None or not final:
                while self._unacknowledged >= WINDOW_BYTES and not self._cancelled:
                    self._unacknowledged -= connection.inbox.take(self._credits)
            if self._cancelled and not final:
                return
            tensors = times = None
            answered = monotonic()
            if outputs is not None and not self._cancelled:
                wanted = self._context.wanted(outputs, self.header.outputs)
                tensors = connection.tensors.offer(wanted, self.header.keep, id(self._context))
            before = self._output_seconds
            self._output_seconds += monotonic() - answered
            if final:
                began, placed = self.began, self.placed
                times = (began, placed - began, answered - placed - before, self._output_seconds)
                self.end()
            else:
                self._unacknowledged += window_cost(tensors)
            reply = Reply(self.header.call_id, tensors, parameters, wire_error(error), final, times)
            (connection.outbox.send if flush else connection.outbox.post)(reply)
            self._sent += 1
        if self._sent == 2 and not final:
            # A model that sends without a pause keeps the core that its first response needs.
            sleep(_GIVE_WAY_SECONDS)

    def abandon(self, error: InferenceError) -> None:
        outbox = self._context.connection.outbox
        if self.ended or outbox.disowned:
            return
        self.end()
        if not self._cancelled:
            self._context.services.log(logging.ERROR, error.message, wait=False)
        outbox.send(Reply(self.header.call_id, None, None, wire_error(error), True), wait=False)

    def end(self) -> None:
        self.ended = True
        self.inputs = []
        self.keepsake = self._on_cancel = None
        self._context.open_tasks.pop(self.header.call_id, None)
