"""`inferlane serve`."""

import gc
import logging
from typing import Any

import click

from inferlane.cli import (
    access_flags,
    development_flags,
    on_demand_flags,
    parent,
    serve_flags,
    sources,
    triton_flags,
)
from inferlane.cli.options import Command
from inferlane.core.errors import StartupError
from inferlane.server.observability.log_settings import LogSettings


@click.command(
    cls=Command,
    short_help="Serve a repository, a model or a script.",
    epilog="Each option can also be set in the environment: --grpc-port is INFERLANE_GRPC_PORT. "
    "tritonserver's other tuning flags are accepted with a warning.",
)
@click.argument("path", required=False, type=sources.PathOrUrl())
@serve_flags.declare
@click.option("--parent-fd", type=int, hidden=True)
def serve(path: str | None, parent_fd: int | None, **options: Any) -> None:
    """Serve PATH: a model repository, one model's folder, or a LitServe or KServe script.

    PATH may also be an archive, or a URL such as s3://bucket/models.

    \b
    Examples:
      inferlane serve models/ --reload
      inferlane serve models/ --grpc-port 9001
    """
    logs = _open_log(options)
    triton_flags.review(options)
    development_flags.apply(options)
    on_demand_flags.review(options)
    given = (*([path] if path else []), *options["model_repository"])
    if not given:
        raise click.UsageError("give a model repository, as PATH or with --model-repository")
    if not options["allow_grpc"] and not options["allow_http"]:
        raise click.UsageError("--allow-grpc and --allow-http cannot both be false")
    if options["load_model"] and options["model_control_mode"] != "explicit":
        raise click.UsageError("--load-model needs --model-control-mode=explicit")

    # Imported late, so that --help and usage errors are quick. Imports leave next to no garbage,
    # and looking for it takes a tenth of their time.
    gc.disable()
    from inferlane.cli import banner
    from inferlane.cli.serve_settings import build_settings
    from inferlane.server import app

    gc.freeze()
    gc.enable()

    async def on_ready(server: app.Server) -> None:
        await banner.show(server)
        if parent_fd:
            parent.report_ports(parent_fd, server.grpc, server.http, server.metrics)

    if parent_fd:
        parent.stop_with(parent_fd)
    is_polled = options["model_control_mode"] == "poll"
    try:
        # Read before any download, so that a mistake is found at once.
        tls, access = access_flags.read_tls(options), access_flags.read_access(options)
        with (
            sources.local_paths(given, options["download_dir"], is_polled=is_polled) as paths,
            development_flags.restoring_terminal(options),
        ):
            app.run(build_settings(options, paths, logs, tls, access), on_ready)
    except StartupError as error:
        if logs.is_json:
            logging.getLogger("inferlane").critical("%s", error)
            raise SystemExit(1) from None
        raise click.ClickException(str(error)) from None


def _open_log(options: dict[str, Any]) -> LogSettings:
    logs = LogSettings()
    keys = ("log_info", "log_warning", "log_error", "log_format")
    logs.update(
        {"log_verbose_level": options["log_verbose"], **{key: options[key] for key in keys}}
    )
    try:
        logs.install(options["log_file"])
    except OSError as error:
        raise click.UsageError(f"cannot write to {error.filename}: {error.strerror}") from None
    return logs
