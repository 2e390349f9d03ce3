"""Watches the server under soak, and kills its workers."""

import asyncio
import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

import psutil

from soaking.models import VICTIMS

HOST = "127.0.0.1"
PATIENCE = 60.0  # a request that takes longer has hung
MIB = 1 << 20


class Usage(NamedTuple):
    """Memory in MiB. The arena counts by its file, whose pages need not be mapped anywhere."""

    front_end: float
    workers: float
    arena: float
    descriptors: int


class Server:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self.process = process
        self.log = ""
        self.kills = 0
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
        workers = psutil.Process(self.process.pid).children()
        next(worker for worker in workers if worker.cmdline()[-1] == name).kill()
        self.kills += 1
        await self.logged("restarted '", self.kills)

    def usage(self) -> Usage:
        front_end = psutil.Process(self.process.pid)
        workers = front_end.children()
        arena = 0
        for link in Path(f"/proc/{front_end.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if "memfd:inferlane" in os.readlink(link):
                    arena = link.stat().st_blocks * 512
        descriptors = sum(process.num_fds() for process in (front_end, *workers))
        return Usage(own_memory(front_end), sum(map(own_memory, workers)), arena / MIB, descriptors)


def own_memory(process: psutil.Process) -> float:
    maps = process.memory_maps()
    return float(sum(each.pss for each in maps if "memfd:inferlane" not in each.path) / MIB)
