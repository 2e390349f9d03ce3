"""The flags of `inferlane serve`."""

import re
from collections.abc import Callable
from pathlib import Path

import click

from inferlane.cli import (
    access_flags,
    development_flags,
    on_demand_flags,
    proxy_flags,
    transformers_flags,
    triton_flags,
)
from inferlane.cli.options import Decorator, option, switch
from inferlane.cli.sources import PathOrUrl
from inferlane.core.spec import DEFAULT_BACKEND_DIRECTORY, Timeouts

_PORT = click.IntRange(0, 65535)
_SECONDS = click.FloatRange(min=0)


def _host(ctx: click.Context, param: click.Parameter, value: str) -> str:
    # An empty host, as from an unset shell variable, would open the ports to every network.
    if not value.strip("[] "):
        raise click.BadParameter("it is empty; give an address such as 127.0.0.1")
    return value


def _level(ctx: click.Context, param: click.Parameter, level: str) -> int:
    """Triton takes a level or a boolean."""
    return min(int(level), 99) if level.isdecimal() else int(click.BOOL(level, param, ctx))


def _pattern(
    ctx: click.Context, param: click.Parameter, text: str | None
) -> re.Pattern[str] | None:
    if not text:
        return None
    try:  # Triton's (?-i) prefix turns off case folding, but Python's re rejects it
        if text.startswith("(?-i)"):
            return re.compile(text.removeprefix("(?-i)"))
        return re.compile(text, re.IGNORECASE)
    except re.error as error:
        raise click.BadParameter(f"it is not a regular expression: {error}") from None


def _cache_size(
    ctx: click.Context, param: click.Parameter, settings: tuple[str, ...]
) -> int | None:
    sizes = [re.fullmatch(r"local,size=(\d+)", setting) for setting in settings]
    if not all(sizes):
        raise click.BadParameter("the only cache is the server's own: give local,size=BYTES")
    return next((int(size[1]) for size in reversed(sizes) if size), None)


def _port_flags(kind: str, name: str, port: int) -> list[Decorator]:
    return [
        switch(f"--allow-{kind}", default=True, help=f"Open the {name} port."),
        option(
            f"--{kind}-address",
            help=f"The address of the {name} port, in place of --host; or unix:PATH.",
        ),
        option(f"--{kind}-port", type=_PORT, default=port, help="0 picks a free port."),
    ]


BACKEND_DIRECTORY = option(
    "--backend-directory",
    type=click.Path(path_type=Path),
    default=DEFAULT_BACKEND_DIRECTORY,
    help='The folder in which `backend: "x"` finds the script x/model.py.',
)
_MODELS = [
    option(
        "--model-repository",
        "--model-store",
        "model_repository",
        multiple=True,
        type=PathOrUrl(),
        help="A repository to serve, like PATH. May be repeated.",
    ),
    option(
        "--download-dir",
        type=click.Path(file_okay=False, path_type=Path),
        help="Where URLs and archives are cached, in place of ~/.cache/inferlane/downloads.",
    ),
    option("--model-name", help="The name of a lone model, in place of its folder's or file's."),
    option("--model-class-name", default="", help="The class to serve, if a file has several."),
    option("--script-args", default="", help="The command line of a LitServe or KServe script."),
    BACKEND_DIRECTORY,
    transformers_flags.TRUST_REMOTE_CODE,
    transformers_flags.SETTING,
    option(
        "--model-control-mode",
        type=click.Choice(["none", "explicit", "poll", "on-demand"], case_sensitive=False),
        default="none",
        help="Load every model at the start, load those that clients ask for, follow the "
        "repository, or load each model on its first request.",
    ),
    *on_demand_flags.FLAGS,
    option(
        "--load-model",
        multiple=True,
        help="In explicit mode, a model to load at the start, or * for all. May be repeated.",
    ),
    option(
        "--repository-poll-secs",
        type=click.FloatRange(min=0, min_open=True),
        default=15,
        help="In poll mode, how often to look for changes.",
    ),
    switch(
        "--allow-model-upload", default=False, help="Let clients upload models, and so run code."
    ),
    option("--model-config-name", default="", help="Read configs/NAME.pbtxt where a model has it."),
    switch("--exit-on-error", default=True, help="Exit if a model fails to load at the start."),
    switch("--strict-readiness", default=True, help="Be ready only while every model is."),
    switch(
        "--strict-outputs",
        default=False,
        help="Fail a request whose output contradicts the config.",
    ),
    switch(
        "--cpu-fallback",
        default=False,
        help="Run KIND_GPU instances on the CPU if there is no GPU.",
    ),
    switch(
        "--fork-workers",
        default=True,
        help="Fork workers from a process that has already imported packages such as torch.",
    ),
    switch(
        "--cuda-ipc",
        default=False,
        help="Pass tensors between the workers of one GPU without a copy to the host.",
    ),
    switch(
        "--disable-auto-complete-config",
        default=False,
        help="Take configs exactly as they are written.",
    ),
    switch(
        "--strict-model-config",
        default=False,
        help="An older name for --disable-auto-complete-config.",
    ),
    option(
        "--cache-config",
        multiple=True,
        callback=_cache_size,
        metavar="local,size=BYTES",
        help="The size of the response cache, 64 MiB unless given.",
    ),
    option("--response-cache-byte-size", type=click.IntRange(min=0), hidden=True),
]
_NETWORK = [
    option(
        "--host",
        default="127.0.0.1",
        callback=_host,
        help="The address of every port; 0.0.0.0 opens them.",
    ),
    *_port_flags("grpc", "gRPC", 8001),
    *_port_flags("http", "HTTP", 8000),
    *_port_flags("metrics", "Prometheus", 8002),
    option(
        "--front-ends",
        type=click.IntRange(1, 64),
        default=1,
        metavar="N",
        help="Processes that share the gRPC and HTTP ports, for when one core cannot keep up.",
    ),
    switch("--allow-cpu-metrics", default=True, help="Report the machine's CPU and memory."),
    switch("--allow-gpu-metrics", default=False, help="Report the GPUs' load, memory and power."),
    option(
        "--metrics-interval-ms",
        type=click.IntRange(10, 3_600_000, clamp=True),
        default=2000,
        help="How often the GPUs' metrics are read.",
    ),
    switch("--allow-client-shm", default=False, help="Let clients register shared memory."),
    *(
        option(
            f"--{kind}-header-forward-pattern",
            callback=_pattern,
            metavar="REGEX",
            help=f"{headers} that match become request parameters.",
        )
        for kind, headers in (("grpc", "Metadata keys"), ("http", "Headers"))
    ),
    option(
        "--http-max-input-size",
        type=click.IntRange(min=1),
        metavar="BYTES",
        help="The largest body. Unless given: 2 GiB, and 256 MiB for JSON or once decompressed.",
    ),
    option(
        "--exit-timeout-secs", type=_SECONDS, default=30, help="The longest that stopping takes."
    ),
    option(
        "--stream-stall-timeout-secs",
        type=_SECONDS,
        default=60,
        help="Cancel a stream that keeps a model waiting and is not read this long; 0 never does.",
    ),
    option(
        "--load-timeout-secs",
        type=_SECONDS,
        default=Timeouts().load,
        help="Fail a load if a step of it, such as initialize, takes this long; 0 never does.",
    ),
    option(
        "--finalize-timeout-secs",
        type=_SECONDS,
        help="Kill a model whose finalize takes this long; 0 never does. [default: 30, or "
        "--exit-timeout-secs if that is longer]",
    ),
]
_LOG = [
    option(
        "--log-verbose",
        default="0",
        callback=_level,
        metavar="LEVEL",
        help="Above 0, show verbose messages.",
    ),
    *(
        switch(f"--log-{level}", default=True, help=f"Show {level} messages.")
        for level in ("info", "warning", "error")
    ),
    option(
        "--log-format",
        type=click.Choice(["default", "ISO8601", "json"]),
        default="default",
        help="Text with local times or with UTC, or a JSON object a line.",
    ),
    option(
        "--log-file",
        type=click.Path(dir_okay=False, path_type=Path),
        help="Append the log to this file, in place of standard error.",
    ),
]


def declare(command: Callable[..., None]) -> Callable[..., None]:
    command = triton_flags.declare(command)
    groups = (
        development_flags.FLAGS,
        _MODELS,
        _NETWORK,
        access_flags.FLAGS,
        proxy_flags.FLAGS,
        _LOG,
    )
    for flag in reversed([flag for group in groups for flag in group]):
        command = flag(command)
    return command
