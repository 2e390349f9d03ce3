"""Every model that the server knows: finding one, its state, and who may load and unload it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from inferlane.core.errors import Code, InferenceError, LoadError, StartupError, invalid, suggestion
from inferlane.core.redaction import redacted
from inferlane.core.request import Servable
from inferlane.pool.pool import Pool
from inferlane.pool.process import Launcher
from inferlane.repository.discovery import find_models
from inferlane.repository.entry import Entry, Served, State, Status
from inferlane.repository.loader import Loader
from inferlane.repository.overrides import Override, check_name
from inferlane.repository.polling import Folders, Poller
from inferlane.repository.roster import Roster
from inferlane.repository.source import LoadOptions
from inferlane.repository.update import Update

_EVERY_MODEL = "*"


class Mode(StrEnum):
    NONE = "none"
    EXPLICIT = "explicit"
    POLL = "poll"


@dataclass(frozen=True)
class Control:
    paths: tuple[Path, ...]
    lone_name: str | None = None
    mode: Mode = Mode.NONE
    initial: tuple[str, ...] = ()  # in explicit mode
    poll_seconds: float = 15.0
    allow_upload: bool = False
    strict_readiness: bool = True
    watch: bool = False  # in poll mode, for an author who is waiting
    debugged: str = ""  # the model that has the terminal


class Repository:
    """Implements `Catalog`. Constructing it raises StartupError."""

    def __init__(self, control: Control, launcher: Launcher, options: LoadOptions) -> None:
        self.control = control
        self.pool = Pool(launcher, self, keeps_spares=control.watch, debugged=control.debugged)
        self.leaving = False  # it reports not ready
        self.closing = False  # and takes no more from clients
        self._options = options
        self._loader = Loader(self.pool, options, self._announce)
        self.cache = self._loader.cache
        self._roster = Roster(self._loader, self._announce)
        self._entries = self._roster.entries
        self._folders = find_models(control.paths, control.lone_name)
        self._changed = asyncio.Event()
        self.started = False
        self._finalizing = False
        self._initial = list(self._folders)
        if control.mode is Mode.EXPLICIT and _EVERY_MODEL not in control.initial:
            self._initial = list(control.initial)
        for name in self._initial:
            if name not in self._folders:
                raise StartupError(self._unknown(name).message)
        if control.debugged and control.debugged not in self._folders:
            near = suggestion(control.debugged, self._folders)
            raise StartupError(f"--debug: no model is named '{control.debugged}'{near}")

    async def load_initial(self) -> list[str]:
        """Load what can be loaded, and return the names of the rest."""
        update = self._new_update(self._folders)
        for name in self._initial:
            update.begin(name)
            self._entries[name].requested = self._entries[name].required = True
        await update.finish()
        self.started = True
        self._announce()
        if self.control.mode is Mode.POLL:
            poller = Poller(self._roster, self._scan, self._new_update)
            if self.control.watch:
                poller.watch(self.control.paths)
            self._roster.spawn(poller.run(self.control.poll_seconds))
        return sorted(update.failures)

    async def load(
        self,
        name: str,
        config: str = "",
        files: Mapping[str, bytes] | None = None,
        *,
        caller: str = "",
    ) -> None:
        self._require_control(name)
        self._require_running(caller)
        if files and not self.control.allow_upload:
            raise invalid(
                f"failed to load '{name}', uploaded files would run as code, so the server takes "
                "them only if it is started with --allow-model-upload"
            )
        override = None
        if config or files:
            override = await asyncio.to_thread(Override, name, config, files or {})
        try:
            folders = await self._scan()
        except StartupError as error:
            raise InferenceError(Code.UNAVAILABLE, f"failed to load '{name}', {error}") from None
        if name not in folders and not files:
            raise self._unknown(name)
        self._require_running(caller)  # the server may have begun to stop meanwhile
        update = self._new_update(folders)
        async with self._waiting(caller, name):
            update.begin(name, override)
            self._entries[name].requested = True
            await update.finish()
        self._announce()
        failures = dict(update.failures)
        if link_failure := self._entries[name].link_failure:
            failures.setdefault(name, link_failure)
        if failures:
            raise _failed(name, failures)

    async def unload(self, name: str, dependents: bool = False, *, caller: str = "") -> None:
        self._require_control(name)
        if caller and self._finalizing:  # as from `finalize`, and every model is on its way out
            return
        self._require_running(caller)
        if entry := self._entries.get(name):
            async with self._waiting(caller, name), entry.lock:
                self._roster.unload(entry, dependents)

    def begin_leaving(self) -> None:
        """Report not ready, and go on serving."""
        self.leaving = True
        self._announce()

    def begin_closing(self) -> None:
        """Report not ready. Models go on serving what has been accepted."""
        self.leaving = self.closing = True
        for served in self.all_served():
            served.servable.begin_closing()
        self._announce()

    async def close(self, seconds: float) -> None:
        """Finalize the models that are loaded, and kill whatever is left after `seconds`."""
        self._finalizing = True
        late = []
        try:
            late = await self._roster.close(seconds)
        finally:
            await self.pool.kill()
            await asyncio.gather(*late)

    def find(self, name: str, version: str) -> Servable:
        if not version and (entry := self._entries.get(name)) and entry.newest:
            return entry.newest
        return self.served(name, version).servable

    def served(self, name: str, version: str) -> Served:
        if version and not (version.isascii() and version.isdigit() and len(version) < 20):
            raise invalid(f"failed to get model version from specified version string '{version}'")
        if entry := self._entries.get(name):
            return entry.served(version)
        if entry := self._known_as(name):
            return entry.served(version)
        if name in self._initial and not self.started:
            raise InferenceError(Code.UNAVAILABLE, f"model '{name}' is still loading")
        advice = (
            "; it has not been loaded" if name in self._folders else suggestion(name, self._folders)
        )
        raise InferenceError(
            Code.NOT_FOUND, f"Request for unknown model: '{name}' is not found{advice}"
        )

    def __contains__(self, name: str) -> bool:
        return name in self._entries or name in self._folders or bool(self._known_as(name))

    def all_served(self, name: str | None = None) -> Iterator[Served]:
        """Each version of the model, or of every model."""
        for key in sorted(self._entries) if name is None else [name]:
            if current := self._entries[key].current:
                yield from current.versions.values()

    async def is_model_ready(self, name: str, version: str) -> bool:
        try:
            return name in self and await self.find(name, version).is_ready()
        except InferenceError:
            return False

    async def wait_until_loaded(self, name: str, waiter: str) -> None:
        entry = self._entries.get(name)
        if entry and entry.loads and not entry.current:
            with contextlib.suppress(InferenceError):
                async with self._waiting(waiter, name), entry.lock:
                    pass

    async def is_ready(self) -> bool:
        if self.leaving or not self.started:
            return False
        if not self.control.strict_readiness:
            return True
        # Whoever asks for a load is told how it went, and the other models are still to be served.
        if any(e.required and e.failure and not e.current for e in self._entries.values()):
            return False
        return all(await asyncio.gather(*(s.servable.is_ready() for s in self.all_served())))

    async def index(self) -> list[Status]:
        if self.control.mode is Mode.EXPLICIT:
            with contextlib.suppress(StartupError):
                await self._scan()
        present = [n for n, e in self._entries.items() if e.current or e.loads or e.failure]
        statuses = [
            status
            for name in sorted({*self._folders, *present})
            for status in (
                self._entries[name].statuses() if name in self._entries else [Status(name)]
            )
        ]
        ready = await asyncio.gather(
            *(self.is_model_ready(status.name, status.version) for status in statuses)
        )
        return [
            status
            if is_ready or status.state is not State.READY
            else status._replace(state=State.UNAVAILABLE, reason="the model is not ready")
            for status, is_ready in zip(statuses, ready, strict=True)
        ]

    def failures(self) -> dict[str, LoadError]:
        return {name: entry.failure for name, entry in self._entries.items() if entry.failure}

    def next_change(self) -> asyncio.Event:
        """Set the next time that a model loads, loses an instance or regains one."""
        return self._changed

    def _known_as(self, name: str) -> Entry | None:
        """A KServe script's old callers use the name that it gave its model."""
        found = [
            entry
            for entry in self._entries.values()
            if name and entry.newest and (plan := entry.newest.spec.plan) and plan.own_name == name
        ]
        return found[0] if len(found) == 1 else None

    def _require_control(self, name: str) -> None:
        if self.control.mode is not Mode.EXPLICIT:
            raise InferenceError(
                Code.UNAVAILABLE,
                "explicit model load / unload is not allowed if polling is enabled; the control "
                f"mode is {self.control.mode}, and it needs --model-control-mode=explicit",
            )
        check_name(name)

    def _require_running(self, caller: str) -> None:
        """A model may still need another, to finish a request that was accepted."""
        if self._finalizing or (self.closing and not caller):
            raise InferenceError(Code.UNAVAILABLE, "the server is shutting down")

    @contextlib.asynccontextmanager
    async def _waiting(self, caller: str, name: str) -> AsyncIterator[None]:
        """Note that a model which is loading waits for another, unless that would never end."""
        entry = self._entries.get(caller)
        if entry is None or not entry.lock.locked():
            yield
            return
        if caller == name or self._roster.chain(name, caller):
            raise invalid(
                f"'{caller}' is loading, and cannot wait for '{name}', which waits for it"
            )
        entry.waits_for.add(name)
        try:
            async with self._loader.spare_slot():
                yield
        finally:
            entry.waits_for.discard(name)

    def _unknown(self, name: str) -> InferenceError:
        return InferenceError(
            Code.NOT_FOUND,
            f"failed to load '{name}', failed to poll from model repository: no folder has that "
            f"name{suggestion(name, self._folders)}",
        )

    def _new_update(self, folders: Folders) -> Update:
        return Update(self._roster, self._loader, self._options, folders)

    async def _scan(self) -> Folders:
        control = self.control
        self._folders = await asyncio.to_thread(find_models, control.paths, control.lone_name)
        return self._folders

    def _announce(self) -> None:
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()


def _failed(name: str, failures: Mapping[str, LoadError]) -> InferenceError:
    """The model's own failure, then those of its members. Tracebacks stay in the log and index."""
    causes = [
        ("" if key == name else f"its member '{key}' failed: ")
        + redacted(str(failures[key]).partition("\nTraceback")[0])
        for key in sorted(failures, key=lambda key: key != name)
    ]
    return invalid(f"load failed for model '{name}': " + "\n".join(causes))
