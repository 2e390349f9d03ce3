"""Keeps grpc.aio's polling thread on the event loop's core while a stream has a backlog.

Each write waits for that thread to report it done, so the loop and the thread take turns. On
different cores each turn has to wake a sleeping core, which on a virtual machine can cost more than
the write. The loop is never pinned, since the threads and workers that it starts inherit its cores.
"""

import asyncio
import contextlib
import ctypes
import os
import threading

# Short, since another process may take the core while the loop sleeps.
_PINNED_SECONDS = 0.005
_LIBC = ctypes.PyDLL(None)  # its calls keep the GIL


class Poller:
    """It does nothing outside Linux, or with a release of grpcio that has no such thread."""

    def __init__(self) -> None:
        """The thread exists from when a grpc.aio server is made."""
        threads = (thread for thread in threading.enumerate() if "_poll_wrapper" in thread.name)
        self._thread = next(threads, None) if hasattr(os, "sched_setaffinity") else None
        self._core: int | None = None

    def pin_to_loop(self) -> None:
        if self._thread and (core := _LIBC.sched_getcpu()) not in (self._core, -1):
            if self._core is None:
                asyncio.get_running_loop().call_later(_PINNED_SECONDS, self._unpin)
            self._core = core
            self._allow({core})

    def _unpin(self) -> None:
        self._core = None
        self._allow(os.sched_getaffinity(0))

    def _allow(self, cores: set[int]) -> None:
        if (thread := self._thread) and thread.native_id and thread.is_alive():
            with contextlib.suppress(OSError):  # a sandbox may forbid it
                os.sched_setaffinity(thread.native_id, cores)
