"""inferlane's own model settings: the `parameters` whose keys start with `inferlane.`."""

from inferlane.core.errors import ConfigError, suggestion
from inferlane_protocol.model_config_pb2 import ModelConfig

_PREFIX = "inferlane."

MAX_QUEUE_BYTES = _PREFIX + "max_queue_bytes"
_KEYS = (MAX_QUEUE_BYTES,)


def unknown_settings(config: ModelConfig) -> list[ConfigError]:
    """Warnings and not errors, so that a repository for a later release still loads."""
    return [
        ConfigError(f"parameter {key} is unknown{suggestion(key, _KEYS)}", "parameters", key)
        for key in sorted(config.parameters)
        if key.startswith(_PREFIX) and key not in _KEYS
    ]


def text(config: ModelConfig, key: str) -> str:
    return config.parameters[key].string_value.strip() if key in config.parameters else ""


def positive_integer(config: ModelConfig, key: str, default: int) -> int:
    if key not in config.parameters:
        return default
    value = text(config, key)
    if not (value.isascii() and value.isdigit() and len(value) < 20 and int(value)):
        raise ConfigError(f"{key} must be a whole number above 0, got '{value}'", "parameters", key)
    return int(value)
