"""Decides which worker each instance of a model lives in."""

import asyncio
import os
import weakref
from dataclasses import replace

from inferlane.core.request import Catalog
from inferlane.core.spec import InstanceSpec, ModelSpec
from inferlane.pool import cpus
from inferlane.pool.buffers import SharedMemory
from inferlane.pool.environments import Environments
from inferlane.pool.facilities import Facilities
from inferlane.pool.imports import heavy_imports
from inferlane.pool.lane import Lane, Threads
from inferlane.pool.process import Launcher
from inferlane.pool.spares import Spares
from inferlane.pool.worker import Worker

# Streams overlap only within a process, so the lanes of one GPU share one unless told otherwise.
_DEFAULT_GPU_GROUP = "gpu"


class Pool:
    def __init__(
        self, launcher: Launcher, catalog: Catalog, *, keeps_spares: bool, debugged: str
    ) -> None:
        self.facilities = Facilities(SharedMemory.create(), catalog)
        self.environments = Environments()
        self._launcher = launcher
        self._spares = Spares() if keeps_spares else None
        self._debugged = debugged
        self._cpus = cpus.available_cpus()
        self._workers: weakref.WeakSet[Worker] = weakref.WeakSet()  # a live link keeps its own
        self._groups = weakref.WeakValueDictionary[tuple[str, int, Launcher], Worker]()

    def place(self, spec: ModelSpec, launcher: Launcher | None = None) -> list[Lane]:
        """A lane for each instance. No process starts until a lane is opened."""
        launcher = launcher or self._launcher
        instances = spec.instances
        if spec.name == self._debugged:  # two prompts cannot share a terminal
            instances = instances[:1]
        share = max(1, self._cpus // len(instances))
        threads = Threads(share, cpus.user_set_threads(os.environ))
        return [
            Lane(spec, instance, self._worker_for(spec, instance, share, launcher), threads)
            for instance in instances
        ]

    async def kill(self) -> None:
        """End every worker that is left, and remove the environments that were unpacked."""
        await asyncio.gather(*(worker.kill() for worker in list(self._workers)))
        await self.environments.close()

    def _worker_for(
        self, spec: ModelSpec, instance: InstanceSpec, threads: int, launcher: Launcher
    ) -> Worker:
        group = spec.worker_group or (_DEFAULT_GPU_GROUP if spec.has_streams(instance) else "")
        has_terminal = spec.name == self._debugged
        group = "" if has_terminal else group

        def new_worker(imports: list[str]) -> Worker:
            variables = {**launcher.variables, **cpus.thread_environment(threads, os.environ)}
            worker = Worker(
                self.facilities,
                f"group {group}" if group else spec.name,
                replace(launcher, variables=variables, imports=imports, has_terminal=has_terminal),
                shared=bool(group),
            )
            self._workers.add(worker)
            return worker

        if group:
            # A group has a worker for each GPU. Its CPU instances join the one of GPU 0.
            key = (group, instance.device_id, launcher)
            return self._groups.get(key) or self._groups.setdefault(key, new_worker([]))
        if self._spares:
            place = (spec.name, spec.version, instance.name, threads, launcher)
            return self._spares.exchange(place, heavy_imports(spec), new_worker)
        return new_worker([])
