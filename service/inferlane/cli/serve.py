"""`inferlane serve`."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from inferlane.api.log_settings import LogSettings
from inferlane.cli import (
    access_flags,
    development_flags,
    mesh_flags,
    parent,
    serve_flags,
    sources,
    triton_flags,
)
from inferlane.cli.options import Command
from inferlane.core import hosting
from inferlane.core.errors import StartupError

if TYPE_CHECKING:
    from inferlane.app import Server, Settings


@click.command(
    cls=Command,
    short_help="Serve a repository, a model or a script.",
    epilog="Each option can also be set in the environment: --grpc-port is INFERLANE_GRPC_PORT. "
    "tritonserver's other tuning flags are accepted with a warning.",
)
@click.argument("path", required=False, type=sources.Source())
@serve_flags.declare
@click.option("--parent-fd", type=int, hidden=True)
def serve(path: str | None, **options: Any) -> None:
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
    given = (*([path] if path else []), *options["model_repository"])
    if not given:
        raise click.UsageError("give a model repository, as PATH or with --model-repository")
    if not options["allow_grpc"] and not options["allow_http"]:
        raise click.UsageError("--allow-grpc and --allow-http cannot both be false")
    if options["load_model"] and options["model_control_mode"] != "explicit":
        raise click.UsageError("--load-model needs --model-control-mode=explicit")

    # Imported late, so that --help and usage errors are quick.
    from inferlane import app
    from inferlane.cli import banner

    async def on_ready(server: "Server") -> None:
        await banner.show(server)
        if options["parent_fd"]:
            parent.report_ports(options["parent_fd"], server)

    if options["parent_fd"]:
        parent.stop_with(options["parent_fd"])
    is_polled = options["model_control_mode"] == "poll"
    try:
        guards = _guards(options)
        with (
            sources.local_paths(given, options["download_dir"], is_polled=is_polled) as paths,
            development_flags.terminal_kept(options),
        ):
            app.run(replace(_settings(paths, logs, options), **guards), on_ready)
    except StartupError as error:
        if logs.is_json:
            logging.getLogger("inferlane").critical("%s", error)
            raise SystemExit(1) from None
        raise click.ClickException(str(error)) from None


def _guards(options: dict[str, Any]) -> dict[str, Any]:
    """Read before any download, so that a mistake is found at once."""
    tls = {f"{kind}_tls": each for kind, each in access_flags.read_tls(options).items()}
    return {"access": access_flags.read_access(options), **tls}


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


def _settings(paths: tuple[Path, ...], logs: LogSettings, options: dict[str, Any]) -> "Settings":
    from inferlane.api.address import Address
    from inferlane.app import Settings
    from inferlane.repository.repository import Control, Mode

    def address(kind: str) -> Address | None:
        host = (options[f"{kind}_address"] or options["host"]).strip("[]")
        return Address(host, options[f"{kind}_port"]) if options[f"allow_{kind}"] else None

    sizes = (options["cache_config"], options["response_cache_byte_size"], Settings.cache_bytes)
    return Settings(
        Control(
            paths,
            options["model_name"],
            Mode(options["model_control_mode"]),
            options["load_model"],
            options["repository_poll_secs"],
            options["allow_model_upload"],
            options["strict_readiness"],
            watch=options["reload"],
            debugged=options["debug"],
        ),
        grpc=address("grpc"),
        http=address("http"),
        metrics=address("metrics"),
        metrics_required=any(
            click.get_current_context().get_parameter_source(name) is not ParameterSource.DEFAULT
            for name in ("allow_metrics", "metrics_address", "metrics_port")
        ),
        logs=logs,
        exit_on_error=options["exit_on_error"],
        strict_outputs=options["strict_outputs"],
        auto_complete=not (
            options["disable_auto_complete_config"] or options["strict_model_config"]
        ),
        cpu_fallback=options["cpu_fallback"],
        config_name=options["model_config_name"],
        hosted_parameters=(
            (hosting.CLASS_NAME, options["model_class_name"]),
            (hosting.SCRIPT_ARGUMENTS, options["script_args"]),
        ),
        cache_bytes=next(size for size in sizes if size is not None),
        allow_client_shm=options["allow_client_shm"],
        cpu_metrics=options["allow_cpu_metrics"],
        grpc_forward=options["grpc_header_forward_pattern"],
        http_forward=options["http_header_forward_pattern"],
        http_max_input_bytes=options["http_max_input_size"],
        grpc_options=mesh_flags.grpc_options(options),
        observer=mesh_flags.observer(options),
        drain_delay=options["drain_delay_secs"],
        exit_timeout=options["exit_timeout_secs"],
        stream_stall_timeout=options["stream_stall_timeout_secs"],
    )
