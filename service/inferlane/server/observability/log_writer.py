"""Writes the log from a thread, so that its destination cannot hold the server up."""

import atexit
import contextlib
import io
import logging
import os
import queue
import select
import threading
from typing import Any

_MAX_WAITING_BYTES = 8 << 20
_EXIT_SECONDS = 2.0

_log = logging.getLogger("inferlane")


class LogWriter(io.RawIOBase):
    """A stream whose `write` never waits and never fails.

    Lines wait in a bounded queue for the one thread that touches the destination. Those that find
    the queue full, or that the destination refuses, are dropped and counted. The count is logged
    after the next write that succeeds. At the exit, the thread has a short time to finish.
    """

    def __init__(self, fd: int) -> None:
        self.dropped_lines = 0
        self._fd = fd
        self._queue: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._waiting_bytes = 0
        self._lock = threading.RLock()  # a signal handler or a finalizer may write during a write
        self._is_mid_line = False  # the destination took only the start of a line
        self._is_exiting = self._has_ended = False
        self._thread = threading.Thread(target=self._run, name="log", daemon=True)

    def start(self) -> None:
        self._thread.start()
        atexit.register(self._finish)

    def as_text(self, encoding: str) -> io.TextIOWrapper:
        raw: Any = self  # typeshed wants a buffered stream
        return io.TextIOWrapper(raw, encoding, "backslashreplace", line_buffering=True)

    def writable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return os.isatty(self._fd)

    def fileno(self) -> int:
        return 2  # for native code and child processes, which must not wait for `_fd`

    def write(self, data: Any) -> int:
        data = bytes(data)
        if self._has_ended:  # Python is shutting down, and runs no other thread
            with contextlib.suppress(OSError):
                os.write(self.fileno(), data)
            return len(data)
        with self._lock:
            if self._waiting_bytes < _MAX_WAITING_BYTES:
                self._waiting_bytes += len(data)
                self._queue.put(data)
            else:
                self.dropped_lines += data.count(b"\n")
        return len(data)

    def _run(self) -> None:
        reported = 0
        while not (self._is_exiting and self._queue.empty()):
            first = self._queue.get()
            data = b"".join([first, *(self._queue.get() for _ in range(self._queue.qsize()))])
            refused = self._send(data)
            with self._lock:
                self._waiting_bytes -= len(data)
                self.dropped_lines += refused.count(b"\n")
            if data and not refused and reported < self.dropped_lines:
                reported = self.dropped_lines
                _log.warning("the log could not be written; lines dropped so far: %d", reported)

    def _send(self, data: bytes) -> bytes:
        """Returns what the destination refused, as a closed pipe or a full disk does."""
        rest = memoryview(data)
        try:
            if self._is_mid_line:
                os.write(self._fd, b"\n")
                self._is_mid_line = False
            while rest:
                try:
                    rest = rest[os.write(self._fd, rest) :]
                except BlockingIOError:  # whoever opened it made it non-blocking
                    select.select([], [self._fd], [])
        except OSError:
            if written := len(data) - len(rest):
                self._is_mid_line = data[written - 1] != ord("\n")
        return bytes(rest)

    def _finish(self) -> None:
        self._is_exiting = True
        self._queue.put(b"")
        self._thread.join(_EXIT_SECONDS)
        self._has_ended = not self._thread.is_alive()
