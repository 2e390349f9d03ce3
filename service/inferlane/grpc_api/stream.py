"""`ModelStreamInfer`: many requests and their responses on one call."""

import asyncio
import functools
import itertools
from collections import deque

import grpc

from inferlane.api import inference
from inferlane.api.answers import PAUSE_BYTES, RESPONSE_OVERHEAD, stalled
from inferlane.core.errors import Code, InferenceError, describe
from inferlane.core.request import Call, Response
from inferlane.core.spec import ModelSpec
from inferlane.grpc_api import coalescing, requests, responses, typed_contents
from inferlane.grpc_api.gateway import Gateway
from inferlane.grpc_api.status import Context, abort

# Above either of these no further request is read, and HTTP/2 holds the client back.
_MAX_HELD_BYTES = 64 << 20
_MAX_OPEN_REQUESTS = 4096
# Above this much in unwritten answers, the stream's requests stay in their models' queues.
_MAX_ANSWER_BYTES = 32 << 20

_CLOSING = InferenceError(Code.UNAVAILABLE, "the server is shutting down; open a new stream")


class _Exchange:
    """One request of the stream."""

    __slots__ = (
        "answer",
        "call",
        "id",
        "is_of_sequence",
        "nbytes",
        "spec",
        "wants_empty_final",
        "wants_typed",
    )

    call: Call
    spec: ModelSpec
    is_of_sequence: bool
    wants_typed: bool

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.id = ""
        self.wants_empty_final = True
        self.answer: bytes | InferenceError | None = None


class InferenceStream:
    def __init__(self, gateway: Gateway, context: Context) -> None:
        self._gateway = gateway
        self._forwarded = gateway.forwarded(context)
        self._context = context
        self._stall_seconds = gateway.stall_seconds
        metadata = context.invocation_metadata() or ()
        self._errors_end_it = any(tuple(m) == ("triton_grpc_error", "true") for m in metadata)
        self._open: set[_Exchange] = set()
        self._in_order: deque[_Exchange] = deque()  # those that are not decoupled
        self._outbox: deque[bytes] = deque()
        self._outbox_bytes = 0
        self._held_bytes = 0  # of open requests
        self._early_bytes = 0  # of answers that wait for their turn
        self._parked = self._unread = False
        self._written = 0
        self._paused = False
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
            while outbox or self._open or self._reading:
                if outbox:
                    message = outbox.popleft()
                    burst += 1  # its first message leaves at once
                    if outbox and burst % coalescing.MAX_SHARING != 1:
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
        while (data := await self._context.read()) is not grpc.aio.EOF and self._reading:
            self._accept(data)
            del data
            while self._is_full():
                self._room.clear()
                await self._room.wait()

    def _on_reader_done(self, reader: asyncio.Task[None]) -> None:
        error = None if reader.cancelled() else reader.exception()
        if self._reading:
            self._stop_reading(InferenceError(Code.INTERNAL, describe(error)) if error else None)

    def _stop_reading(self, ending: InferenceError | None) -> None:
        self._reading = False
        self._ending = ending
        self._writable.set()

    def _is_full(self) -> bool:
        return (
            self._held_bytes + self._early_bytes + self._outbox_bytes > _MAX_HELD_BYTES
            or max(len(self._open), len(self._in_order)) >= _MAX_OPEN_REQUESTS
        )

    def _accept(self, data: bytes) -> None:
        exchange = _Exchange(len(data))
        try:
            message, raw = requests.parse(data)
            exchange.id = message.id
            header, request = requests.read(message, raw, self._forwarded)
            model = self._gateway.catalog.find(header.model, header.version)
            exchange.spec, exchange.wants_typed = model.spec, header.wants_typed
            if model.spec.reads_headers:
                request.headers = self._gateway.headers(self._context)
            deliver = functools.partial(self._on_response, exchange)
            regions = self._gateway.regions
            exchange.call = inference.submit(model, request, header.extras, regions, deliver)
        except InferenceError as error:
            self._in_order.append(exchange)
            self._answer_in_turn(exchange, responses.encode_refusal(exchange.id, error))
            return
        self._open.add(exchange)
        self._held_bytes += exchange.nbytes
        if not model.spec.decoupled:
            self._in_order.append(exchange)
            exchange.is_of_sequence = bool(request.correlation_id)
            if self._parked:
                self._park_or_resume(exchange)
            return
        exchange.wants_empty_final = header.wants_empty_final
        if self._paused:
            exchange.call.pause()

    def _on_response(self, exchange: _Exchange, response: Response) -> None:
        if response.final:
            self._open.discard(exchange)
            del exchange.call  # which may refer back to it
            self._held_bytes -= exchange.nbytes
            self._room.set()
            self._writable.set()
        answer: bytes | InferenceError
        if response.error and self._errors_end_it:
            answer = response.error
        elif response.outputs is not None or response.error or exchange.wants_empty_final:
            answer = responses.encode_streamed(exchange.spec, exchange.id, response)
            if exchange.wants_typed:
                answer = typed_contents.streamed(answer)
        else:
            return
        if exchange.spec.decoupled:
            self._post(answer)
        else:
            self._answer_in_turn(exchange, answer)

    def _answer_in_turn(self, exchange: _Exchange, answer: bytes | InferenceError) -> None:
        exchange.answer = answer
        self._early_bytes += _cost(answer)
        while self._in_order and (due := self._in_order[0].answer) is not None:
            self._in_order.popleft().answer = None
            self._early_bytes -= _cost(due)
            self._post(due)
        if self._parked or self._early_bytes + self._outbox_bytes > _MAX_ANSWER_BYTES:
            self._review_parking()

    def _review_parking(self) -> None:
        limit = _MAX_ANSWER_BYTES // 2 if self._parked else _MAX_ANSWER_BYTES
        before = (self._parked, self._unread)
        self._parked = self._early_bytes + self._outbox_bytes > limit
        self._unread = self._outbox_bytes > limit
        changed = before != (self._parked, self._unread)
        for exchange in list(itertools.islice(self._in_order, None if changed else 1)):
            self._park_or_resume(exchange)

    def _park_or_resume(self, exchange: _Exchange) -> None:
        # Early answers wait for the oldest request, which may wait for other sequences to end.
        if exchange in self._open:
            is_needed = exchange is self._in_order[0] or exchange.is_of_sequence
            parks = self._unread or (self._parked and not is_needed)
            (exchange.call.pause if parks else exchange.call.resume)()

    def _post(self, answer: bytes | InferenceError) -> None:
        if isinstance(answer, InferenceError):
            self._fail(answer)
            return
        self._outbox.append(answer)
        self._outbox_bytes += _cost(answer)
        self._writable.set()
        if self._outbox_bytes > PAUSE_BYTES and not self._paused:
            self._set_paused(True)

    def _on_written(self, message: bytes) -> None:
        self._written += 1
        self._outbox_bytes -= _cost(message)
        self._room.set()
        if self._paused and self._outbox_bytes <= PAUSE_BYTES // 2:
            self._set_paused(False)
        if self._parked:
            self._review_parking()

    def _set_paused(self, paused: bool) -> None:
        self._paused = paused
        self._watch_for_stall(paused)
        for exchange in list(self._open):
            if exchange.spec.decoupled:
                (exchange.call.pause if self._paused else exchange.call.resume)()

    def _watch_for_stall(self, watch: bool) -> None:
        if self._stall_timer:
            self._stall_timer.cancel()
        if watch and self._stall_seconds:
            loop = asyncio.get_running_loop()
            self._stall_timer = loop.call_later(self._stall_seconds, self._check, self._written)

    def _check(self, written_before: int) -> None:
        is_waited_for = any(self._parked or exchange.spec.decoupled for exchange in self._open)
        if self._written != written_before or not is_waited_for:
            self._watch_for_stall(True)
            return
        self._fail(stalled(self._stall_seconds))

    def _fail(self, error: InferenceError) -> None:
        """End with this status, after what is in the outbox."""
        self._cancel_all()
        self._stop_reading(error)

    def _cancel_all(self) -> None:
        self._watch_for_stall(False)
        self._in_order.clear()
        while self._open:
            self._open.pop().call.cancel()


def _cost(answer: bytes | InferenceError) -> int:
    return RESPONSE_OVERHEAD + (len(answer) if isinstance(answer, bytes) else 0)
