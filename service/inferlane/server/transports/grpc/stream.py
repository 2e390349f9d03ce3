"""`ModelStreamInfer`: many requests and their responses on one call."""

import asyncio
import functools
from collections import deque
from dataclasses import dataclass, field

import grpc

from inferlane.core.errors import Code, InferenceError, Refusal, describe
from inferlane.core.origin import Origin
from inferlane.core.request import SEQUENCE_START, Call, Pauser, Request, Response
from inferlane.core.spec import ModelSpec
from inferlane.core.window import RESPONSE_OVERHEAD, Window
from inferlane.server.api import inference
from inferlane.server.transports.grpc import coalescing, requests, responses, typed_contents
from inferlane.server.transports.grpc.gateway import Gateway
from inferlane.server.transports.grpc.messages import COMPRESSED_STARTS, inflated
from inferlane.server.transports.grpc.poller import Poller
from inferlane.server.transports.grpc.status import Context, abort
from inferlane.server.transports.grpc.waitlist import Waitlist
from inferlane.server.transports.response_queue import CLIENT_WINDOW_BYTES, stalled

# Above either of these no further request is read, and HTTP/2 holds the client back.
_MAX_HELD_BYTES = 64 << 20
_MAX_OPEN_REQUESTS = 4096
_ANSWER_WINDOW_BYTES = 32 << 20

_CLOSING = InferenceError(Code.UNAVAILABLE, "the server is shutting down; open a new stream")


@dataclass(slots=True, eq=False)
class _StreamRequest:
    """One request of the stream. The fields with no default are set when it is submitted."""

    nbytes: int
    id: str = ""
    wants_empty_final: bool = True
    answer: bytes | InferenceError | None = None
    call: Call = field(init=False)
    spec: ModelSpec = field(init=False)
    is_of_sequence: bool = field(init=False)
    wants_typed: bool = field(init=False)


class InferenceStream:
    """Decoupled models' responses are written as they come, and the others' in request order.

    Three windows slow the models down, and a response drains them when it has been written.
    `_streaming` pauses decoupled requests. `_unwritten` keeps all other requests in their queues.
    `_answers` also counts the answers that wait for their turn, so it spares the requests that
    they may be waiting for.
    """

    def __init__(self, gateway: Gateway, poller: Poller, context: Context) -> None:
        self._gateway = gateway
        self._poller = poller
        self._forwarded = gateway.forwarded(context)
        self._context = context
        self._stall_seconds = gateway.port.stall_seconds
        metadata = context.invocation_metadata() or ()
        self._ends_on_error = any(tuple(m) == ("triton_grpc_error", "true") for m in metadata)
        self._open: set[_StreamRequest] = set()
        self._in_order: deque[_StreamRequest] = deque()  # those that are not decoupled
        self._waitlist = Waitlist(gateway.catalog)  # its requests are also in `_in_order`
        self._origin = Origin()
        self._outbox: deque[bytes] = deque()
        self._streaming = Window(CLIENT_WINDOW_BYTES, self._on_streaming_window)
        self._unwritten = Window(_ANSWER_WINDOW_BYTES, self._update_pauses)
        self._answers = Window(_ANSWER_WINDOW_BYTES, self._update_pauses)
        self._request_bytes = 0
        self._written = 0
        self._stall_timer: asyncio.TimerHandle | None = None
        self._reading = True
        self._ending: InferenceError | None = None
        self._writable = asyncio.Event()
        self._room = asyncio.Event()

    async def serve(self) -> None:
        """The one writer: gRPC loses messages if writes overlap."""
        reader = asyncio.create_task(self._read())
        reader.add_done_callback(self._on_reader_done)
        outbox, write, burst = self._outbox, self._context.write, 0
        try:
            while outbox or self._open or self._reading or self._waitlist:
                if outbox:
                    message = outbox.popleft()
                    burst += 1  # the first message of a burst is never held back
                    if len(outbox) >= coalescing.MIN_WAITING:
                        self._poller.pin_to_loop()
                        if burst % coalescing.MAX_SHARING != 1:
                            coalescing.hold_next_message(self._context)
                    await write(message)
                    self._on_written(message)
                    del message
                else:
                    burst = 0
                    self._writable.clear()
                    await self._writable.wait()
        finally:
            reader.cancel()
            self._cancel_all()
        if self._ending:
            await abort(self._context, self._ending)

    def close(self) -> None:
        """Finish what has been accepted, then end."""
        if self._reading:
            self._stop_reading(_CLOSING)

    async def _read(self) -> None:
        may_read = self._gateway.may_read
        while (data := await self._context.read()) is not grpc.aio.EOF:
            if data[:1] in COMPRESSED_STARTS:
                data = await inflated(data, self._gateway.max_inflated_bytes)
            if not self._reading:
                return
            self._accept(data)
            del data
            while self._is_full():
                self._room.clear()
                await self._room.wait()
            while may_read and not may_read.is_set():
                await may_read.wait()

    def _on_reader_done(self, reader: asyncio.Task[None]) -> None:
        error = None if reader.cancelled() else reader.exception()
        if not isinstance(error, InferenceError | None):
            error = InferenceError(Code.INTERNAL, describe(error))
        if self._reading:
            self._stop_reading(error)

    def _stop_reading(self, ending: InferenceError | None) -> None:
        self._reading = False
        self._ending = ending
        self._writable.set()

    def _is_full(self) -> bool:
        return (
            self._request_bytes + self._answers.nbytes > _MAX_HELD_BYTES
            or max(len(self._open), len(self._in_order)) >= _MAX_OPEN_REQUESTS
        )

    def _accept(self, data: bytes) -> None:
        self._in_order.append(entry := _StreamRequest(len(data)))  # until it proves decoupled
        try:
            message, raw = requests.parse(data)
            entry.id = message.id
            layout, request = requests.read(message, raw, self._forwarded)
        except InferenceError as error:
            self._refuse(entry, error)
            return
        if self._gateway.catalog.on_demand and self._waitlist.must_wait(layout.model, request):
            self._request_bytes += entry.nbytes
            on_ready = functools.partial(self._after_waiting, entry, layout, request)
            self._waitlist.add(layout.model, request, on_ready)
        else:
            self._submit(entry, layout, request)

    def _after_waiting(
        self,
        entry: _StreamRequest,
        layout: requests.RequestLayout,
        request: Request,
        error: InferenceError | None,
    ) -> None:
        self._request_bytes -= entry.nbytes
        self._room.set()
        self._writable.set()
        if error:
            self._refuse(entry, error)
        else:
            self._submit(entry, layout, request)
            self._send_due()

    def _refuse(self, entry: _StreamRequest, error: InferenceError) -> None:
        self._answer_in_turn(entry, responses.encode_refusal(entry.id, error))

    def _submit(
        self, entry: _StreamRequest, layout: requests.RequestLayout, request: Request
    ) -> None:
        try:
            model = self._gateway.catalog.find(layout.model, layout.version)
            entry.spec, entry.wants_typed = model.spec, layout.wants_typed
            if model.spec.signature.reads_metadata:
                request.amend(metadata=self._gateway.metadata(self._context))
            if request.header.flags & SEQUENCE_START:
                request.origin = self._origin
            deliver = functools.partial(self._on_response, entry)
            regions = self._gateway.regions
            entry.call = inference.submit(model, request, layout.extensions, regions, deliver)
        except InferenceError as error:
            self._refuse(entry, error)
            return
        self._open.add(entry)
        self._request_bytes += entry.nbytes
        if not model.spec.decoupled:
            entry.is_of_sequence = bool(request.header.correlation_id)
        else:
            entry.wants_empty_final = layout.wants_empty_final
            if self._in_order[-1] is entry:
                self._in_order.pop()
            else:
                self._in_order.remove(entry)
        if not (self._streaming.is_open and self._answers.is_open):
            self._update_pause(entry)

    def _on_response(self, entry: _StreamRequest, response: Response) -> None:
        if response.final:
            self._open.discard(entry)
            del entry.call  # which may refer back to it
            self._request_bytes -= entry.nbytes
            self._room.set()
            self._writable.set()
        answer: bytes | InferenceError
        if response.error and isinstance(response.error, Refusal):
            answer = responses.encode_refusal(entry.id, response.error)
        elif response.error and self._ends_on_error:
            answer = response.error
        elif response.outputs is not None or response.error or entry.wants_empty_final:
            answer = responses.encode_streamed(entry.spec, entry.id, response)
            if entry.wants_typed:
                answer = typed_contents.streamed(answer)
        else:
            return
        if entry.spec.decoupled:
            self._answers.fill(_cost(answer))
            self._send(answer)
        else:
            self._answer_in_turn(entry, answer)

    def _answer_in_turn(self, entry: _StreamRequest, answer: bytes | InferenceError) -> None:
        entry.answer = answer
        self._answers.fill(_cost(answer))
        self._send_due()

    def _send_due(self) -> None:
        while self._in_order and (due := self._in_order[0].answer) is not None:
            self._in_order.popleft().answer = None
            self._send(due)
        if self._in_order and not self._answers.is_open:
            self._update_pause(self._in_order[0])

    def _send(self, answer: bytes | InferenceError) -> None:
        if isinstance(answer, InferenceError):
            self._fail(answer)
            return
        self._outbox.append(answer)
        self._writable.set()
        self._streaming.fill(cost := _cost(answer))
        self._unwritten.fill(cost)

    def _on_written(self, message: bytes) -> None:
        self._written += 1
        self._room.set()
        self._streaming.drain(cost := _cost(message))
        self._unwritten.drain(cost)
        self._answers.drain(cost)

    def _update_pauses(self) -> None:
        for entry in list(self._open):
            self._update_pause(entry)

    def _update_pause(self, entry: _StreamRequest) -> None:
        if entry not in self._open:
            return
        if entry.spec.decoupled:
            may_run = self._streaming.is_open
        else:
            # Answers wait for the oldest request. That may wait for other sequences to end, or
            # for other models to fall idle.
            is_needed = entry is self._in_order[0] or entry.is_of_sequence or bool(self._waitlist)
            may_run = self._unwritten.is_open and (is_needed or self._answers.is_open)
        entry.call.set_paused(None if may_run else Pauser.CLIENT)

    def _on_streaming_window(self) -> None:
        self._restart_stall_timer()
        self._update_pauses()

    def _restart_stall_timer(self) -> None:
        if self._stall_timer:
            self._stall_timer.cancel()
        if self._stall_seconds and not self._streaming.is_open:
            loop = asyncio.get_running_loop()
            self._stall_timer = loop.call_later(
                self._stall_seconds, self._check_stall, self._written
            )

    def _check_stall(self, written_before: int) -> None:
        paused = (each.spec.decoupled or not self._answers.is_open for each in self._open)
        if self._written == written_before and any(paused):
            self._fail(stalled(self._stall_seconds))
        else:
            self._restart_stall_timer()

    def _fail(self, error: InferenceError) -> None:
        """End with this status, after what is in the outbox."""
        self._cancel_all()
        self._stop_reading(error)

    def _cancel_all(self) -> None:
        if self._stall_timer:
            self._stall_timer.cancel()
        self._in_order.clear()
        self._waitlist.cancel()
        self._origin.close()
        while self._open:
            self._open.pop().call.cancel()


def _cost(answer: bytes | InferenceError) -> int:
    return RESPONSE_OVERHEAD + (len(answer) if isinstance(answer, bytes) else 0)
