"""What a worker asks of the front end: calls to other models (BLS) and questions about them."""

import itertools
import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from inferlane.core.errors import Code, InferenceError
from inferlane.devices.registry import Devices
from inferlane.ipc import messages
from inferlane.ipc.messages import Answer, AskLocal, Cancel, Invoke, Message, Reply, Throttle
from inferlane.runtimes.base import Outgoing, Received
from inferlane.worker.channel import Inbox, Outbox
from inferlane.worker.tensors import Tensors

# Generous, because a caller may read several streams of one callee in any order.
_MAX_UNREAD_BYTES = 64 << 20


class Replies:
    """The responses to one call, from their arrival until the model takes them."""

    def __init__(self, call_id: int, inbox: Inbox, outbox: Outbox) -> None:
        self._id = call_id
        self._inbox = inbox
        self._outbox = outbox
        self._queue: SimpleQueue[tuple[Received, int]] = SimpleQueue()
        self._on_arrival: Callable[[], None] | None = None
        self._lock = threading.Lock()
        self._unread = 0
        self._paused = False

    def take(self) -> Received:
        if self._outbox.disowned:  # reading would steal the parent's messages
            raise RuntimeError("a forked child cannot read the responses to its parent's call")
        received, cost = self._inbox.take(self._queue)
        self._account(-cost)
        return received

    def on_arrival(self, callback: Callable[[], None]) -> None:
        self._inbox.is_needed = True
        self._on_arrival = callback
        if not self._queue.empty():
            callback()

    def cancel(self) -> None:
        self._outbox.send(Cancel(self._id))

    def put(self, received: Received, cost: int) -> None:
        self._account(cost)
        self._queue.put((received, cost))
        if callback := self._on_arrival:
            self._on_arrival = None
            callback()

    def _account(self, cost: int) -> None:
        if not cost:
            return
        with self._lock:
            self._unread += cost
            paused = self._unread > _MAX_UNREAD_BYTES // (2 if self._paused else 1)
            if paused != self._paused:
                self._paused = paused
                self._outbox.send(Throttle(self._id, paused))

    def __del__(self) -> None:
        if self._paused:
            self._outbox.send(Throttle(self._id, False), wait=False)


class Calls:
    def __init__(
        self, inbox: Inbox, outbox: Outbox, tensors: Tensors, devices: Devices, shared: bool
    ) -> None:
        self._inbox = inbox
        self._outbox = outbox
        self._tensors = tensors
        self._devices = devices
        self._shared = shared
        self._ids = itertools.count(1)
        self._open: dict[int, weakref.ref[Replies]] = {}
        self._questions: dict[int, SimpleQueue[Answer]] = {}
        self._local: dict[tuple[str, str], bool] = {}
        self._sent_local: dict[int, Invoke] = {}

    def invoke(self, call: Outgoing, lane_id: int | None) -> Replies:
        inputs = call.inputs
        local = self._shared and self._is_local(call.model, call.version)
        if local:
            # The caller still has its tensors, and either model may write to them.
            inputs = [(name, self._devices.snapshot(array)) for name, array in inputs]
        tensors = self._tensors.offer(inputs, tuple(n for n, _ in inputs) if local else ())
        call_id = next(self._ids)
        replies = Replies(call_id, self._inbox, self._outbox)
        self._open[call_id] = weakref.ref(replies)
        message = Invoke(
            call_id,
            call.model,
            call.version,
            call.request_id,
            tensors,
            call.outputs,
            call.parameters,
            call.correlation_id,
            call.flags,
            call.timeout_us,
            call.streaming,
            lane_id,
            call.parents,
            call.holds_lane,
            local,
        )
        if local:
            self._sent_local[call_id] = message
        self._outbox.send(message)
        return replies

    def ask(self, kind: Callable[..., Message], *fields: object) -> Any:
        """Send a question and wait for its answer. Raises InferenceError if it is refused."""
        question_id = next(self._ids)
        answers = self._questions[question_id] = SimpleQueue()
        self._outbox.send(kind(question_id, *fields))
        _, value, error = self._inbox.take(answers)
        if error is not None:
            raise InferenceError(Code.INTERNAL, error)
        return value

    def on_elsewhere(self, call_id: int) -> None:
        message = self._sent_local.pop(call_id)
        self._local[message.model, message.version] = False
        inputs = [self._tensors.evict(tensor) for tensor in message.inputs]
        self._outbox.send(message._replace(inputs=inputs, local=False))

    def on_reply(self, reply: Reply) -> None:
        replies = (self._open.pop(reply.call_id) if reply.final else self._open[reply.call_id])()
        self._sent_local.pop(reply.call_id, None)
        error = messages.read_error(reply.error)
        outputs = []
        for tensor in reply.outputs or ():
            try:
                outputs.append((tensor[0], self._tensors.claim(tensor)))
            except (ValueError, MemoryError, OSError) as cause:
                error = InferenceError(Code.INTERNAL, f"cannot read '{tensor[0]}': {cause}")
        if replies:
            cost = 0 if reply.final else messages.window_cost(reply.outputs)
            replies.put(Received(outputs, reply.parameters, error, reply.final), cost)

    def on_answer(self, answer: Answer) -> None:
        self._questions.pop(answer.question_id).put(answer)

    def _is_local(self, model: str, version: str) -> bool:
        key = (model, version)
        if key not in self._local and (local := self.ask(AskLocal, model, version)) is not None:
            self._local[key] = local
        return self._local.get(key, False)
