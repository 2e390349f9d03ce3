"""Checks the config of a `fil` model, as far as that is possible without its file."""

from inferlane.core.errors import ConfigError
from inferlane.core.forests import read_task
from inferlane.server.repository.config.as_json import as_document
from inferlane.server.repository.config.backends import forest_type
from inferlane_protocol.model_config_pb2 import ModelConfig


def check_forest(config: ModelConfig) -> None:
    """Raises ConfigError."""
    forest_type(config)
    read_task(as_document(config))
    if config.max_batch_size < 1:
        problem = "a forest takes rows of features, so it needs a max_batch_size, such as 1024"
        raise ConfigError(problem, "max_batch_size")
