"""A value made from files, which follows them as they change."""

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Generic, TypeVar

from inferlane.core.errors import StartupError

T = TypeVar("T")

_log = logging.getLogger("inferlane")

_LOOK_SECONDS = 0.5


class Watched(Generic[T]):
    """Constructing it raises StartupError. `parse` takes the contents, and raises ValueError.

    It looks when it is used, so it needs no thread, and it compares contents, so it does not
    matter whether files are rewritten, renamed or swapped by a link as Kubernetes does.
    """

    def __init__(self, what: str, paths: Sequence[Path], parse: Callable[..., T]) -> None:
        self._what = what
        self._paths = paths
        self._parse = parse
        self._lock = threading.Lock()  # gRPC asks from its own threads
        self._looked = -math.inf
        self._complaint = ""
        try:
            self._contents = self._read()
            self._value = parse(*self._contents)
        except ValueError as error:
            raise StartupError(f"cannot use {what}: {error}") from None

    def current(self) -> T:
        """The last one that the files gave."""
        with self._lock:
            if (now := time.monotonic()) - self._looked >= _LOOK_SECONDS:
                self._looked = now
                self._refresh()
            return self._value

    def _refresh(self) -> None:
        try:
            if (contents := self._read()) != self._contents:
                self._value = self._parse(*contents)
                self._contents = contents
                _log.info("reloaded %s", self._what)
            self._complaint = ""
        except ValueError as error:
            if str(error) != self._complaint:
                _log.warning("keeping %s from before: %s", self._what, error)
            self._complaint = str(error)

    def _read(self) -> list[bytes]:
        try:
            return [path.read_bytes() for path in self._paths]
        except OSError as error:
            raise ValueError(f"cannot read {error.filename}: {error.strerror}") from None
