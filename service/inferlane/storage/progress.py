"""Logs how far a download is."""

import contextlib
import logging
import threading
from pathlib import Path
from typing import Self

from rich.filesize import decimal

_INTERVAL_SECONDS = 2

_log = logging.getLogger(__name__)


class Progress:
    """It watches the file grow, since not every store's library reports its progress."""

    def __init__(self, source: str, incoming: Path, sizes: list[int | None]) -> None:
        self.finished_bytes = 0
        self._source, self._incoming = source, incoming
        self._total = "an unknown size" if None in sizes else decimal(sum(filter(None, sizes)))
        self._count = len(sizes)
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._report, daemon=True)

    def __enter__(self) -> Self:
        files = f"{self._count} file{'s' * (self._count != 1)}"
        _log.info("downloading %s: %s, %s", self._source, files, self._total)
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._ended.set()
        self._thread.join()

    def _report(self) -> None:
        while not self._ended.wait(_INTERVAL_SECONDS):
            done = self.finished_bytes
            with contextlib.suppress(OSError):
                status = self._incoming.stat()
                done += min(status.st_size, status.st_blocks * 512)  # parts may come out of order
            _log.info("downloading %s: %s of %s", self._source, decimal(done), self._total)
