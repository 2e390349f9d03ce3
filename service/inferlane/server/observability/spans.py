"""OpenTelemetry spans, exported by OTLP. It is imported only if they are asked for."""

import asyncio
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import entry_points

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.propagators.textmap import TextMapPropagator
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from inferlane import __version__
from inferlane.core.errors import InferenceError, printable
from inferlane.core.spec import ModelSpec

_FLUSH_SECONDS = 2.0

_log = logging.getLogger(__name__)

_VERSION = "inferlane.model.version"


class Exporter:
    def __init__(self, endpoint: str) -> None:
        named = OTELResourceDetector().detect().attributes.get(SERVICE_NAME)
        resource = Resource.create({} if named else {SERVICE_NAME: "inferlane"})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        for exporter in _chosen_exporters(endpoint):
            self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("inferlane", __version__)
        self._propagator = _chosen_propagator()
        self.header_names = self._propagator.fields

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
        """Adds a finished child span. The times are on the monotonic clock."""
        if self._span.is_recording():
            offset = time.time_ns() - time.monotonic_ns()
            span = self._tracer.start_span(
                name, self._context, start_time=int(began * 1e9) + offset
            )
            span.end(int(ended * 1e9) + offset)

    def name_version(self, version: str) -> None:
        self._span.set_attribute(_VERSION, version)

    def end(self, error: InferenceError | None) -> None:
        if error:
            self._span.set_attribute("error.type", error.code.name)
            self._span.set_status(trace.StatusCode.ERROR, printable(error.message[:500]))
        self._span.end()


def _chosen_exporters(endpoint: str) -> Iterator[SpanExporter]:
    """The SDK reads this variable only in private code, which also takes over the process."""
    listed = os.environ.get("OTEL_TRACES_EXPORTER", "").lower().replace(",", " ").split()
    installed = entry_points(group="opentelemetry_traces_exporter")
    names = set()
    for name in listed or ["otlp"]:
        if name not in ("otlp", "none", *installed.names):
            _log.warning("OTEL_TRACES_EXPORTER: '%s' is not installed, so OTLP is used", name)
        is_other = name != "otlp" and name in ("none", *installed.names)
        names.add(name if is_other else "otlp_proto_grpc")
    for name in names - {"none"}:
        if name == "otlp_proto_grpc":
            yield OTLPSpanExporter(endpoint)
        elif name == "console":
            yield ConsoleSpanExporter(out=sys.stderr)  # which never waits for its reader
        else:
            yield installed[name].load()()


def _chosen_propagator() -> TextMapPropagator:
    try:
        from opentelemetry import propagate  # importing it reads OTEL_PROPAGATORS
    except ValueError as error:
        _log.warning("OTEL_PROPAGATORS is ignored, and `traceparent` is read: %s", error)
        return TraceContextTextMapPropagator()
    return propagate.get_global_textmap()


def _attributes(spec: ModelSpec) -> dict[str, str]:
    return {"inferlane.model.name": spec.name, _VERSION: spec.version}
