"""The flags of `inferlane serve` for running behind a proxy: draining, keepalive and tracing."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import click

from inferlane.cli.options import option, switch

_COMPRESSION = "grpc-infer-response-compression-level"
_LEVELS = ("none", "low", "medium", "high")  # in the order of gRPC's numbers
_IDLE_PINGS = "grpc-keepalive-permit-without-calls"
# Triton's flag, gRPC's name for it, its least value, and what it means.
_NUMBERS = (
    ("grpc-keepalive-time", "keepalive_time_ms", 1, "Milliseconds between the server's pings."),
    ("grpc-keepalive-timeout", "keepalive_timeout_ms", 1, "Milliseconds to wait for an answer."),
    (
        "grpc-http2-max-pings-without-data",
        "http2.max_pings_without_data",
        0,
        "Pings that the server sends on a quiet connection; 0 is no limit.",
    ),
    (
        "grpc-http2-min-recv-ping-interval-without-data",
        "http2.min_ping_interval_without_data_ms",
        0,
        "A client's ping sooner than this many milliseconds is a strike; 500 unless given.",
    ),
    (
        "grpc-http2-max-ping-strikes",
        "http2.max_ping_strikes",
        0,
        "Strikes that a connection survives; 0 is no limit.",
    ),
    (
        "grpc-max-input-size",
        "max_receive_message_length",
        1,
        "The bytes of the largest message; unless given, 2 GiB, or 256 MiB once decompressed.",
    ),
    (
        "grpc-max-connection-age",
        "max_connection_age_ms",
        0,
        "Milliseconds after which a client must reconnect for new calls. Running ones go on.",
    ),
)


def _endpoint(ctx: click.Context, param: click.Parameter, url: str | None) -> str | None:
    try:
        parts = urlsplit(url or "")
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    if url and not (parts.scheme in ("http", "https") and parts.hostname and len(parts.path) < 2):
        raise click.BadParameter("give a collector's gRPC port, as in http://localhost:4317")
    return url


FLAGS = [
    option(
        "--drain-delay-secs",
        type=click.FloatRange(min=0),
        default=0,
        help="When told to stop, report not ready and serve on for this long first.",
    ),
    *(
        option(f"--{flag}", type=click.IntRange(least, (1 << 31) - 1), metavar="N", help=meaning)
        for flag, _, least, meaning in _NUMBERS
    ),
    switch(
        "--grpc-bdp-probe",
        default=False,
        help="Widen windows for distant clients, at the cost of the bound on a flood's memory.",
    ),
    switch(f"--{_IDLE_PINGS}", default=True, help="Allow pings on a connection without calls."),
    option(
        f"--{_COMPRESSION}",
        type=click.Choice(_LEVELS, case_sensitive=False),
        default="none",
        help="Compress gRPC responses for clients that accept it.",
    ),
    option(
        "--otlp-endpoint",
        callback=_endpoint,
        metavar="URL",
        help="Send OpenTelemetry spans to this collector's gRPC port. Needs inferlane[otel].",
    ),
    switch("--log-requests", default=False, help="Log the outcome of each inference request."),
]


def grpc_options(options: Mapping[str, Any]) -> dict[str, int]:
    def given(flag: str) -> Any:
        return options[flag.replace("-", "_")]

    chosen = {f"grpc.{name}": given(flag) for flag, name, *_ in _NUMBERS if given(flag) is not None}
    chosen["grpc.keepalive_permit_without_calls"] = int(given(_IDLE_PINGS))
    if given("grpc-bdp-probe"):  # otherwise the gRPC server's own default applies
        chosen["grpc.http2.bdp_probe"] = 1
    if chosen.get("grpc.max_connection_age_ms") == 0:  # in Triton, 0 means no limit
        del chosen["grpc.max_connection_age_ms"]
    if timeout := chosen.get("grpc.keepalive_timeout_ms"):  # newer gRPC reads it as ping_timeout
        chosen["grpc.http2.ping_timeout_ms"] = timeout
    if level := _LEVELS.index(given(_COMPRESSION)):
        chosen["grpc.default_compression_level"] = level
    return chosen
