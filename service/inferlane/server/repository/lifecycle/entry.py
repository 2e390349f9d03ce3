"""What the server knows of one model: what serves it now, and how its last load went."""

import asyncio
import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from inferlane.core.errors import LoadError, printable
from inferlane.core.request import Servable
from inferlane.core.statistics import Statistics
from inferlane.server.pool.instance import Instance
from inferlane.server.pool.launch.process import Launcher
from inferlane.server.repository.discovery.fingerprint import CodeDigests, was_edited
from inferlane.server.repository.discovery.source import Source
from inferlane.server.repository.lifecycle.listing import Listing, Served


class State(StrEnum):
    NEVER_LOADED = ""
    LOADING = "LOADING"
    READY = "READY"
    UNAVAILABLE = "UNAVAILABLE"


class Status(NamedTuple):
    name: str
    version: str = ""
    state: State = State.NEVER_LOADED
    reason: str = ""


@dataclass(eq=False)
class Generation:
    """One load of a model. Once replaced, it lives on until its work is done."""

    source: Source
    versions: dict[str, Served] = field(default_factory=dict)  # oldest first
    failed: dict[str, LoadError] = field(default_factory=dict)  # versions that weights do without
    split: Served | None = None
    watcher: asyncio.Task[None] | None = None  # of the split's versions
    # Fingerprints of all but its config, from before and after the load, which may write files.
    files: tuple[int, ...] = ()
    instances: list[Instance] = field(default_factory=list)
    supervisors: dict[Instance, asyncio.Task[None]] = field(default_factory=dict)
    # The models for a script's further APIs, until they are installed.
    siblings: "dict[str, Generation]" = field(default_factory=dict)
    holds: contextlib.AsyncExitStack = field(default_factory=contextlib.AsyncExitStack)
    environment: tuple[Path, Launcher] | None = None
    members: "dict[str, Generation]" = field(default_factory=dict)
    linked: dict[str, Servable] = field(default_factory=dict)  # each member's default at the time
    users: "set[Generation]" = field(default_factory=set)  # the ensembles that hold it
    stopped: asyncio.Event = field(default_factory=asyncio.Event)
    _stopping: asyncio.Task[None] | None = None

    @property
    def newest(self) -> Servable:
        return next(reversed(self.versions.values())).servable

    @property
    def default(self) -> Servable:
        """For the calls that name no version."""
        return self.split.servable if self.split else self.newest

    def contains(self, name: str) -> bool:
        return name in self.members or any(m.contains(name) for m in self.members.values())

    async def stop_instances(self, first: int = 0) -> None:
        """Those from this place in the list on."""
        instances = self.instances[first:]
        supervisors = [self.supervisors[each] for each in instances if each in self.supervisors]
        for instance in instances:
            instance.mark_broken("was unloaded")
        for supervisor in supervisors:
            supervisor.cancel()
        await asyncio.gather(*supervisors, return_exceptions=True)
        await asyncio.gather(*(instance.close() for instance in instances))
        del self.instances[first:]
        self.supervisors = {i: task for i, task in self.supervisors.items() if i not in instances}

    async def retire(self) -> None:
        for instance, supervisor in self.supervisors.items():
            if not instance.is_up:  # its restart is a load like any other, and may hang
                supervisor.cancel()
                instance.mark_broken("was unloaded or reloaded while it restarted")
        while self.users:
            await next(iter(self.users)).stopped.wait()
        for served in self.versions.values():
            await served.servable.drained()
        await self.stop()

    async def stop(self) -> None:
        """Once, although a server that stops may ask again in the middle of `finalize`."""
        self._stopping = self._stopping or asyncio.create_task(self._stop())
        await asyncio.shield(self._stopping)

    async def _stop(self) -> None:
        if self.watcher:
            self.watcher.cancel()
        await self.stop_instances()
        await asyncio.gather(*(sibling.stop() for sibling in self.siblings.values()))
        await self.holds.aclose()
        for member in self.members.values():
            member.users.discard(self)
        self.stopped.set()


@dataclass(eq=False)
class Entry:
    name: str
    current: Generation | None = None
    default: Servable | None = None  # of `current`
    starting: Source | None = None  # what its workers are being started from
    failure: LoadError | None = None  # of the last load, even if `current` serves on
    link_failure: LoadError | None = None  # why an ensemble keeps its old members
    tried: int | None = None  # the fingerprint of the last load, unless it had an override
    tried_versions: list[str] = field(default_factory=list)
    known_versions: set[str] = field(default_factory=set)  # all that were ever served
    statistics: dict[str, Statistics] = field(default_factory=dict)
    is_ensemble: bool = False
    sibling_of: str = ""  # the model with whose script it is loaded and unloaded
    requested: bool = False  # by name, and not only as a member
    required: bool = False  # for the server to be ready
    # The loads that run or wait for the lock, oldest first, each with its code once that is read.
    loads: dict[asyncio.Task[None], CodeDigests | None] = field(default_factory=dict)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    waits_for: set[str] = field(default_factory=set)  # the models that its load needs

    def supersede_loads(self, newer: asyncio.Task[None], code: CodeDigests) -> None:
        """Cancel the older loads of other code, so that one that hangs is not waited for."""
        self.loads[newer] = code
        for task in itertools.takewhile(lambda task: task is not newer, self.loads):
            if (earlier := self.loads[task]) is not None and was_edited(earlier, code):
                task.cancel()

    def cancel_loads(self) -> None:
        while self.loads:
            self.loads.popitem()[0].cancel()

    def listing(self) -> Listing:
        versions = self.current.versions if self.current else {}
        backend = self.starting.config.backend if self.starting else ""
        split = self.current.split if self.current else None
        return Listing(self.name, versions, split, bool(self.loads), bool(self.failure), backend)

    def statuses(self) -> Iterator[Status]:
        serving = self.current.versions if self.current else {}
        tried = self.tried_versions if self.loads or self.failure else []
        failure = printable(str(self.failure or self.link_failure or ""))
        failed = self.current.failed if self.current else {}
        for version in sorted({*self.known_versions, *tried, *failed}, key=int) or [""]:
            is_tried = version in tried or not tried
            if version in serving:
                reason = f"a reload failed: {failure}" if failure and is_tried else ""
                yield Status(self.name, version, State.READY, reason)
            elif self.loads and is_tried:
                yield Status(self.name, version, State.LOADING)
            elif version in failed:
                yield Status(self.name, version, State.UNAVAILABLE, printable(str(failed[version])))
            else:
                reason = failure if failure and is_tried else "unloaded"
                yield Status(self.name, version, State.UNAVAILABLE, reason)
