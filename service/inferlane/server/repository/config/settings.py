"""inferlane's own model settings: the `parameters` whose keys start with `inferlane.`."""

import contextlib
import math
from typing import TypeVar

from inferlane.core.errors import ConfigError, suggestion
from inferlane.core.padding import LENGTH_AXIS, OUTPUT_LENGTH_AXIS, PAD_VALUE
from inferlane.core.spec import PYTHON, TRANSFORMERS, ModelSpec
from inferlane.server.repository.config import hosted
from inferlane_protocol.model_config_pb2 import ModelConfig

T = TypeVar("T")

_PREFIX = "inferlane."

MAX_QUEUE_BYTES = _PREFIX + "max_queue_bytes"
EXECUTE_TIMEOUT = _PREFIX + "execute_timeout_secs"
LOAD_TIMEOUT = _PREFIX + "load_timeout_secs"
FINALIZE_TIMEOUT = _PREFIX + "finalize_timeout_secs"
STUCK_TIMEOUT = _PREFIX + "stuck_timeout_secs"
WORKER_GROUP = _PREFIX + "worker_group"
MERGE_REQUESTS = _PREFIX + "merge_requests"
ISOLATE_FAILURES = _PREFIX + "isolate_failures"
MAX_BATCH_TOKENS = _PREFIX + "max_batch_tokens"
END_WITH_STREAM = _PREFIX + "end_sequence_with_stream"
VERSION_WEIGHTS = _PREFIX + "version_weights"
_FOR_PADDING = (LENGTH_AXIS, PAD_VALUE, OUTPUT_LENGTH_AXIS)
# The worker reads these, since only it knows the model.
_FOR_TRANSFORMERS = tuple(
    _PREFIX + name
    for name in ("task", "dtype", "trust_remote_code", "kv_cache_bytes", "max_running_requests")
)
_KEYS = (
    MAX_QUEUE_BYTES,
    EXECUTE_TIMEOUT,
    LOAD_TIMEOUT,
    FINALIZE_TIMEOUT,
    STUCK_TIMEOUT,
    WORKER_GROUP,
    MERGE_REQUESTS,
    ISOLATE_FAILURES,
    MAX_BATCH_TOKENS,
    END_WITH_STREAM,
    VERSION_WEIGHTS,
    *_FOR_PADDING,
    *_FOR_TRANSFORMERS,
    *hosted.SETTINGS,
)
_FORCE_CPU = "FORCE_CPU_ONLY_INPUT_TENSORS"


def unknown_settings(config: ModelConfig) -> list[ConfigError]:
    """Warnings and not errors, so that a repository for a later release still loads."""
    return [
        ConfigError(f"parameter {key} is unknown{suggestion(key, _KEYS)}", "parameters", key)
        for key in sorted(config.parameters)
        if key.startswith(_PREFIX) and key not in _KEYS
    ]


def text(config: ModelConfig, key: str) -> str:
    return config.parameters[key].string_value.strip() if key in config.parameters else ""


def flag(config: ModelConfig, key: str) -> bool:
    value = text(config, key)
    if key in config.parameters and value.lower() not in ("true", "false", "1", "0"):
        raise ConfigError(f"{key} must be true or false, got '{value}'", "parameters", key)
    return value.lower() in ("true", "1")


def check_settings(config: ModelConfig, spec: ModelSpec) -> list[ConfigError]:
    """Raises for a setting that cannot work, and returns warnings of those that do nothing."""
    if spec.cached and (spec.decoupled or spec.sequences):
        kind = "decoupled" if spec.decoupled else "sequence"
        problem = f"Response cache does not currently support a {kind} model; turn it off"
        raise ConfigError(problem, "response_cache")
    modes = {MERGE_REQUESTS: spec.merge_requests, ISOLATE_FAILURES: spec.isolate_failures}
    for key, is_set in modes.items():
        if is_set and spec.sequences:
            problem = f"{key} cannot be used: each request of a sequence model has its own state"
            raise ConfigError(problem, "parameters", key)
    idle: dict[str, str] = {}
    if spec.steps:
        idle = dict.fromkeys(_KEYS, "on an ensemble; set it on the members")
        del idle[MAX_QUEUE_BYTES], idle[VERSION_WEIGHTS]
    elif spec.backend == PYTHON:
        _check_python_settings(config, spec)
        if spec.merge_requests and not spec.batching:
            idle[MERGE_REQUESTS] = "without dynamic_batching"
        if spec.isolate_failures and not spec.merge_requests:
            idle[ISOLATE_FAILURES] = f"without {MERGE_REQUESTS}"
    elif spec.backend in hosted.HOSTED:
        idle = dict.fromkeys(modes, f"on a {spec.backend} model")
    if not spec.steps:
        idle |= _idle_length_settings(config, spec)
    if not (spec.steps or spec.sequences):
        idle[END_WITH_STREAM] = "without sequence_batching"
    if spec.backend not in hosted.HOSTED:
        idle |= dict.fromkeys(hosted.SETTINGS, hosted.ONLY_FOR_HOSTED)
    warnings = []
    if spec.cached and spec.signature.reads_metadata:
        problem = "the response cache is never used, since the model reads its callers' headers"
        warnings.append(ConfigError(problem, "response_cache"))
    return warnings + [
        ConfigError(f"{key} has no effect {reason}", "parameters", key)
        for key, reason in idle.items()
        if key in config.parameters
    ]


def _idle_length_settings(config: ModelConfig, spec: ModelSpec) -> dict[str, str]:
    if config.backend == TRANSFORMERS:
        return dict.fromkeys(_FOR_PADDING, "on a transformers model, which pads its own tokens")
    idle = dict.fromkeys(_FOR_TRANSFORMERS, "unless the backend is transformers")
    keys = (MAX_BATCH_TOKENS, *_FOR_PADDING)
    if config.backend in hosted.HOSTED:
        idle |= dict.fromkeys(keys, f"on a {config.backend} model")
    elif not (spec.pads or LENGTH_AXIS in config.parameters):
        idle |= dict.fromkeys(keys, f"without {LENGTH_AXIS}")
    return idle


def _check_python_settings(config: ModelConfig, spec: ModelSpec) -> None:
    if _FORCE_CPU in config.parameters and text(config, _FORCE_CPU) not in ("yes", "no"):
        message = f"{_FORCE_CPU} must be yes or no, got '{text(config, _FORCE_CPU)}'"
        raise ConfigError(message, "parameters", _FORCE_CPU)
    if spec.merge_requests and (spec.decoupled or not spec.max_batch_size):
        reason = (
            "the responses of a decoupled model cannot be split by rows"
            if spec.decoupled
            else "requests have no rows to be joined by unless max_batch_size is above 0"
        )
        raise ConfigError(
            f"{MERGE_REQUESTS} cannot be used: {reason}", "parameters", MERGE_REQUESTS
        )


def positive_integer(config: ModelConfig, key: str, default: int) -> int:
    if key not in config.parameters:
        return default
    value = text(config, key)
    if not (value.isascii() and value.isdigit() and len(value) < 20 and int(value)):
        raise ConfigError(f"{key} must be a whole number above 0, got '{value}'", "parameters", key)
    return int(value)


def seconds(config: ModelConfig, key: str, default: T) -> float | T:
    if key not in config.parameters:
        return default
    value = text(config, key)
    with contextlib.suppress(ValueError):
        if 0 <= float(value) < math.inf:
            return float(value)
    raise ConfigError(f"{key} must be a number of seconds, got '{value}'", "parameters", key)
