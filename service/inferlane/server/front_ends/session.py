"""The scheduler's side of one front end's requests."""

import functools
import pickle
from collections.abc import Sequence
from dataclasses import replace

from inferlane.core.errors import Code, InferenceError, printable
from inferlane.core.origin import Origin
from inferlane.core.request import Call, Pauser, Request, RequestHeader, Response, Tensor
from inferlane.ipc.front_end_messages import CloseOrigin, Pause, Refuse, Respond, Submit
from inferlane.ipc.messages import Cancel, wire_error
from inferlane.server.api import inference
from inferlane.server.api.inference import ShmOutput
from inferlane.server.api.interception import intercepted_model
from inferlane.server.api.shared_memory import Regions
from inferlane.server.front_ends.link import Link
from inferlane.server.front_ends.snapshots import Publisher
from inferlane.server.observability.observing import Observer, note_headers


class Session:
    """Submits the front end's requests like any others, and sends their responses back.

    A call is paused while its client is slow, and all are while the front end itself is.
    """

    def __init__(
        self, link: Link, publisher: Publisher, regions: Regions, observer: Observer | None
    ) -> None:
        self.has_served = False
        self._link = link
        self._publisher = publisher
        self._regions = regions
        self._observer = observer
        self._calls: dict[int, Call] = {}
        self._paused: set[int] = set()
        self._origins: dict[int, Origin] = {}
        link.handlers |= {
            Submit: self._on_submit,
            Cancel: self._on_cancel,
            Pause: self._on_pause,
            CloseOrigin: lambda message: self._origins.pop(message.origin).close(),
        }

    def update_pauses(self) -> None:
        for call_id in list(self._calls):
            self._update_pause(call_id)

    def close(self) -> None:
        while self._origins:
            self._origins.popitem()[1].close()
        while self._calls:
            self._calls.popitem()[1].cancel()

    def _on_submit(self, message: Submit) -> None:
        call_id, link = message.call_id, self._link
        link.take(message.cost)
        try:
            self._calls[call_id] = self._submit(message)
        except InferenceError as error:
            link.channel.send(Refuse(call_id, (int(error.code), printable(error.message))))
        if not link.window.is_open:
            self._update_pause(call_id)

    def _submit(self, message: Submit) -> Call:
        call_id, model_id, header, inputs, _, accepted, extensions, noted, origin = message
        request = Request(self._link.payloads.unpack(inputs), tuple.__new__(RequestHeader, header))
        request.accepted = accepted
        if origin:
            request.origin = self._origins.setdefault(origin, Origin())
        if (model := self._publisher.models.get(model_id)) is None:
            problem = "the model was unloaded or reloaded in the middle of this call"
            raise InferenceError(Code.UNAVAILABLE, problem)
        if request.header.correlation_id:
            # A front end with a newer snapshot may have started its sequence on the newer load.
            model = self._publisher.newest_load(model)
        if self._observer and noted is not None:
            note_headers(lambda name: noted.get(name, ""))
            model = intercepted_model(model, self._observer.intercept)
        if extensions is None:
            return model.submit(request, functools.partial(self._respond, call_id, None))
        deliver = functools.partial(self._respond_with_shared_memory, call_id)
        return inference.submit(model, request, pickle.loads(extensions), self._regions, deliver)

    def _respond(self, call_id: int, written: dict[str, int] | None, response: Response) -> None:
        link, outputs, error = self._link, response.outputs, response.error
        try:
            packed = None if outputs is None else link.payloads.pack(outputs)
        except InferenceError as failure:
            packed, error = None, failure.with_traceback(None)
        if response.final:
            self.has_served = True
            self._calls.pop(call_id, None)
            self._paused.discard(call_id)
        parameters = None if response.parameters is None else dict(response.parameters)
        cost, wired, version = response.cost, wire_error(error), response.version
        link.channel.send(
            Respond(call_id, packed, parameters, wired, response.final, cost, written, version)
        )
        link.window.fill(cost)

    def _respond_with_shared_memory(self, call_id: int, response: Response) -> None:
        outputs: Sequence[Tensor] = response.outputs or ()
        written = {t.name: t.nbytes for t in outputs if isinstance(t.data, ShmOutput)}
        if written:
            response.outputs = [replace(t, data=b"") if t.name in written else t for t in outputs]
        self._respond(call_id, written, response)

    def _on_cancel(self, message: Cancel) -> None:
        self._paused.discard(message.call_id)
        if call := self._calls.pop(message.call_id, None):
            call.cancel()

    def _on_pause(self, message: Pause) -> None:
        if message.paused and message.call_id in self._calls:
            self._paused.add(message.call_id)
        else:
            self._paused.discard(message.call_id)
        self._update_pause(message.call_id)

    def _update_pause(self, call_id: int) -> None:
        if call := self._calls.get(call_id):
            may_run = self._link.window.is_open and call_id not in self._paused
            call.set_paused(None if may_run else Pauser.CLIENT)
