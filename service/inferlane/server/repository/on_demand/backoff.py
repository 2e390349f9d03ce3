"""Keeps a model whose load has failed from being loaded again by every request."""

import math
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from inferlane.core.errors import InferenceError

_MAX_DELAY_SECONDS = 60.0


class _Failure(NamedTuple):
    error: InferenceError
    models: tuple[str, ...]  # itself, and an ensemble's members
    files: list[int]  # as the load left them
    attempts: int
    until: float


def delay(failures: int) -> float:
    return min(2.0 ** min(failures - 1, 16), _MAX_DELAY_SECONDS)


class Backoff:
    """A change to the model's files ends the wait. `fingerprint` gives that of a model's files."""

    def __init__(self, fingerprint: Callable[[str], int]) -> None:
        self._fingerprint = fingerprint
        self._failures: dict[str, _Failure] = {}

    def note(
        self, name: str, parts: Iterable[str], error: InferenceError, *, is_final: bool
    ) -> None:
        count = self._failures[name].attempts + 1 if name in self._failures else 1
        until = math.inf if is_final else time.monotonic() + delay(count)
        models = tuple({name, *parts})
        self._failures[name] = _Failure(error, models, self._files(models), count, until)

    def clear(self, name: str) -> None:
        self._failures.pop(name, None)

    def check(self, name: str) -> None:
        """Raises the last load's error, unless it is time for another."""
        if (failure := self._failures.get(name)) is None:
            return
        left = failure.until - time.monotonic()
        if left > 0 and failure.files == self._files(failure.models):
            when = "" if left == math.inf else f" in {math.ceil(left)} s, or"
            error = failure.error
            raise InferenceError(
                error.code, f"{error.message}; it is tried again{when} once its files change"
            )

    def _files(self, models: Iterable[str]) -> list[int]:
        return [self._fingerprint(name) for name in models]
