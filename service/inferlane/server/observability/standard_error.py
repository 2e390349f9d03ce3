"""Keeps everything that the process prints to standard error from waiting for a reader."""

import atexit
import os
import stat
import sys
import threading

from inferlane.server.observability.log_writer import LogWriter

_FD = 2
_EXIT_SECONDS = 0.1


def take_over() -> LogWriter | None:
    """Returns None, and changes nothing, if it is closed or the caller has replaced it."""
    original = sys.__stderr__
    if original is None or sys.stderr is not original:
        return None
    writer = LogWriter(os.dup(_FD))
    writer.start()
    sys.stderr = writer.as_text(original.encoding)
    # Native code, such as gRPC's, writes to the descriptor. Where possible it goes on doing so
    # directly, since no thread of ours would live to relay the last words before a crash.
    if not stat.S_ISREG(os.fstat(_FD).st_mode):
        try:
            # Opened anew, since a duplicate would share its flags with other processes.
            unblocked = os.open(f"/proc/self/fd/{_FD}", os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
        except OSError:  # a socket, or another user's pipe
            unblocked = _pipe_to(writer)
        os.dup2(unblocked, _FD)
        os.close(unblocked)
    return writer


def _pipe_to(writer: LogWriter) -> int:
    reading, writing = os.pipe()
    os.set_blocking(writing, False)  # whoever writes may hold the GIL, which the relay needs

    def relay() -> None:
        with open(reading, "rb") as lines:
            for line in lines:
                writer.write(line)

    def finish() -> None:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), _FD)
        thread.join(_EXIT_SECONDS)  # a child process may keep the pipe open

    thread = threading.Thread(target=relay, name="standard error", daemon=True)
    thread.start()
    atexit.register(finish)
    return writing
