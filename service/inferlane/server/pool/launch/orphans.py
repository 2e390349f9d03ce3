"""Reaps the processes that models left behind while this process was a subreaper."""

import asyncio
import contextlib
import os
from pathlib import Path

_SECONDS = 2.0


class Orphans:
    """Whoever starts a child collects its status at once, so a zombie that stays is nobody's."""

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._timer: asyncio.TimerHandle | None = None

    def reap_later(self) -> None:
        if not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_SECONDS, self._reap)

    def _reap(self) -> None:
        self._timer, zombies = None, _zombies()
        for pid in zombies & self._seen:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
        self._seen = zombies - self._seen
        if self._seen:
            self.reap_later()


def _zombies() -> set[int]:
    found, own = set(), b"%d" % os.getpid()
    with contextlib.suppress(ChildProcessError):
        if os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):  # /proc is slow to read
            for name in filter(str.isdigit, os.listdir("/proc")):
                with contextlib.suppress(OSError):  # it has just gone
                    status = Path("/proc", name, "stat").read_bytes().rpartition(b")")[2]
                    if status.split()[:2] == [b"Z", own]:
                        found.add(int(name))
    return found
