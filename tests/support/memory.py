"""Watches how much memory a server and its workers take."""

import contextlib
import os
import threading

import psutil

MB = 1_000_000


def memory_of(server):
    """Private pages, and those of the arena once however many processes map them."""
    front = psutil.Process(server.process.pid)
    total = 0
    for process in (front, *front.children()):
        with contextlib.suppress(psutil.NoSuchProcess):
            info = process.memory_info()
            total += info.rss - info.shared
    return total + arena_bytes(server)


def arena_bytes(server):
    arenas = {}
    for entry in os.scandir(f"/proc/{server.process.pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            if "memfd:inferlane" in os.readlink(entry.path):
                arenas[entry.stat().st_ino] = entry.stat().st_blocks * 512
    return sum(arenas.values())


class Growth:
    """A context manager. `peak` is the most that was added meanwhile."""

    def __init__(self, server):
        self.peak = 0
        self._server = server
        self._start = memory_of(server)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._sample)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self._stop.set()
        self._thread.join()

    def _sample(self):
        while not self._stop.wait(0.01):
            self.peak = max(self.peak, memory_of(self._server) - self._start)
