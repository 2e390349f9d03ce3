"""Tells whether the worker that exported a tensor is still there."""

import atexit
import fcntl
import os


class Liveness:
    """Each exporter locks one byte of a file that all workers inherit.

    The kernel drops a dying process's locks before it closes the process's GPU, and a forked child
    does not inherit them. A process id would still look alive after its memory had gone.
    """

    def __init__(self, fd: int) -> None:
        self._fd = fd
        os.set_inheritable(fd, False)
        self.own = int.from_bytes(os.urandom(7), "little")  # never used by another worker
        fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, self.own)
        atexit.register(self.resign)  # Python's exit hooks run before CUDA's

    def resign(self) -> None:
        """From now on nothing that this worker has exported is trusted."""
        fcntl.lockf(self._fd, fcntl.LOCK_UN, 1, self.own)

    def is_alive(self, exporter: int) -> bool:
        """Of another process."""
        try:
            fcntl.lockf(self._fd, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, exporter)
        except (BlockingIOError, PermissionError):
            return True
        fcntl.lockf(self._fd, fcntl.LOCK_UN, 1, exporter)
        return False
