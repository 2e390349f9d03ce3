"""inferlane's own model settings: the `parameters` whose keys start with `inferlane.`."""

import math

from inferlane.core import hosting
from inferlane.core.errors import ConfigError, suggestion
from inferlane.core.spec import PYTHON, ModelSpec
from inferlane_protocol.model_config_pb2 import ModelConfig

_PREFIX = "inferlane."

MAX_QUEUE_BYTES = _PREFIX + "max_queue_bytes"
EXECUTE_TIMEOUT = _PREFIX + "execute_timeout_secs"
WORKER_GROUP = _PREFIX + "worker_group"
MERGE_REQUESTS = _PREFIX + "merge_requests"
ISOLATE_FAILURES = _PREFIX + "isolate_failures"
_HOSTING = (
    hosting.API_INDEX,
    hosting.ARRAYS,
    hosting.CLASS_NAME,
    hosting.PAYLOAD,
    hosting.SCRIPT_ARGUMENTS,
)
_KEYS = (
    MAX_QUEUE_BYTES,
    EXECUTE_TIMEOUT,
    WORKER_GROUP,
    MERGE_REQUESTS,
    ISOLATE_FAILURES,
    *_HOSTING,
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
    for key, is_set in (
        (MERGE_REQUESTS, spec.merge_requests),
        (ISOLATE_FAILURES, spec.isolate_failures),
    ):
        if is_set and spec.sequences:
            problem = f"{key} cannot be used: each request of a sequence model has its own state"
            raise ConfigError(problem, "parameters", key)
    if spec.steps:
        idle = dict.fromkeys(_KEYS, "on an ensemble; set it on the members")
        del idle[MAX_QUEUE_BYTES]
    elif spec.backend == PYTHON:
        _check_python_settings(config, spec)
        idle = {}
        if spec.merge_requests and not spec.batching:
            idle[MERGE_REQUESTS] = "without dynamic_batching"
        if spec.isolate_failures and not spec.merge_requests:
            idle[ISOLATE_FAILURES] = f"without {MERGE_REQUESTS}"
    elif spec.plan:
        idle = dict.fromkeys((MERGE_REQUESTS, ISOLATE_FAILURES), f"on a {spec.backend} model")
    else:
        idle = {}
    if not spec.plan:
        idle |= dict.fromkeys(_HOSTING, "unless the model is a LitServe or KServe one")
    uncached = "the response cache is never used, since the model reads its callers' headers"
    return [ConfigError(uncached, "response_cache")] * (spec.cached and spec.reads_headers) + [
        ConfigError(f"{key} has no effect {reason}", "parameters", key)
        for key, reason in idle.items()
        if key in config.parameters
    ]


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


def seconds(config: ModelConfig, key: str) -> float:
    """0 if it is not set."""
    value = text(config, key) if key in config.parameters else "0"
    try:
        if 0 <= float(value) < math.inf:
            return float(value)
    except ValueError:
        pass
    raise ConfigError(f"{key} must be a number of seconds, got '{value}'", "parameters", key)
