"""OpenTelemetry spans, exported by OTLP. It is imported only if they are asked for."""

import asyncio
import os
import threading
import time
from collections.abc import Mapping, Sequence

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from inferlane import __version__
from inferlane.core.errors import InferenceError, printable
from inferlane.core.spec import ModelSpec

_FLUSH_SECONDS = 2.0


class Exporter:
    def __init__(self, endpoint: str) -> None:
        named = "OTEL_SERVICE_NAME" in os.environ or "service.name=" in os.environ.get(
            "OTEL_RESOURCE_ATTRIBUTES", ""
        )
        resource = Resource.create({} if named else {"service.name": "inferlane"})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
        self._tracer = self._provider.get_tracer("inferlane", __version__)
        self._propagator = TraceContextTextMapPropagator()

    def begin(self, spec: ModelSpec, request_id: str, headers: Mapping[str, str]) -> "Span":
        attributes = {**_attributes(spec), "inferlane.request.id": printable(request_id)}
        caller = self._propagator.extract(headers)
        span = self._tracer.start_span(
            f"infer {spec.name}", caller, trace.SpanKind.SERVER, attributes
        )
        return Span(self._tracer, span)

    async def close(self, seconds: float) -> None:
        """Send what is left. A collector that is down does not hold the exit up."""
        flush = threading.Thread(target=self._provider.shutdown, daemon=True)
        flush.start()
        await asyncio.to_thread(flush.join, min(seconds, _FLUSH_SECONDS))


class Span:
    def __init__(self, tracer: trace.Tracer, span: trace.Span) -> None:
        self._tracer = tracer
        self._span = span
        self._context = trace.set_span_in_context(span)
        self.trace_id = trace.format_trace_id(span.get_span_context().trace_id)

    def child(self, kind: str, spec: ModelSpec, links: Sequence["Span"]) -> "Span":
        span = self._tracer.start_span(
            f"{kind} {spec.name}",
            self._context,
            attributes=_attributes(spec),
            links=[trace.Link(other._span.get_span_context()) for other in links],
        )
        return Span(self._tracer, span)

    def record(self, name: str, began: float, ended: float) -> None:
        """A child that is over, from times on the monotonic clock."""
        if self._span.is_recording():
            offset = time.time_ns() - time.monotonic_ns()
            span = self._tracer.start_span(
                name, self._context, start_time=int(began * 1e9) + offset
            )
            span.end(int(ended * 1e9) + offset)

    def end(self, error: InferenceError | None) -> None:
        if error:
            self._span.set_attribute("error.type", error.code.name)
            self._span.set_status(trace.StatusCode.ERROR, printable(error.message[:500]))
        self._span.end()


def _attributes(spec: ModelSpec) -> dict[str, str]:
    return {"inferlane.model.name": spec.name, "inferlane.model.version": spec.version}
