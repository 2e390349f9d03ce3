"""`inferlane serve`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from inferlane.cli import logs, triton_flags
from inferlane.core.errors import StartupError

_Decorator = Callable[[Callable[..., None]], Callable[..., None]]

_PORT = click.IntRange(0, 65535)
_SECONDS = click.FloatRange(min=0)


def _option(*names: str, **settings: Any) -> _Decorator:
    return click.option(
        *names, envvar=triton_flags.environment_name(names[0]), show_default=True, **settings
    )


def _switch(name: str, default: bool, help: str) -> _Decorator:
    """A boolean as Triton spells it, `--name=false` or `--name 0`; `--name` alone means true."""
    return _option(name, type=click.BOOL, default=default, metavar="[=BOOL]", help=help)


class _Serve(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # A switch takes the next word only if that is a boolean, so that PATH may follow it.
        switches = {name for p in self.params if p.type is click.BOOL for name in p.opts}
        switches -= set(ctx.help_option_names)
        booleans = ("true", "false", "1", "0", "on", "off")
        args = [
            f"{word}=true" if word in switches and following.lower() not in booleans else word
            for word, following in zip(args, [*args[1:], ""], strict=False)
        ]
        return super().parse_args(ctx, args)


@click.command(
    cls=_Serve,
    epilog="Each option can also be set in the environment: --grpc-port is INFERLANE_GRPC_PORT. "
    "tritonserver's other tuning flags are accepted with a warning.",
)
@click.argument("path", required=False, type=click.Path(exists=True, path_type=Path))
@_option(
    "--model-repository",
    "--model-store",
    "model_repository",
    multiple=True,
    type=click.Path(exists=True, path_type=Path),
    help="A repository to serve, like PATH. May be repeated.",
)
@_option("--model-name", help="The name of a lone model, in place of its folder's.")
@_option("--host", default="127.0.0.1", help="The address of every port; 0.0.0.0 opens them.")
@_option("--grpc-address", help="The address of the gRPC port, in place of --host.")
@_option("--grpc-port", type=_PORT, default=8001, help="0 picks a free port.")
@_option("--http-address", help="The address of the HTTP port, in place of --host.")
@_option("--http-port", type=_PORT, default=8000, help="0 picks a free port.")
@_switch("--allow-grpc", True, "Listen for gRPC.")
@_switch("--allow-http", True, "Listen for HTTP health probes.")
@_switch("--exit-on-error", True, "Exit if a model fails to load.")
@_switch("--strict-readiness", True, "Be ready only while every model is.")
@_switch("--strict-outputs", False, "Fail a request whose output contradicts the config.")
@_switch("--cpu-fallback", False, "Run KIND_GPU instances on the CPU if there is no GPU.")
@_switch("--disable-auto-complete-config", False, "Take configs exactly as they are written.")
@_switch("--strict-model-config", False, "An older name for --disable-auto-complete-config.")
@_option("--exit-timeout-secs", type=_SECONDS, default=30, help="The longest that stopping takes.")
@_option(
    "--stream-stall-timeout-secs",
    type=_SECONDS,
    default=60,
    help="Cancel a stream that keeps a model waiting and reads nothing this long; 0 never does.",
)
@_option("--log-verbose", default="0", metavar="LEVEL", help="Above 0, show verbose messages.")
@triton_flags.declare
def serve(path: Path | None, **options: Any) -> None:
    """Serve the model repository, or the one model's folder, at PATH.

    \b
    Example:
      inferlane serve models/ --grpc-port 9001
    """
    verbose = options["log_verbose"].lower() not in ("0", "false", "off")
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
