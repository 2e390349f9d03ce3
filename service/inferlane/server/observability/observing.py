"""Follows clients' requests through ensembles and BLS, for spans and the log."""

import logging
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from inferlane.core.errors import Code, InferenceError
from inferlane.core.request import Call, Deliver, Pauser, Request, Response, Servable, Trace
from inferlane.server.scheduling.job import Job

if TYPE_CHECKING:
    from inferlane.server.observability.spans import Exporter, Span

_log = logging.getLogger("inferlane.requests")

_TRACE_ID = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-")
_CANCELLED = InferenceError(Code.CANCELLED, "the request was cancelled")

# Those that are noted. OpenTelemetry's propagators, which are the whole process's, add theirs.
_header_names = {"traceparent", "x-request-id"}
_headers: ContextVar[Mapping[str, str]] = ContextVar("headers")


def note_headers(value_of: Callable[[str], str]) -> None:
    """A transport calls it in the task that will submit the call's requests."""
    _headers.set({name: value for name in _header_names if (value := value_of(name.lower()))})


def noted_headers() -> Mapping[str, str]:
    return _headers.get({})


def noted_header_names() -> list[str]:
    return list(_header_names)


def also_note(names: Iterable[str]) -> None:
    _header_names.update(names)


class Observer:
    def __init__(self, exporter: "Exporter | None", *, logs_requests: bool) -> None:
        self.exporter = exporter
        self._logs_requests = logs_requests
        if exporter:
            also_note(exporter.header_names)

    def intercept(self, model: Servable, request: Request, deliver: Deliver) -> Call:
        headers = noted_headers()
        request_id = (request.header.id or headers.get("x-request-id", ""))[:200]
        span = self.exporter.begin(model.spec, request_id, headers) if self.exporter else None
        given = _TRACE_ID.match(headers.get("traceparent", ""))
        trace_id = span.trace_id if span else given[1] if given else ""
        observed = _Observed(request_id, trace_id, span, self._logs_requests)
        return observed.submit(model, request, deliver)


@dataclass(eq=False)
class _Observed:
    """One request to one model. Implements `Trace`, and `Call` in place of the model's own."""

    request_id: str
    trace_id: str
    _span: "Span | None"
    _is_logged: bool = False
    _began: float = field(default_factory=time.monotonic)
    _model: str = ""
    _call: Call | None = None  # until it has ended
    _error: InferenceError | None = None

    def submit(self, model: Servable, request: Request, deliver: Deliver) -> Call:
        def on_response(response: Response) -> None:
            self._error = self._error or response.error
            if response.version and self._span:
                self._span.name_version(response.version)
            if response.final:
                self._end()
            deliver(response)

        self._model = model.spec.name
        request.trace = self
        try:
            self._call = model.submit(request, on_response)
        except InferenceError as error:
            self._error = error
            self._end()
            raise
        return self

    def follow(
        self,
        kind: str,
        model: Servable,
        request: Request,
        deliver: Deliver,
        also: Sequence[Trace] = (),
    ) -> Call:
        links = [other._span for other in also if isinstance(other, _Observed) and other._span]
        span = self._span.child(kind, model.spec, links) if self._span else None
        return _Observed(self.request_id, self.trace_id, span).submit(model, request, deliver)

    def cancel(self) -> None:
        if call := self._call:
            self._error = self._error or _CANCELLED
            self._end()
            call.cancel()

    def set_paused(self, by: Pauser | None) -> None:
        if self._call:
            self._call.set_paused(by)

    def _end(self) -> None:
        call, error, self._call, self._error = self._call, self._error, None, None
        if span := self._span:
            if isinstance(call, Job) and call.times and (began := call.times[0]):
                span.record("queue", call.arrived, began)
                span.record("execute", began, began + sum(call.times[1:]))
            span.end(error)
        if self._is_logged:
            self._write(error)

    def _write(self, error: InferenceError | None) -> None:
        status = error.code.name if error else "OK"
        milliseconds = round((time.monotonic() - self._began) * 1000, 3)
        fields = {
            "request_ids": [self.request_id] if self.request_id else [],
            "trace_id": self.trace_id,
            "status": status,
            "duration_ms": milliseconds,
        }
        _log.info(
            "request %r: %s in %.1f ms%s",
            *(self.request_id, status, milliseconds, f": {error.message[:500]}" if error else ""),
            extra={"model": self._model, "fields": fields},
        )
