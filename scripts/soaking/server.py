"""Watches the server under soak, and kills its workers and front ends."""

import asyncio
import contextlib
import math
import os
import re
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from soaking.models import VICTIMS

HOST = "127.0.0.1"
PATIENCE = 60.0  # a request that takes longer has hung
MIB = 1 << 20
_FRONT_END = "inferlane.server.front_ends"  # in its command line


class Usage(NamedTuple):
    """Memory in MiB. The arena counts by its file, whose pages need not be mapped anywhere."""

    server: float
    front_ends: float  # those with a process of their own
    workers: float
    arena: float
    descriptors: int


class Server:
    def __init__(self, process: asyncio.subprocess.Process, front_ends: int) -> None:
        self.process = process
        self.front_ends = front_ends
        self.log = ""
        self.kills = self.front_end_kills = 0
        self.whole_since = 0.0  # when the last front end was replaced; infinite while one is down
        self._grew = asyncio.Event()

    async def follow_log(self) -> None:
        assert self.process.stdout
        async for line in self.process.stdout:
            self.log += line.decode(errors="replace")
            self._grew.set()

    async def logged(self, pattern: str, count: int = 1) -> str:
        async with asyncio.timeout(PATIENCE):
            while len(found := re.findall(pattern, self.log, re.MULTILINE)) < count:
                self._grew.clear()
                await self._grew.wait()
        return str(found[-1])

    async def port(self, kind: str) -> int:
        return int(await self.logged(rf"listening for {kind} on \S+:(\d+)"))

    async def kill_a_worker(self) -> None:
        """Returns once it is replaced."""
        name = VICTIMS[self.kills % len(VICTIMS)]
        self._child_named(name).kill()
        self.kills += 1
        await self.logged("restarted '", self.kills)

    async def kill_a_front_end(self) -> None:
        """Returns once it is replaced. The first lives throughout, so that a leak in it shows."""
        name = f"front end {2 + self.front_end_kills % (self.front_ends - 1)}"
        self.whole_since = math.inf
        self._child_named(name).kill()
        self.front_end_kills += 1
        await self.logged("restarted front end", self.front_end_kills)
        self.whole_since = time.monotonic()

    def usage(self) -> Usage:
        server = psutil.Process(self.process.pid)
        front_ends = workers = 0.0
        arena, descriptors = 0, server.num_fds()
        for child, arguments in self._children():
            with contextlib.suppress(psutil.NoSuchProcess):
                descriptors += child.num_fds()
                if _FRONT_END in arguments:
                    front_ends += own_memory(child)
                else:
                    workers += own_memory(child)
        for link in Path(f"/proc/{server.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if "memfd:inferlane" in os.readlink(link):
                    arena = link.stat().st_blocks * 512
        return Usage(own_memory(server), front_ends, workers, arena / MIB, descriptors)

    def _children(self) -> list[tuple[psutil.Process, list[str]]]:
        """With their command lines. An idle fork server may end at any moment."""
        children = []
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                children.append((child, child.cmdline()))
        return children

    def _child_named(self, name: str) -> psutil.Process:
        return next(child for child, arguments in self._children() if name in arguments)


def own_memory(process: psutil.Process) -> float:
    maps = process.memory_maps()
    return float(sum(each.pss for each in maps if "memfd:inferlane" not in each.path) / MIB)
