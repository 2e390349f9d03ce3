"""Decides which worker each instance of a model lives in."""

import asyncio

from inferlane.core.request import Catalog
from inferlane.core.spec import ModelSpec
from inferlane.pool.buffers import SharedMemory
from inferlane.pool.lane import Lane
from inferlane.pool.link import Facilities
from inferlane.pool.process import Launcher
from inferlane.pool.worker import Worker


class Pool:
    def __init__(self, launcher: Launcher, catalog: Catalog) -> None:
        self._facilities = Facilities(launcher, SharedMemory.create(), catalog)
        self._workers: list[Worker] = []

    def place(self, spec: ModelSpec) -> list[Lane]:
        """A lane for each instance. No process starts until a lane is opened."""
        lanes = []
        for instance in spec.instances:
            worker = Worker(self._facilities, spec.name, {}, shared=False)
            self._workers.append(worker)
            lanes.append(Lane(spec, instance, worker))
        return lanes

    async def kill(self) -> None:
        """End every worker that is left."""
        await asyncio.gather(*(worker.kill() for worker in self._workers))
