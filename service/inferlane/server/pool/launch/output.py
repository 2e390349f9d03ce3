"""Relays what a worker prints to the log, a line at a time and labelled by model."""

import asyncio
import codecs
import logging
import os

from inferlane.server.model_log import log_for_model

_PARTIAL_LINE_SECONDS = 0.2
_MAX_LINE = 64 << 10


class OutputRelay:
    def __init__(self, fd: int, label: str) -> None:
        self._fd = fd
        self._label = label
        self._loop = asyncio.get_running_loop()
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._partial = ""
        self._timer: asyncio.TimerHandle | None = None
        os.set_blocking(fd, False)
        self._loop.add_reader(fd, self._read)

    def close(self) -> None:
        # Bounded, since a process that left the worker's group may still be printing.
        for _ in range(64):
            if not self._read():
                break
        self._flush()
        self._loop.remove_reader(self._fd)
        os.close(self._fd)

    def _read(self) -> bool:
        try:
            data = os.read(self._fd, _MAX_LINE)
        except BlockingIOError:
            return False
        if not data:
            self._loop.remove_reader(self._fd)
            return False
        *lines, self._partial = (self._partial + self._decoder.decode(data)).split("\n")
        if lines:
            self._cancel_timer()
        for line in lines:
            self._emit(line)
        if len(self._partial) > _MAX_LINE:
            self._flush()
        elif self._partial and self._timer is None:
            self._timer = self._loop.call_later(_PARTIAL_LINE_SECONDS, self._flush)
        return True

    def _flush(self) -> None:
        self._cancel_timer()
        partial, self._partial = self._partial, ""
        self._emit(partial)

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _emit(self, line: str) -> None:
        # A progress bar redraws itself after a carriage return; a terminal shows the last one.
        if text := line.rstrip().rpartition("\r")[2]:
            log_for_model(self._label, logging.INFO, text)
