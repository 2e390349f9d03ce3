"""What a worker asks of the front end: calls to other models (BLS) and questions about them."""

import itertools
import socket
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from numbers import Integral
from queue import SimpleQueue
from typing import Any, NamedTuple

from inferlane.core.arrays import Array, DeviceArray, HostArray, from_bytes
from inferlane.core.errors import Code, InferenceError, describe, printable
from inferlane.core.request import Parameter
from inferlane.core.tensor_parameters import flat_name
from inferlane.core.window import Window
from inferlane.ipc import messages
from inferlane.ipc.links import HAS_LINKS
from inferlane.ipc.messages import Answer, AskLocal, Cancel, Invoke, Message, Reply, Throttle
from inferlane.worker.channel import Inbox, Outbox
from inferlane.worker.devices.registry import Devices
from inferlane.worker.direct.callee import ServedLink
from inferlane.worker.direct.caller import DirectCaller
from inferlane.worker.runtimes.base import BlsCall, BlsResponses, NamedArrays, Received
from inferlane.worker.tensors import Remote, Tensors, as_small

# Generous, because a caller may read several streams of one callee in any order.
_WINDOW_BYTES = 64 << 20


class _Arrived(NamedTuple):
    """A `Received` whose outputs may still be in another process."""

    outputs: list[tuple[str, Array | Remote]]
    parameters: dict[str, Parameter] | None
    error: InferenceError | None
    final: bool


class Replies:
    """The responses to one call, from their arrival until the model takes them."""

    def __init__(
        self,
        call_id: int,
        inbox: Inbox,
        outbox: Outbox,
        fetch: Callable[[str, Array | Remote], Array],
    ) -> None:
        self.is_cancelled = False
        self._id = call_id
        self._fetch = fetch
        self._inbox = inbox
        self._outbox = outbox
        self._queue: SimpleQueue[tuple[_Arrived, int]] = SimpleQueue()
        self._on_arrival: Callable[[], None] | None = None
        self._lock = threading.Lock()
        self._window = Window(_WINDOW_BYTES)

    def take(self) -> Received:
        if self._outbox.inherited:  # reading would steal the parent's messages
            raise RuntimeError("a forked child cannot read the responses to its parent's call")
        (outputs, parameters, error, final), cost = self._inbox.take(self._queue)
        self._account(self._window.drain, cost)
        try:
            arrays = [(name, self._fetch(name, each)) for name, each in outputs]
        except InferenceError as failure:
            arrays, error = [], failure.with_traceback(None)
        return Received(arrays, parameters, error, final)

    def on_arrival(self, callback: Callable[[], None]) -> None:
        self._inbox.is_needed = True
        self._on_arrival = callback
        if not self._queue.empty():
            callback()

    def cancel(self) -> None:
        self.is_cancelled = True
        self._outbox.send(Cancel(self._id))

    def put(self, received: _Arrived, cost: int) -> None:
        self._account(self._window.fill, cost)
        self._queue.put((received, cost))
        if callback := self._on_arrival:
            self._on_arrival = None
            callback()

    def _account(self, change: Callable[[int], None], cost: int) -> None:
        with self._lock:
            was_open = self._window.is_open
            change(cost)
            if self._window.is_open != was_open:
                self._outbox.send(Throttle(self._id, was_open))

    def __del__(self) -> None:
        if not self._window.is_open:
            self._outbox.send(Throttle(self._id, False), wait=False)


class _Answered:
    """Implements `BlsResponses` for a direct call, which has ended when it returns."""

    __slots__ = ("_received",)

    def __init__(self, received: Received) -> None:
        self._received = received

    def take(self) -> Received:
        return self._received

    def on_arrival(self, callback: Callable[[], None]) -> None:
        callback()

    def cancel(self) -> None:
        pass


class BlsClient:
    def __init__(
        self,
        inbox: Inbox,
        outbox: Outbox,
        tensors: Tensors,
        devices: Devices,
        shared: bool,
        fork_socket: socket.socket | None,
    ) -> None:
        self.served_link: ServedLink | None = None  # while this worker's instance is lent
        self._direct = None
        if fork_socket and HAS_LINKS and not shared:
            self._direct = DirectCaller(outbox, fork_socket, self.ask)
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
        self._gpus: dict[tuple[str, str], int | None] = {}
        self._resender = ThreadPoolExecutor(1, "inferlane resender")  # one, to keep calls in order

    def invoke(self, call: BlsCall, lane_id: int) -> BlsResponses:
        if link := self.served_link:  # the front end must know what this call is made for
            link.hand_over()
        inputs = call.inputs
        local = self._shared and self._is_local(call.model, call.version)
        if local:
            # The caller still has its tensors, and either model may write to them.
            inputs = [(name, self._devices.snapshot(array)) for name, array in inputs]
        keep = tuple(name for name, _ in inputs) if local else ()
        if local or (tensors := as_small(inputs)) is None:
            export = self._exports(call) if self._tensors.has_ipc and not local else ()
            tensors = self._tensors.offer(inputs, keep, export, self._tensors.streams_of(lane_id))
        call_id = next(self._ids)
        outcome = None
        if self._direct and call.blocks and call.holds_lane and call.gpu is None:
            outcome = self._direct.call(call, tensors, lane_id, call_id)
        if isinstance(outcome, Reply):
            outputs: NamedArrays = []
            for name, datatype, shape, data, _, _ in outcome.outputs or ():
                assert type(data) is bytes
                outputs.append((name, HostArray(datatype, from_bytes(datatype, shape, data))))
            return _Answered(Received(outputs, outcome.parameters, None, True))
        replies = Replies(call_id, self._inbox, self._outbox, self.fetch)
        self._open[call_id] = weakref.ref(replies)
        if outcome:
            self._outbox.send(outcome)
            return replies
        message = Invoke(
            call_id,
            call.model,
            call.version,
            call.header[:],
            tensors,
            call.streaming,
            lane_id,
            call.parents,
            call.holds_lane,
            local,
            int(call.gpu) if isinstance(call.gpu, Integral) else None,  # a model may give anything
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

    def fetch(self, name: str, tensor: Array | Remote) -> Array:
        """Wait until the tensor is in this worker. Raises InferenceError."""
        try:
            while isinstance(tensor, Remote):
                if copy := self._tensors.read(tensor):
                    return copy
                payload = self.ask(messages.Fetch, tensor.loan.buffer.token)
                wire = (name, tensor.datatype, tensor.shape, payload, False, ())
                tensor = self._tensors.claim(wire)
            return tensor
        except Exception as error:
            code = Code.INVALID_ARG if isinstance(error, ValueError) else Code.UNAVAILABLE
            cause = error.message if isinstance(error, InferenceError) else describe(error)
        # Outside the `except`, or the error would hold the frames that hold device memory.
        raise InferenceError(code, f"cannot read tensor '{name}': {cause}")

    def on_elsewhere(self, call_id: int) -> None:
        message = self._sent_local.pop(call_id)
        self._local[message.model, message.version] = False
        self._resender.submit(self._resend, message)  # its downloads must not hold up the inbox

    def on_reply(self, reply: Reply) -> None:
        replies = (self._open.pop(reply.call_id) if reply.final else self._open[reply.call_id])()
        self._sent_local.pop(reply.call_id, None)
        error = messages.read_error(reply.error)
        outputs, parameters = [], reply.parameters
        for tensor in reply.outputs or ():
            for key, value in tensor[5]:  # a Python model's tensors have no parameters
                parameters = {**(parameters or {}), flat_name(key, tensor[0]): value}
            try:
                outputs.append((tensor[0], self._tensors.claim(tensor)))
            except (ValueError, MemoryError, OSError) as cause:
                error = InferenceError(Code.INTERNAL, f"cannot read '{tensor[0]}': {cause}")
        if replies:
            cost = 0 if reply.final else messages.window_cost(reply.outputs)
            replies.put(_Arrived(outputs, parameters, error, reply.final), cost)

    def on_answer(self, answer: Answer) -> None:
        self._questions.pop(answer.question_id).put(answer)

    def _resend(self, message: Invoke) -> None:
        call_id, replies = message.call_id, self._open[message.call_id]
        try:
            inputs = self._tensors.evict(message.inputs, self._tensors.streams_of(message.lane_id))
        except Exception as error:
            # Only the inbox may wake the caller, so the front end sends the failure back.
            self._outbox.send(messages.Abort(call_id, printable(describe(error))))
            return
        self._outbox.send(message._replace(inputs=inputs, local=False))
        if (caller := replies()) and caller.is_cancelled:  # the front end did not know the call
            caller.cancel()

    def _exports(self, call: BlsCall) -> tuple[tuple[str, int], ...]:
        """An answer that a reload has made wrong costs only time, since the callee can fetch."""
        names = [name for name, array in call.inputs if isinstance(array, DeviceArray)]
        key = (call.model, call.version)
        if names and key not in self._gpus and (served := self.ask(messages.AskGpu, *key)):
            self._gpus[key] = served[0]
        gpu = self._gpus.get(key)
        return () if gpu is None else tuple((name, gpu) for name in names)

    def _is_local(self, model: str, version: str) -> bool:
        key = (model, version)
        if key not in self._local and (local := self.ask(AskLocal, model, version)) is not None:
            self._local[key] = local
        return self._local.get(key, False)
