"""A value made from files, and made again when they change."""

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

_CHECK_SECONDS = 0.5


class WatchedFiles(Generic[T]):
    """The constructor raises StartupError. `parse` takes the contents, and raises ValueError.

    It checks the files on use, so it needs no thread. It compares contents, so it does not
    matter whether files are rewritten, renamed or swapped by a link as Kubernetes does.
    """

    def __init__(self, what: str, paths: Sequence[Path], parse: Callable[..., T]) -> None:
        self._what = what
        self._paths = paths
        self._parse = parse
        self._lock = threading.Lock()  # gRPC asks from its own threads
        self._checked_at = -math.inf
        self._last_error = ""
        try:
            self._contents = self._read()
            self._value = parse(*self._contents)
        except ValueError as error:
            raise StartupError(f"cannot use {what}: {error}") from None

    def __reduce__(self) -> tuple[object, ...]:
        """A front end's process reads and watches the files itself."""
        return type(self), (self._what, self._paths, self._parse)

    def current(self) -> T:
        """The value from the latest valid contents of the files."""
        with self._lock:
            if (now := time.monotonic()) - self._checked_at >= _CHECK_SECONDS:
                self._checked_at = now
                self._refresh()
            return self._value

    def _refresh(self) -> None:
        try:
            if (contents := self._read()) != self._contents:
                self._value = self._parse(*contents)
                self._contents = contents
                _log.info("reloaded %s", self._what)
            self._last_error = ""
        except ValueError as error:
            if str(error) != self._last_error:
                _log.warning("keeping %s from before: %s", self._what, error)
            self._last_error = str(error)

    def _read(self) -> list[bytes]:
        try:
            return [path.read_bytes() for path in self._paths]
        except OSError as error:
            raise ValueError(f"cannot read {error.filename}: {error.strerror}") from None
