"""Reading a model's config, and adding to it in `auto_complete_config`."""

import json
from typing import Any, TypeAlias

from inferlane.core import datatypes

Json: TypeAlias = dict[str, Any]

_TYPE_NAMES = {datatypes.to_config_name(name) for name in datatypes.STORAGE}
_REQUIRED_KEYS = ("name", "data_type", "dims")


def get_input_config_by_name(model_config: Json, name: str) -> Json | None:
    return _named(model_config.get("input", ()), name)


def get_output_config_by_name(model_config: Json, name: str) -> Json | None:
    return _named(model_config.get("output", ()), name)


def using_decoupled_model_transaction_policy(model_config: Json) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled", False))


def _named(tensors: list[Json], name: str) -> Json | None:
    return next((tensor for tensor in tensors if tensor["name"] == name), None)


class ModelConfig:
    """A config that may be added to. Contradicting the file raises ValueError."""

    def __init__(self, model_config: str) -> None:
        self._model_config: Json = json.loads(model_config)

    def __str__(self) -> str:
        return str(self._model_config)

    def as_dict(self) -> Json:
        return self._model_config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        configured = self._model_config.get("max_batch_size", 0)
        if configured > max_batch_size:
            raise ValueError(
                f"the config file has max_batch_size {configured}, "
                f"but auto_complete_config says that the model takes only {max_batch_size}"
            )
        self._model_config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        for scheduler in ("sequence_batching", "ensemble_scheduling"):
            if scheduler in self._model_config:
                raise ValueError(
                    f"the config file has {scheduler}, so dynamic_batching cannot be added"
                )
        self._model_config.setdefault("dynamic_batching", {})

    def add_input(self, input: Json) -> None:
        self._add("input", input, (*_REQUIRED_KEYS, "optional"))

    def add_output(self, output: Json) -> None:
        self._add("output", output, _REQUIRED_KEYS)

    def set_model_transaction_policy(self, transaction_policy_dict: Json) -> None:
        if unknown := transaction_policy_dict.keys() - {"decoupled"}:
            raise ValueError(f"a transaction policy has only 'decoupled', got {sorted(unknown)}")
        policy = self._model_config.setdefault("model_transaction_policy", {})
        for key, value in transaction_policy_dict.items():
            if policy.setdefault(key, value) != value:
                raise ValueError(
                    f"the config file has {key} {policy[key]}, but auto_complete_config has {value}"
                )

    def _add(self, section: str, tensor: Json, allowed: tuple[str, ...]) -> None:
        label = f"{section} {tensor.get('name', '')!r}"
        if unknown := tensor.keys() - set(allowed):
            raise ValueError(f"{label} may have only {list(allowed)}, got {sorted(unknown)}")
        if missing := [key for key in _REQUIRED_KEYS if key not in tensor]:
            raise ValueError(f"{label} is missing {missing}")
        if tensor["data_type"] not in _TYPE_NAMES:
            raise ValueError(f"{label} has the unknown data_type {tensor['data_type']!r}")
        tensors = self._model_config.setdefault(section, [])
        existing = _named(tensors, tensor["name"])
        if existing is None:
            tensors.append(tensor)
            return
        offered = {**tensor, "dims": list(tensor["dims"])}
        for key, value in offered.items():
            configured = existing.get(key)
            if configured not in (None, "TYPE_INVALID", [], value):
                raise ValueError(
                    f"{label} has {key} {configured} in the config file, "
                    f"but {value} in auto_complete_config"
                )
        existing.update(offered)
