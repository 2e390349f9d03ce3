"""Finds every error in a config, by removing each faulty field and checking again."""

import contextlib
import copy
import re
from collections.abc import Callable
from typing import TypeVar

from inferlane.core.errors import ConfigError, LoadError
from inferlane.server.repository.config.outline import FieldPath
from inferlane_protocol.model_config_pb2 import ModelConfig

T = TypeVar("T")


class PrunedConfig:
    """A config that loses its faulty fields. `errors` and `missing` use the original's paths."""

    def __init__(self, config: ModelConfig, missing: list[FieldPath]) -> None:
        self.errors: list[LoadError] = []
        self.missing = list(missing)
        self._config = config
        self._positions: dict[str, list[int]] = {}

    def run_until_passing(self, check: Callable[[ModelConfig], T]) -> T | None:
        """The check's result once it passes. None if an error names no field to remove."""
        while True:
            try:
                return check(copy.deepcopy(self._config))
            except ConfigError as error:
                written = self.as_written(error)
                self._record(written)
                if not self._remove(error.path):
                    return None
                self.missing.append(written.path)
            except LoadError as error:
                self._record(error)
                return None
            except OSError as error:
                self._record(LoadError(f"cannot read {error.filename}: {error.strerror}"))
                return None

    def as_written(self, error: ConfigError) -> ConfigError:
        match error.path:
            case (str(field), int(index), *rest) if index < len(self._positions.get(field, ())):
                return ConfigError(str(error), field, self._positions[field][index], *rest)
        return error

    def is_side_effect(self, error: LoadError) -> bool:
        """Whether the error may come from removing a field, and not from the user's file."""
        path = _path_of(error)
        for field in self.missing:
            if path[:1] == field[:1]:
                if path[:2] == field[:2] or len(field) == 1:
                    return True
            elif field[0] not in ("name", "parameters"):  # too common as words
                word = "backend" if field[0] == "platform" else field[0]
                if re.search(rf"\b{word}\b", str(error)):
                    return True
        return False

    def _record(self, error: LoadError) -> None:
        known = [(str(each), _path_of(each)) for each in self.errors]
        if (str(error), _path_of(error)) not in known and not self.is_side_effect(error):
            self.errors.append(error)

    def _remove(self, path: FieldPath) -> bool:
        config, before = self._config, copy.deepcopy(self._config)
        if not path:
            return False
        field, part = str(path[0]), path[1] if path[1:] else None
        value = getattr(config, field)
        if isinstance(part, int) and part < len(value):
            del self._positions.setdefault(field, list(range(len(value))))[part], value[part]
        elif field == "parameters" and part in value:
            del value[part]
        elif isinstance(part, str) and field != "parameters":
            with contextlib.suppress(ValueError):
                value.ClearField(part)
        if config == before:
            config.ClearField(field)  # type: ignore[arg-type]
        return config != before


def _path_of(error: LoadError) -> FieldPath:
    return error.path if isinstance(error, ConfigError) else ()
