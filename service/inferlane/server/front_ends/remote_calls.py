"""A front end's requests, from their submission to the scheduler to their last response."""

import itertools
import pickle

from inferlane.core.errors import Code, Refusal
from inferlane.core.origin import Origin
from inferlane.core.request import Deliver, Pauser, Request, Response
from inferlane.core.window import RESPONSE_OVERHEAD
from inferlane.ipc.front_end_messages import CloseOrigin, Pause, Refuse, Respond, Submit
from inferlane.ipc.messages import Cancel, read_error
from inferlane.server.api.inference import ShmOutput
from inferlane.server.front_ends.link import Link
from inferlane.server.observability.observing import noted_headers
from inferlane.server.scheduling.admission import queue_is_full


class RemoteCall:
    """Implements `Call`."""

    __slots__ = ("_calls", "_id", "_is_paused")

    def __init__(self, calls: "RemoteCalls", call_id: int) -> None:
        self._calls = calls
        self._id = call_id
        self._is_paused = False

    def cancel(self) -> None:
        self._calls.cancel(self._id)

    def set_paused(self, by: Pauser | None) -> None:
        if self._is_paused != (by is not None):
            self._is_paused = by is not None
            self._calls.set_paused(self._id, self._is_paused)


class RemoteCalls:
    def __init__(self, link: Link, max_bytes: int, *, are_observed: bool) -> None:
        self._max_bytes = max_bytes  # of requests that the scheduler has yet to see
        self.are_observed = are_observed
        self._link = link
        self._ids = itertools.count(1)
        self._open: dict[int, Deliver] = {}
        link.handlers |= {Respond: self._on_respond, Refuse: self._on_refuse}

    def submit(self, model_id: int, request: Request, deliver: Deliver) -> RemoteCall:
        """Raises InferenceError."""
        link = self._link
        if link.window.nbytes >= self._max_bytes:
            raise queue_is_full(f"{link.window.nbytes} bytes of requests wait for the scheduler")
        call_id, cost = next(self._ids), RESPONSE_OVERHEAD + request.nbytes
        inputs = link.payloads.pack(request.inputs)
        request.inputs = []  # so that the scheduler's release frees their buffers
        extensions = pickle.dumps(request.extensions) if request.extensions else None
        noted = {k.lower(): v for k, v in noted_headers().items()} if self.are_observed else None
        origin = self._number(request.origin) if request.origin else 0
        fields = (request.header[:], inputs, cost, request.accepted, extensions, noted, origin)
        link.channel.send(Submit(call_id, model_id, *fields))
        link.window.fill(cost)
        self._open[call_id] = deliver
        return RemoteCall(self, call_id)

    def cancel(self, call_id: int) -> None:
        if self._open.pop(call_id, None):
            self._link.channel.send(Cancel(call_id))

    def set_paused(self, call_id: int, paused: bool) -> None:
        if call_id in self._open:
            self._link.channel.send(Pause(call_id, paused))

    def _number(self, origin: Origin) -> int:
        """Python can reuse an `id` only after `CloseOrigin` is sent, so two streams never mix."""
        message = CloseOrigin(id(origin))
        origin.at_close(self, lambda: self._link.channel.send(message))
        return message.origin

    def _on_respond(self, message: Respond) -> None:
        call_id, packed, parameters, error, final, cost, written, version = message
        # Even for a cancelled call, so that its buffers are released.
        outputs = None if packed is None else self._link.payloads.unpack(packed)
        if written and outputs:
            for tensor in outputs:
                if tensor.name in written:
                    tensor.data = ShmOutput(written[tensor.name])
        if deliver := self._open.pop(call_id, None) if final else self._open.get(call_id):
            deliver(Response(outputs, parameters, read_error(error), final, version))
        self._link.take(cost)

    def _on_refuse(self, message: Refuse) -> None:
        if deliver := self._open.pop(message.call_id, None):
            code, text = message.error
            deliver(Response(error=Refusal(Code(code), text)))
