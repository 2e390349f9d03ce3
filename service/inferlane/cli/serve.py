"""`inferlane serve`."""

from pathlib import Path
from typing import Any

import click

from inferlane.cli import logs, triton_flags
from inferlane.cli.options import Command, option, switch
from inferlane.core.errors import StartupError

_PORT = click.IntRange(0, 65535)
_SECONDS = click.FloatRange(min=0)


def _host(ctx: click.Context, param: click.Parameter, value: str) -> str:
    # An empty host, as from an unset shell variable, would open the ports to every network.
    if not value.strip("[] "):
        raise click.BadParameter("it is empty; give an address such as 127.0.0.1")
    return value


def _verbose(ctx: click.Context, param: click.Parameter, level: str) -> bool:
    """Triton takes a level or a boolean."""
    return bool(int(level) if level.isdecimal() else click.BOOL(level, param, ctx))


@click.command(
    cls=Command,
    epilog="Each option can also be set in the environment: --grpc-port is INFERLANE_GRPC_PORT. "
    "tritonserver's other tuning flags are accepted with a warning.",
)
@click.argument("path", required=False, type=click.Path(exists=True, path_type=Path))
@option(
    "--model-repository",
    "--model-store",
    "model_repository",
    multiple=True,
    type=click.Path(exists=True, path_type=Path),
    help="A repository to serve, like PATH. May be repeated.",
)
@option("--model-name", help="The name of a lone model, in place of its folder's.")
@option(
    "--host",
    default="127.0.0.1",
    callback=_host,
    help="The address of every port; 0.0.0.0 opens them.",
)
@option("--grpc-address", help="The address of the gRPC port, in place of --host.")
@option("--grpc-port", type=_PORT, default=8001, help="0 picks a free port.")
@option("--http-address", help="The address of the HTTP port, in place of --host.")
@option("--http-port", type=_PORT, default=8000, help="0 picks a free port.")
@switch("--allow-grpc", default=True, help="Listen for gRPC.")
@switch("--allow-http", default=True, help="Listen for HTTP health probes.")
@switch("--exit-on-error", default=True, help="Exit if a model fails to load.")
@switch("--strict-readiness", default=True, help="Be ready only while every model is.")
@switch(
    "--strict-outputs", default=False, help="Fail a request whose output contradicts the config."
)
@switch(
    "--cpu-fallback", default=False, help="Run KIND_GPU instances on the CPU if there is no GPU."
)
@switch(
    "--disable-auto-complete-config",
    default=False,
    help="Take configs exactly as they are written.",
)
@switch(
    "--strict-model-config", default=False, help="An older name for --disable-auto-complete-config."
)
@option("--exit-timeout-secs", type=_SECONDS, default=30, help="The longest that stopping takes.")
@option(
    "--stream-stall-timeout-secs",
    type=_SECONDS,
    default=60,
    help="Cancel a stream that keeps a model waiting and reads nothing this long; 0 never does.",
)
@option(
    "--log-verbose",
    default="0",
    callback=_verbose,
    metavar="LEVEL",
    help="Above 0, show verbose messages.",
)
@triton_flags.declare
def serve(path: Path | None, **options: Any) -> None:
    """Serve the model repository, or the one model's folder, at PATH.

    \b
    Example:
      inferlane serve models/ --grpc-port 9001
    """
    verbose = options["log_verbose"]
    logs.configure(verbose)
    triton_flags.review(options)
    repositories = (*([path] if path else []), *options["model_repository"])
    if not repositories:
        raise click.UsageError("give a model repository, as PATH or with --model-repository")
    if not options["allow_grpc"] and not options["allow_http"]:
        raise click.UsageError("--allow-grpc and --allow-http cannot both be false")

    # Imported late, so that --help and usage errors are quick.
    from inferlane import app
    from inferlane.cli import banner
    from inferlane.pool.process import Launcher

    def address(kind: str) -> app.Address | None:
        host = (options[f"{kind}_address"] or options["host"]).strip("[]")
        return app.Address(host, options[f"{kind}_port"]) if options[f"allow_{kind}"] else None

    settings = app.Settings(
        repositories,
        grpc=address("grpc"),
        http=address("http"),
        model_name=options["model_name"],
        exit_on_error=options["exit_on_error"],
        strict_readiness=options["strict_readiness"],
        strict_outputs=options["strict_outputs"],
        auto_complete=not (
            options["disable_auto_complete_config"] or options["strict_model_config"]
        ),
        cpu_fallback=options["cpu_fallback"],
        exit_timeout=options["exit_timeout_secs"],
        stream_stall_timeout=options["stream_stall_timeout_secs"],
        launcher=Launcher(verbose=verbose),
    )
    try:
        app.run(settings, banner.show)
    except StartupError as error:
        raise click.ClickException(str(error)) from None
