"""The flags of `tritonserver` that inferlane accepts without acting on, and those it refuses."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import click

_log = logging.getLogger("inferlane")

# Ignoring these costs at most some speed or some telemetry.
_IGNORED = """
    allow-cpu-metrics allow-gpu-metrics allow-metrics backend-config backend-directory
    buffer-manager-thread-count cache-config cache-directory cuda-memory-pool-byte-size
    cuda-virtual-address-size enable-peer-access grpc-http2-max-ping-strikes
    grpc-http2-max-pings-without-data grpc-http2-min-recv-ping-interval-without-data
    grpc-infer-allocation-pool-size grpc-infer-response-compression-level grpc-infer-thread-count
    grpc-keepalive-permit-without-calls grpc-keepalive-time grpc-keepalive-timeout
    grpc-max-connection-age grpc-max-connection-age-grace grpc-max-response-pool-size host-policy
    http-thread-count id log-error log-file log-format log-info log-warning metrics-address
    metrics-config metrics-interval-ms metrics-port min-supported-compute-capability
    model-load-gpu-limit model-load-retry-count model-load-thread-count
    pinned-memory-pool-byte-size rate-limit rate-limit-resource repoagent-directory
    repository-poll-secs response-cache-byte-size trace-config trace-count trace-file trace-level
    trace-log-frequency trace-rate
""".split()  # noqa: SIM905

# Ignoring these would expose the server, or change what it serves. Each maps to the values that
# ask for nothing.
_OFF = ("false", "0", "off")
_REFUSED: dict[str, tuple[str, ...]] = {
    "allow-client-shm": _OFF,
    "allow-sagemaker": _OFF,
    "allow-vertex-ai": _OFF,
    "grpc-header-forward-pattern": (),
    "grpc-restricted-protocol": (),
    "grpc-root-cert": (),
    "grpc-server-cert": (),
    "grpc-server-key": (),
    "grpc-use-ssl": _OFF,
    "grpc-use-ssl-mutual": _OFF,
    "http-header-forward-pattern": (),
    "http-restricted-api": (),
    "load-model": (),
    "model-config-name": (),
    "model-control-mode": ("none",),
    "model-namespacing": _OFF,
    "reuse-grpc-port": _OFF,
    "reuse-http-port": _OFF,
}


def environment_name(flag: str) -> str:
    return "INFERLANE_" + flag.removeprefix("--").replace("-", "_").upper()


def declare(command: Callable[..., None]) -> Callable[..., None]:
    for flag in (*_IGNORED, *_REFUSED):
        option = click.option(
            f"--{flag}",
            multiple=True,
            is_flag=False,
            flag_value="true",
            hidden=True,
            envvar=environment_name(flag),
        )
        command = option(command)
    return command


def review(options: Mapping[str, Any]) -> None:
    def given(flag: str) -> tuple[str, ...]:
        return tuple(options[flag.replace("-", "_")])

    for flag, harmless in _REFUSED.items():
        for value in given(flag):
            if value.lower() not in harmless:
                raise click.UsageError(
                    f"--{flag}={value} is not supported, and the server will not run without "
                    "what it asks for"
                )
    if ignored := [f"--{flag}" for flag in _IGNORED if given(flag)]:
        _log.warning("these flags have no effect here: %s", ", ".join(ignored))
