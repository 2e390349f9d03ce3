"""The flags of `inferlane serve`."""

import re
from collections.abc import Callable
from pathlib import Path

import click

from inferlane.cli import access_flags, development_flags, mesh_flags, triton_flags
from inferlane.cli.options import Decorator, option, switch
from inferlane.cli.sources import Source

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
    try:  # Python has no global form of Triton's switch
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


_MODELS = [
    option(
        "--model-repository",
        "--model-store",
        "model_repository",
        multiple=True,
        type=Source(),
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
    option(
        "--model-control-mode",
        type=click.Choice(["none", "explicit", "poll"], case_sensitive=False),
        default="none",
        help="Load every model at the start, those that clients ask for, or follow the repository.",
    ),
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
    switch("--allow-cpu-metrics", default=True, help="Report the machine's CPU and memory."),
    switch("--allow-client-shm", default=False, help="Let clients register system shared memory."),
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
        mesh_flags.FLAGS,
        _LOG,
    )
    for flag in reversed([flag for group in groups for flag in group]):
        command = flag(command)
    return command
