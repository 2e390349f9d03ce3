"""The setting `inferlane.version_weights`, such as "1=90,2=10"."""

import copy
import re
from collections.abc import Collection

from inferlane.core.errors import ConfigError
from inferlane.server.repository.config.settings import VERSION_WEIGHTS, text
from inferlane_protocol.model_config_pb2 import ModelConfig

_ENTRY = re.compile(r"\s*([0-9]{1,18})\s*=\s*([0-9]{1,12}(?:\.[0-9]{1,12})?)\s*")
_POLICY_ADVICE = "; version_policy { all { } } serves every version folder"


def read_weights(config: ModelConfig, versions: Collection[int]) -> dict[str, float]:
    """Empty if the config has none. `versions` are those that are served. Raises ConfigError."""
    if VERSION_WEIGHTS not in config.parameters:
        return {}
    weights: dict[str, float] = {}
    for entry in text(config, VERSION_WEIGHTS).split(","):
        if not (found := _ENTRY.fullmatch(entry)):
            raise weights_error(f'must read like "1=90,2=10", but has {entry.strip()[:80]!r}')
        if (version := int(found[1])) not in versions:
            advice = "" if config.version_policy.HasField("all") else _POLICY_ADVICE
            served = ", ".join(map(str, versions))
            raise weights_error(f"names version {version}, but the model serves {served}{advice}")
        if str(version) in weights:
            raise weights_error(f"names version {version} twice")
        weights[str(version)] = float(found[2])
    if not any(weights.values()):
        raise weights_error("needs a weight above 0")
    return weights


def weights_error(problem: str) -> ConfigError:
    return ConfigError(f"{VERSION_WEIGHTS} {problem}", "parameters", VERSION_WEIGHTS)


def with_weights_of(other: ModelConfig, config: ModelConfig) -> ModelConfig:
    """A copy of `config` that has the other's setting, or like it has none."""
    config = copy.deepcopy(config)
    config.parameters.pop(VERSION_WEIGHTS, None)
    if VERSION_WEIGHTS in other.parameters:
        config.parameters[VERSION_WEIGHTS].CopyFrom(other.parameters[VERSION_WEIGHTS])
    return config
