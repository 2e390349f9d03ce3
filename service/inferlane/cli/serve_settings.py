"""Turns the options of `inferlane serve` into the server's settings."""

from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from inferlane.cli import proxy_flags, transformers_flags, triton_flags
from inferlane.core.spec import Timeouts
from inferlane.server.api.access import Access
from inferlane.server.app import Settings
from inferlane.server.observability.log_settings import LogSettings
from inferlane.server.observability.observing import Observer
from inferlane.server.pool.launch.gpus import count_gpus
from inferlane.server.pool.launch.process import Launcher
from inferlane.server.repository.config.defaults import Hardware
from inferlane.server.repository.discovery.source import LoadOptions
from inferlane.server.repository.on_demand.room import Limits
from inferlane.server.repository.repository import Control, Mode
from inferlane.server.repository.storage.location import parse
from inferlane.server.transports.address import Address, Port
from inferlane.server.transports.ports import Ports
from inferlane.server.transports.tls import Tls


def build_settings(
    options: dict[str, Any],
    paths: dict[str, Path],
    logs: LogSettings,
    tls: dict[str, Tls],
    access: Access | None,
) -> Settings:
    def port(kind: str) -> Port | None:
        if not options[f"allow_{kind}"]:
            return None
        host = (options[f"{kind}_address"] or options["host"]).strip("[]")
        return Port(
            Address(host, options[f"{kind}_port"]),
            tls.get("http" if kind == "metrics" else kind),
            options.get(f"{kind}_header_forward_pattern"),
            options["stream_stall_timeout_secs"],
        )

    return Settings(
        Control(
            tuple(paths.values()),
            options["model_name"],
            Mode(options["model_control_mode"]),
            options["load_model"],
            options["repository_poll_secs"],
            options["allow_model_upload"],
            options["strict_readiness"],
            watch=options["reload"],
            debugged=options["debug"],
            limits=Limits(
                options["max_loaded_models"] or 0,
                options["max_loaded_bytes"] or 0,
                options["model_idle_secs"] or 0,
            ),
            fork_workers=options["fork_workers"],
        ),
        _load_options(options, paths),
        Ports(
            port("http"),
            port("grpc"),
            options["http_max_input_size"],
            options["cors_origin"],
            proxy_flags.grpc_options(options),
        ),
        front_ends=options["front_ends"],
        metrics=port("metrics"),
        metrics_required=any(
            click.get_current_context().get_parameter_source(name) is not ParameterSource.DEFAULT
            for name in ("allow_metrics", "metrics_address", "metrics_port")
        ),
        logs=logs,
        exit_on_error=options["exit_on_error"],
        allow_client_shm=options["allow_client_shm"],
        cpu_metrics=options["allow_cpu_metrics"],
        gpu_metrics_interval=options["metrics_interval_ms"] / 1000
        if options["allow_gpu_metrics"]
        else None,
        access=access,
        observer=_observer(options),
        drain_delay=options["drain_delay_secs"],
        exit_timeout=options["exit_timeout_secs"],
        launcher=Launcher(cuda_ipc=options["cuda_ipc"]),
    )


def _load_options(options: dict[str, Any], paths: dict[str, Path]) -> LoadOptions:
    sizes = (options["cache_config"], options["response_cache_byte_size"], LoadOptions.cache_bytes)
    is_strict = options["disable_auto_complete_config"] or options["strict_model_config"]
    finalize = options["finalize_timeout_secs"]
    if finalize is None:
        finalize = max(Timeouts().finalize, options["exit_timeout_secs"])
    return LoadOptions(
        Hardware(count_gpus(), options["cpu_fallback"]),
        strict_outputs=options["strict_outputs"],
        auto_complete=not is_strict,
        renamed=bool(options["model_name"]),
        config_name=options["model_config_name"],
        cache_bytes=next(size for size in sizes if size is not None),
        stall_seconds=options["stream_stall_timeout_secs"],
        class_name=options["model_class_name"],
        script_args=options["script_args"],
        timeouts=Timeouts(options["load_timeout_secs"], finalize),
        transformers_settings=transformers_flags.read(options),
        hub_paths=tuple(path for source, path in paths.items() if parse(source).protocol == "hf"),
        backend_directory=options["backend_directory"],
        default_max_batch_size=triton_flags.default_max_batch_size(options),
    )


def _observer(options: dict[str, Any]) -> Observer | None:
    exporter = None
    if endpoint := options["otlp_endpoint"]:
        try:
            from inferlane.server.observability.spans import Exporter
        except ImportError as error:
            advice = "pip install 'inferlane[otel]'"
            raise click.UsageError(f"--otlp-endpoint needs {advice} ({error})") from None
        exporter = Exporter(endpoint)
    if exporter or options["log_requests"] or options["log_format"] == "json":
        return Observer(exporter, logs_requests=options["log_requests"])
    return None
