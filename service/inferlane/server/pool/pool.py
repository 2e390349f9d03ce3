"""Decides which worker each instance of a model lives in."""

import asyncio
import contextlib
import functools
import os
import weakref
from dataclasses import replace

from inferlane.core.spec import InstanceSpec, ModelSpec, Timeouts
from inferlane.server.pool.buffers import SharedMemory
from inferlane.server.pool.cuda_ipc import IpcAvailability
from inferlane.server.pool.instance import Instance, Threads
from inferlane.server.pool.interfaces import OpenPeer
from inferlane.server.pool.launch import cpus
from inferlane.server.pool.launch.environments import Environments
from inferlane.server.pool.launch.fork_servers import ForkServers, shared_imports
from inferlane.server.pool.launch.process import Launcher
from inferlane.server.pool.spares import Spares
from inferlane.server.pool.worker import Worker

# Streams overlap only within a process, so by default a GPU's instances share a worker.
_DEFAULT_GPU_GROUP = "gpu"


class Pool:
    def __init__(
        self,
        launcher: Launcher,
        open_peer: OpenPeer,
        timeouts: Timeouts,
        keeps_spares: bool,
        debugged: str,
        fork_servers: ForkServers | None,
    ) -> None:
        self._fork_servers = fork_servers
        self.environments = Environments()
        self.memory = SharedMemory.create()
        self._cuda_ipc = IpcAvailability() if launcher.cuda_ipc else None
        self._open_peer = open_peer
        self._launcher = launcher
        self._timeouts = timeouts
        self._spares = Spares() if keeps_spares else None
        self._debugged = debugged
        self._cpus = cpus.available_cpus()
        self._workers: weakref.WeakSet[Worker] = (
            weakref.WeakSet()
        )  # a live connection keeps its own
        self._groups = weakref.WeakValueDictionary[tuple[str, int, Launcher], Worker]()

    def prepare(self) -> None:
        """Get ready to start a small model's worker at short notice."""
        if self._fork_servers:
            with contextlib.suppress(OSError):  # the first load tries again
                self._fork_servers.start(_with_threads(self._launcher, self._cpus))

    def place(
        self, spec: ModelSpec, imports: list[str] | None, launcher: Launcher | None = None
    ) -> list[Instance]:
        """The model's instances. No process starts until one is opened.

        `imports` are its `heavy_imports`, and `launcher` is that of its own environment.
        """
        launcher = launcher or self._launcher
        instances = spec.instances
        if spec.name == self._debugged:  # two prompts cannot share a terminal
            instances = instances[:1]
        share = max(1, self._cpus // len(instances))
        threads = Threads(share, cpus.user_set_threads(os.environ))
        timeouts = self._timeouts.for_model(spec)
        worker_for = functools.partial(self._worker_for, spec, imports, share, launcher)
        return [Instance(spec, each, worker_for(each), threads, timeouts) for each in instances]

    def new_worker(self, label: str, launcher: Launcher | None = None) -> Worker:
        launcher = launcher or self._launcher
        cuda_ipc = self._cuda_ipc if launcher.cuda_ipc else None
        self._workers.add(worker := Worker(label, launcher, self.memory, self._open_peer, cuda_ipc))
        return worker

    async def kill(self) -> None:
        """End every worker that is left, and remove the environments that were unpacked."""
        kills = [worker.kill() for worker in list(self._workers)]
        if self._fork_servers:  # a worker that is yet to be forked ends with its fork server
            kills.append(self._fork_servers.close())
        await asyncio.gather(*kills)
        await self.environments.close()

    def _worker_for(
        self,
        spec: ModelSpec,
        imports: list[str] | None,
        threads: int,
        launcher: Launcher,
        instance: InstanceSpec,
    ) -> Worker:
        group = spec.worker_group or (_DEFAULT_GPU_GROUP if spec.has_streams(instance) else "")
        has_terminal = spec.name == self._debugged
        group = "" if has_terminal else group

        fork = None
        if self._fork_servers and launcher is self._launcher and not has_terminal:
            # A group's later members may have to prepare an import that its first does not.
            shared = [] if group else shared_imports(imports or [])
            fork = functools.partial(self._fork_servers.fork, shared)

        def new_worker(imports: list[str]) -> Worker:
            own = replace(
                _with_threads(launcher, threads),
                imports=imports,
                shared=bool(group),
                has_terminal=has_terminal,
                fork=fork,
            )
            return self.new_worker(f"group {group}" if group else spec.name, own)

        if group:
            # A group has a worker for each GPU. Its CPU instances join the one of GPU 0.
            key = (group, instance.device_id, launcher)
            return self._groups.get(key) or self._groups.setdefault(key, new_worker([]))
        if self._spares:
            place = (spec.name, spec.version, instance.name, threads, launcher)
            return self._spares.exchange(place, imports, new_worker)
        return new_worker([])


def _with_threads(launcher: Launcher, threads: int) -> Launcher:
    variables = {**launcher.variables, **cpus.thread_environment(threads, os.environ)}
    return replace(launcher, variables=variables)
