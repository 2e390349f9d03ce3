"""What the server knows of one model: what serves it now, and how its last load went."""

import asyncio
import contextlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from inferlane.core.errors import Code, InferenceError, LoadError, printable
from inferlane.core.request import Servable
from inferlane.core.statistics import Statistics
from inferlane.pool.lane import Lane
from inferlane.pool.process import Launcher
from inferlane.repository.source import Source
from inferlane_protocol.model_config_pb2 import ModelConfig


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


class Served(NamedTuple):
    servable: Servable
    config: ModelConfig


@dataclass(eq=False)
class Generation:
    """One load of a model. Once replaced, it lives on until its work is done."""

    source: Source
    versions: dict[str, Served] = field(default_factory=dict)  # oldest first
    lanes: list[Lane] = field(default_factory=list)
    # The models for a script's further APIs, until they are installed.
    siblings: "dict[str, Generation]" = field(default_factory=dict)
    holds: contextlib.AsyncExitStack = field(default_factory=contextlib.AsyncExitStack)
    environment: tuple[Path, Launcher] | None = None
    members: "dict[str, Generation]" = field(default_factory=dict)
    users: "set[Generation]" = field(default_factory=set)  # the ensembles that hold it
    stopped: asyncio.Event = field(default_factory=asyncio.Event)
    _stopping: asyncio.Task[None] | None = None

    @property
    def newest(self) -> Servable:
        return next(reversed(self.versions.values())).servable

    def contains(self, name: str) -> bool:
        return name in self.members or any(m.contains(name) for m in self.members.values())

    async def retire(self) -> None:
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
        await asyncio.gather(*(lane.stop() for lane in self.lanes))
        self.lanes = []
        await asyncio.gather(*(sibling.stop() for sibling in self.siblings.values()))
        await self.holds.aclose()
        for member in self.members.values():
            member.users.discard(self)
        self.stopped.set()


@dataclass(eq=False)
class Entry:
    name: str
    current: Generation | None = None
    newest: Servable | None = None  # of `current`
    starting: Source | None = None  # what its workers are being started from
    failure: LoadError | None = None  # of the last load, even if `current` serves on
    link_failure: LoadError | None = None  # why an ensemble keeps its old members
    tried: Hashable = None  # what the last load was made from
    tried_versions: list[str] = field(default_factory=list)
    known_versions: set[str] = field(default_factory=set)  # all that were ever served
    statistics: dict[str, Statistics] = field(default_factory=dict)
    is_ensemble: bool = False
    sibling_of: str = ""  # the model with whose script it is loaded and unloaded
    requested: bool = False  # by name, and not only as a member
    required: bool = False  # for the server to be ready
    loads: int = 0  # that run or wait
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    waits_for: set[str] = field(default_factory=set)  # the models that its load needs

    def served(self, version: str) -> Served:
        unknown = f"Request for unknown model: '{self.name}'"
        if self.current is None and self.loads:
            raise InferenceError(Code.UNAVAILABLE, f"model '{self.name}' is still loading")
        if self.current is None:
            which = f"version {version} is not found" if version else "has no available versions"
            cause = "it failed to load, and the repository index says why"
            if not self.failure:
                cause = "it was unloaded"
            raise InferenceError(Code.NOT_FOUND, f"{unknown} {which}; {cause}")
        versions = self.current.versions
        key = str(int(version)) if version else next(reversed(versions))
        if key not in versions:
            raise InferenceError(
                Code.NOT_FOUND,
                f"{unknown} version {key} is not found; it serves {', '.join(versions)}",
            )
        return versions[key]

    def statuses(self) -> Iterator[Status]:
        serving = self.current.versions if self.current else {}
        tried = self.tried_versions if self.loads or self.failure else []
        failure = printable(str(self.failure or self.link_failure or ""))
        for version in sorted({*self.known_versions, *tried}, key=int) or [""]:
            is_tried = version in tried or not tried
            if version in serving:
                reason = f"a reload failed: {failure}" if failure and is_tried else ""
                yield Status(self.name, version, State.READY, reason)
            elif self.loads and is_tried:
                yield Status(self.name, version, State.LOADING)
            else:
                reason = failure if failure and is_tried else "unloaded"
                yield Status(self.name, version, State.UNAVAILABLE, reason)
