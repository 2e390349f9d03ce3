"""Every model that the server knows, and the state that each is in."""

import asyncio
import logging
import time
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from inferlane.core.errors import (
    Code,
    ConfigError,
    InferenceError,
    LoadError,
    describe,
    invalid,
    printable,
    suggestion,
)
from inferlane.core.request import Servable
from inferlane.pool.output import log_for_model
from inferlane.pool.pool import Pool
from inferlane.pool.process import Launcher
from inferlane.repository.config_file import CONFIG_NAME
from inferlane.repository.discovery import misplaced_config
from inferlane.repository.loader import Loader, LoadOptions, Served, Source, read_source

_log = logging.getLogger("inferlane")

_PROGRESS_SECONDS = 5.0


class State(StrEnum):
    LOADING = "LOADING"
    READY = "READY"
    UNAVAILABLE = "UNAVAILABLE"


class Status(NamedTuple):
    name: str
    version: str
    state: State
    reason: str


@dataclass
class _Entry:
    folders: list[Path]
    source: Source | None = None
    versions: dict[str, Served] = field(default_factory=dict)  # oldest first
    failure: LoadError | None = None
    settled: asyncio.Event = field(default_factory=asyncio.Event)
    called: set[str] = field(default_factory=set)  # by its warm-up

    def needs(self) -> list[str]:
        return [*self.source.members, *self.called] if self.source else []


class Repository:
    """Implements `Catalog`."""

    def __init__(
        self,
        folders: Mapping[str, list[Path]],
        launcher: Launcher,
        options: LoadOptions,
        *,
        strict_readiness: bool,
    ) -> None:
        self._entries = {name: _Entry(paths) for name, paths in folders.items()}
        self._options = options
        self._strict_readiness = strict_readiness
        self._pool = Pool(launcher, self)
        self._loader = Loader(self._pool, self, options, self._announce)
        self._newest: dict[str, Servable] = {}
        self._changed = asyncio.Event()
        self._loaded = False
        self.closing = False

    async def load_all(self) -> list[str]:
        """Load what can be loaded, and return the names of the rest."""
        for name, entry in self._entries.items():
            self._read(name, entry)
        progress = asyncio.create_task(self._report_progress())
        try:
            async with asyncio.TaskGroup() as loads:
                for name, entry in self._entries.items():
                    if entry.source:
                        loads.create_task(self._load(name, entry, entry.source))
        finally:
            progress.cancel()
        self._loaded = True
        self._announce()
        return [name for name, entry in self._entries.items() if entry.failure]

    def begin_closing(self) -> None:
        """Report not ready. Models go on serving what has been accepted."""
        self.closing = True
        self._announce()

    async def close(self, seconds: float) -> None:
        """Finalize the models that are loaded, and kill whatever is left after `seconds`."""
        sources = [e.source for e in self._entries.values() if e.source and e.versions]
        stops = [asyncio.create_task(source.stop()) for source in sources]
        try:
            if stops and (await asyncio.wait(stops, timeout=seconds))[1]:
                _log.warning("killing the models that did not finalize in time")
        finally:
            await self._pool.kill()
            await asyncio.gather(*stops)

    def find(self, name: str, version: str) -> Servable:
        if not version and (newest := self._newest.get(name)):
            return newest
        return self.served(name, version).servable

    def served(self, name: str, version: str) -> Served:
        if version and not (version.isascii() and version.isdigit() and len(version) < 20):
            raise invalid(f"failed to get model version from specified version string '{version}'")
        unknown = f"Request for unknown model: '{name}'"
        if (entry := self._entries.get(name)) is None:
            advice = suggestion(name, self._entries)
            raise InferenceError(Code.NOT_FOUND, f"{unknown} is not found{advice}")
        if not entry.settled.is_set():
            raise InferenceError(Code.UNAVAILABLE, f"model '{name}' is still loading")
        if not entry.versions:
            which = f"version {version} is not found" if version else "has no available versions"
            cause = "it failed to load, and the repository index says why"
            raise InferenceError(Code.NOT_FOUND, f"{unknown} {which}; {cause}")
        key = str(int(version)) if version else next(reversed(entry.versions))
        if key not in entry.versions:
            raise InferenceError(
                Code.NOT_FOUND,
                f"{unknown} version {key} is not found; it serves {', '.join(entry.versions)}",
            )
        return entry.versions[key]

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def versions(self, name: str) -> list[str]:
        return list(self._entries[name].versions)

    async def is_model_ready(self, name: str, version: str) -> bool:
        try:
            return name in self._entries and await self.find(name, version).is_ready()
        except InferenceError:
            return False

    async def wait_until_loaded(self, name: str, waiter: str) -> None:
        if name in self._entries and name != waiter and not self._chain(name, waiter):
            self._entries[waiter].called.add(name)
            await self._entries[name].settled.wait()

    async def is_ready(self) -> bool:
        if self.closing or not self._loaded:
            return False
        if not self._strict_readiness:
            return True
        return all(status.state is State.READY for status in await self.index())

    async def index(self) -> list[Status]:
        statuses = list(self._load_statuses())
        ready = await asyncio.gather(
            *(self.is_model_ready(status.name, status.version) for status in statuses)
        )
        return [
            status
            if is_ready or status.state is not State.READY
            else status._replace(state=State.UNAVAILABLE, reason="the model is not ready")
            for status, is_ready in zip(statuses, ready, strict=True)
        ]

    def next_change(self) -> asyncio.Event:
        """Set the next time that a model loads, loses an instance or regains one."""
        return self._changed

    def _load_statuses(self) -> Iterator[Status]:
        for name, entry in self._entries.items():
            state = State.READY if entry.settled.is_set() else State.LOADING
            if entry.failure:
                state = State.UNAVAILABLE
            for version in map(str, entry.source.versions) if entry.source else [""]:
                yield Status(name, version, state, printable(str(entry.failure or "")))

    def _read(self, name: str, entry: _Entry) -> None:
        try:
            if len(entry.folders) > 1:
                places = " and ".join(map(str, entry.folders))
                raise LoadError(f"model appears in two or more repositories: {places}")
            [folder] = entry.folders
            if stray := misplaced_config(folder):
                warning = f"{stray} is not read; a config must be at {folder / CONFIG_NAME}"
                log_for_model(name, logging.WARNING, warning)
            entry.source = read_source(name, folder, self._options)
        except Exception as error:
            self._settle(name, entry, _as_load_error(error))

    async def _load(self, name: str, entry: _Entry, source: Source) -> None:
        try:
            if cycle := self._chain(name, name):
                problem = ConfigError(
                    f"ensembles contain each other: {cycle}", "ensemble_scheduling"
                )
                raise source.file.locate(problem)
            for member in source.members:
                if member in self._entries:
                    await self._entries[member].settled.wait()
            log_for_model(name, logging.INFO, "loading")
            started = time.monotonic()
            entry.versions = await self._loader.load(source, self._entries)
        except Exception as error:
            self._settle(name, entry, _as_load_error(error))
            await source.stop()
        else:
            self._newest[name] = next(reversed(entry.versions.values())).servable
            self._settle(name, entry, None)
            settled = sum(other.settled.is_set() for other in self._entries.values())
            seconds = time.monotonic() - started
            progress = f"loaded in {seconds:.1f} s ({settled} of {len(self._entries)})"
            log_for_model(name, logging.INFO, progress)

    def _settle(self, name: str, entry: _Entry, failure: LoadError | None) -> None:
        if failure:
            log_for_model(name, logging.ERROR, f"failed to load: {failure}")
        entry.failure = failure
        entry.settled.set()
        self._announce()

    def _chain(self, start: str, end: str) -> str | None:
        """How the load of one model waits for that of another, if it does."""
        paths, seen = [[start]], set()
        while paths:
            path = paths.pop()
            entry = self._entries.get(path[-1])
            for member in entry.needs() if entry else ():
                if member == end:
                    return " -> ".join([*path, member])
                if member not in seen:
                    seen.add(member)
                    paths.append([*path, member])
        return None

    async def _report_progress(self) -> None:
        started = time.monotonic()
        while True:
            await asyncio.sleep(_PROGRESS_SECONDS)
            pending = [name for name, e in self._entries.items() if not e.settled.is_set()]
            _log.info(
                "still loading after %.0f s: %s", time.monotonic() - started, ", ".join(pending)
            )

    def _announce(self) -> None:
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()


def _as_load_error(error: Exception) -> LoadError:
    """Whatever goes wrong with one model, the others are still to be served."""
    if isinstance(error, LoadError):
        return error
    return LoadError(f"{describe(error)}\n{''.join(traceback.format_exception(error)).rstrip()}")
