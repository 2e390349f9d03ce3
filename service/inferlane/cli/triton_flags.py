"""The flags of `tritonserver` that inferlane accepts without acting on, and those it refuses."""

import logging
import re
from collections.abc import Callable, Mapping
from typing import Any

import click

from inferlane.cli.options import OFF, option, switch
from inferlane.core.spec import DEFAULT_MAX_BATCH_SIZE

_log = logging.getLogger("inferlane")

# Ignoring these costs at most some speed or some telemetry.
_IGNORED = """
    buffer-manager-thread-count cache-directory
    cuda-memory-pool-byte-size cuda-virtual-address-size enable-peer-access
    grpc-infer-allocation-pool-size grpc-infer-thread-count grpc-max-connection-age-grace
    grpc-max-response-pool-size host-policy http-thread-count id metrics-config
    min-supported-compute-capability model-load-gpu-limit model-load-retry-count
    model-load-thread-count pinned-memory-pool-byte-size rate-limit rate-limit-resource
    repoagent-directory sagemaker-port sagemaker-safe-port-range sagemaker-thread-count trace-config
    trace-count trace-file trace-level trace-log-frequency trace-rate vertex-ai-default-model
    vertex-ai-port vertex-ai-thread-count
""".split()  # noqa: SIM905
_BATCH_SIZE_SETTING = re.compile(r"(tensorflow,)?default-max-batch-size=([0-9]{1,9})")
_SWITCHES = ("enable-peer-access",)

# Ignoring these would expose the server, or change what it serves. Each maps to the values that
# leave the feature off, which are accepted.
_REFUSED: dict[str, tuple[str, ...]] = {
    "allow-sagemaker": OFF,
    "allow-vertex-ai": OFF,
    "grpc-restricted-protocol": (),
    "http-restricted-api": (),
    "model-namespacing": OFF,
    "reuse-grpc-port": OFF,
    "reuse-http-port": OFF,
}


def declare(command: Callable[..., None]) -> Callable[..., None]:
    for flag in ("backend-config", *_IGNORED, *_REFUSED):
        is_switch = flag.startswith("allow-") or flag in _SWITCHES or _REFUSED.get(flag) == OFF
        kind = switch if is_switch else option
        command = kind(f"--{flag}", type=str, multiple=True, hidden=True)(command)
    return command


def default_max_batch_size(options: Mapping[str, Any]) -> int:
    """From --backend-config, where TensorFlow's own setting beats that for all backends."""
    found = filter(None, map(_BATCH_SIZE_SETTING.fullmatch, options["backend_config"]))
    sizes = {match[1] or "": int(match[2]) for match in found}
    return sizes.get("tensorflow,", sizes.get("", DEFAULT_MAX_BATCH_SIZE))


def review(options: Mapping[str, Any]) -> None:
    def given(flag: str) -> tuple[str, ...]:
        return tuple(options[flag.replace("-", "_")])

    for flag, harmless in _REFUSED.items():
        for value in given(flag):
            if "restricted" in flag:  # its value is a secret
                raise click.UsageError(
                    f"--{flag} is not supported; restrict calls with --auth-token-file and "
                    "--control-token-file"
                )
            if value.lower() not in harmless:
                raise click.UsageError(
                    f"--{flag}={value} is not supported, and the server will not run without "
                    "what it asks for"
                )
    ignored = [f"--{flag}" for flag in _IGNORED if given(flag)]
    if not all(map(_BATCH_SIZE_SETTING.fullmatch, given("backend-config"))):
        ignored.insert(0, "--backend-config")
    if ignored:
        _log.warning("these flags have no effect here: %s", ", ".join(ignored))
