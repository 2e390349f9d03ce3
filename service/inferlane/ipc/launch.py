"""What a child of the server is told when it starts, and how it is tied to its parent."""

import contextlib
import fcntl
import json
import os
import select
import signal
from collections.abc import Sequence
from typing import Any, NamedTuple

ENVIRONMENT_KEY = "_INFERLANE_WORKER"
# Models use SIGUSR1 and SIGUSR2 for themselves.
STACKS_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGUSR2 + 2) - 2
EXIT_CANNOT_FORK = 71


class Launch(NamedTuple):
    channel_fd: int
    fork_fd: int  # for descriptors: forked children's channels go out, and links come in
    lifeline_fd: int  # reaches end of file when the front end is gone
    arena_fd: int | None
    region: int
    shared: bool  # whether it holds several lanes
    imports: Sequence[str]
    has_terminal: bool
    exporters_fd: int | None  # with CUDA IPC, the file in which each worker holds a lock
    is_fork_server: bool = False  # it gets `ForkRequest`s on `fork_fd`

    @property
    def fds(self) -> list[int]:
        return [getattr(self, name) for name in self._fd_fields()]

    def with_fds(self, fds: Sequence[int]) -> "Launch":
        """For a process that has received `fds` under other numbers."""
        numbers: dict[str, Any] = dict(zip(self._fd_fields(), fds, strict=True))
        return self._replace(**numbers)

    def dump(self) -> str:
        return json.dumps(self)

    @classmethod
    def load(cls, text: str) -> "Launch":
        return cls(*json.loads(text))

    def _fd_fields(self) -> list[str]:
        return [n for n, value in self._asdict().items() if n.endswith("_fd") and value is not None]


class ForkRequest(NamedTuple):
    """With it come a pipe for the worker's pid, the pipe for its output, and the launch's fds."""

    launch: str
    label: str
    imports: Sequence[str]


def die_with_parent(lifeline_fd: int) -> None:
    """Have the kernel kill this process and its children when the pipe's other end closes.

    This works even if a model has blocked the interpreter. Only Linux offers it. Elsewhere the
    process ends itself when its channel closes, provided that it can still run Python.
    """
    if hasattr(fcntl, "F_SETSIG"):
        with contextlib.suppress(OSError):
            fcntl.fcntl(lifeline_fd, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline_fd, fcntl.F_SETOWN, -os.getpid())
            fcntl.fcntl(lifeline_fd, fcntl.F_SETFL, os.O_ASYNC)
    # A parent that has died already sends no signal.
    lifeline = select.poll()
    lifeline.register(lifeline_fd, select.POLLHUP)
    if lifeline.poll(0):
        os._exit(1)
