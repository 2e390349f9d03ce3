"""Carries a check past a config's error, by taking out what the error is about."""

import contextlib
import copy
import re
from collections.abc import Callable
from typing import TypeVar

from inferlane.core.errors import ConfigError, LoadError
from inferlane.repository.config_outline import FieldPath
from inferlane_protocol.model_config_pb2 import ModelConfig

T = TypeVar("T")


class Remainder:
    """The paths of its errors are those of the config as it was written."""

    def __init__(self, config: ModelConfig, missing: list[FieldPath]) -> None:
        self.errors: list[LoadError] = []
        self.missing = list(missing)
        self._config = config
        self._positions: dict[str, list[int]] = {}

    def attempt(self, check: Callable[[ModelConfig], T]) -> T | None:
        """What the check gives once it passes. None if it fails for something that must stay."""
        while True:
            try:
                return check(copy.deepcopy(self._config))
            except ConfigError as error:
                written = self.as_written(error)
                self._note(written)
                if not self._take_out(error.path):
                    return None
                self.missing.append(written.path)
            except LoadError as error:
                self._note(error)
                return None
            except OSError as error:
                self._note(LoadError(f"cannot read {error.filename}: {error.strerror}"))
                return None

    def as_written(self, error: ConfigError) -> ConfigError:
        match error.path:
            case (str(field), int(index), *rest) if index < len(self._positions.get(field, ())):
                return ConfigError(str(error), field, self._positions[field][index], *rest)
        return error

    def is_echo(self, error: LoadError) -> bool:
        """Whether it may come only of a field that is missing here, and not of the file."""
        path = error.path if isinstance(error, ConfigError) else ()
        for field in self.missing:
            if path[:1] == field[:1]:
                if path[:2] == field[:2] or len(field) == 1:
                    return True
            elif field[0] not in ("name", "parameters"):  # too common as words
                word = "backend" if field[0] == "platform" else field[0]
                if re.search(rf"\b{word}\b", str(error)):
                    return True
        return False

    def _note(self, error: LoadError) -> None:
        if not self.is_echo(error) and str(error) not in map(str, self._at_same_place(error)):
            self.errors.append(error)

    def _at_same_place(self, error: LoadError) -> list[LoadError]:
        return [e for e in self.errors if getattr(e, "path", ()) == getattr(error, "path", ())]

    def _take_out(self, path: FieldPath) -> bool:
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
