"""The settings of a transformers model: from the command line, their form, and remote code."""

from collections.abc import Mapping

from inferlane.core.errors import ConfigError
from inferlane.core.text_models import TASKS
from inferlane.server.repository.config import files, settings
from inferlane_protocol.model_config_pb2 import ModelConfig

TRUST_REMOTE_CODE = "inferlane.trust_remote_code"

_CHOICES = {
    "inferlane.task": TASKS,
    "inferlane.dtype": ("float32", "bfloat16", "float16", "auto"),
}
_COUNTS = ("inferlane.kv_cache_bytes", "inferlane.max_running_requests", settings.MAX_BATCH_TOKENS)


def check_text_settings(config: ModelConfig) -> None:
    """Raises ConfigError. The worker reads them before the rest of the config is checked."""
    settings.flag(config, TRUST_REMOTE_CODE)
    for key in _COUNTS:
        settings.positive_integer(config, key, 0)
    for key, choices in _CHOICES.items():
        if (
            key in config.parameters
            and (value := settings.text(config, key)).lower() not in choices
        ):
            problem = f"{key} must be one of {', '.join(choices)}, got '{value}'"
            raise ConfigError(problem, "parameters", key)


def with_settings(values: Mapping[str, str]) -> ModelConfig:
    config = ModelConfig()
    fill_settings(config, values)
    return config


def fill_settings(config: ModelConfig, values: Mapping[str, str]) -> None:
    for key, value in values.items():
        if key not in config.parameters:
            config.parameters[key].string_value = value


def refuse_remote_code(config: ModelConfig, values: Mapping[str, str]) -> None:
    """For a config that the model's publisher wrote, who cannot give the operator's consent."""
    if settings.flag(with_settings(values), TRUST_REMOTE_CODE):
        return
    for key, is_set in (TRUST_REMOTE_CODE, settings.flag), (files.ENVIRONMENT, settings.text):
        if is_set(config, key):
            raise ConfigError(
                f"{key} would run code from the Hub; to allow that, give --trust-remote-code",
                *("parameters", key),
            )
