"""Every model that the server knows: finding one, its state, and who may load and unload it."""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from inferlane.core.errors import Code, InferenceError, LoadError, StartupError, invalid, suggestion
from inferlane.core.redaction import redacted
from inferlane.core.request import Call, Demand, OnReady, Servable
from inferlane.server.bls.broker import Broker
from inferlane.server.pool.launch import fork_servers
from inferlane.server.pool.launch.process import Launcher
from inferlane.server.pool.pool import Pool
from inferlane.server.repository.directory import Directory
from inferlane.server.repository.discovery.folders import find_models, has_model
from inferlane.server.repository.discovery.overrides import Override, check_name
from inferlane.server.repository.discovery.source import LoadOptions
from inferlane.server.repository.lifecycle.entry import State, Status
from inferlane.server.repository.lifecycle.listing import Listing
from inferlane.server.repository.lifecycle.loader import Loader
from inferlane.server.repository.lifecycle.polling import Folders, Poller
from inferlane.server.repository.lifecycle.roster import Roster
from inferlane.server.repository.lifecycle.update import Update
from inferlane.server.repository.on_demand.residency import Residency
from inferlane.server.repository.on_demand.room import Limits

_EVERY_MODEL = "*"
# How long a fork server waits for its next load. Only on demand is one likely to come.
_FORK_SERVER_SECONDS, _ON_DEMAND_FORK_SERVER_SECONDS = 10.0, 3600.0


class Mode(StrEnum):
    NONE = "none"
    EXPLICIT = "explicit"
    POLL = "poll"
    ON_DEMAND = "on-demand"


_CONTROLLED = (Mode.EXPLICIT, Mode.ON_DEMAND)  # in which a caller may load and unload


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
    limits: Limits = Limits()  # noqa: RUF009 (it is immutable)
    fork_workers: bool = True


class Repository(Directory):
    """Implements `Catalog`, and `Store` for its residency. Constructing it raises StartupError."""

    def __init__(self, control: Control, launcher: Launcher, options: LoadOptions) -> None:
        super().__init__(on_demand=control.mode is Mode.ON_DEMAND)
        idle_seconds = _ON_DEMAND_FORK_SERVER_SECONDS if self.on_demand else _FORK_SERVER_SECONDS
        # With `watch`, spare workers make the imports instead, whichever those are.
        forks = fork_servers.IS_POSSIBLE and control.fork_workers and not control.watch
        self.control = control
        self.broker = Broker(self)
        self._pool = Pool(
            launcher,
            self.broker.open_session,
            options.timeouts,
            keeps_spares=control.watch,
            debugged=control.debugged,
            fork_servers=fork_servers.ForkServers(idle_seconds) if forks else None,
        )
        self.new_worker = self._pool.new_worker
        self.memory = self._pool.memory
        self._options = options
        self._loader = Loader(
            self._pool, options, self._announce, self._on_idle if self.on_demand else None
        )
        self.cache = self._loader.cache
        self._roster = Roster(self._loader, self._announce)
        self._entries = self._roster.entries
        self._folders = find_models(control.paths, control.lone_name)
        models = {folder for folders in self._folders.values() for folder in folders}
        self._repositories = [path for path in control.paths if path not in models]
        self._finalizing = False
        self.residency = Residency(self, self._roster, control.limits, options.config_name)
        self.initial = [] if self.on_demand else list(self._folders)
        if control.mode is Mode.EXPLICIT and _EVERY_MODEL not in control.initial:
            self.initial = list(control.initial)
        for name in self.initial:
            if name not in self._folders:
                raise StartupError(self._unknown(name).message)
        if control.debugged and control.debugged not in self._folders:
            near = suggestion(control.debugged, self._folders)
            raise StartupError(f"--debug: no model is named '{control.debugged}'{near}")

    async def load_initial(self) -> list[str]:
        """Load what can be loaded, and return the names of the rest."""
        update = self._new_update(self._folders)
        for name in self.initial:
            update.begin(name)
            self._entries[name].requested = self._entries[name].required = True
        poller = Poller(self._roster, self._scan, self._new_update)
        if self.control.mode is Mode.POLL:  # already now, so that a load that hangs can be mended
            if self.control.watch:
                poller.watch(self.control.paths)
            self._roster.spawn(poller.run(self.control.poll_seconds))
        if self.on_demand:
            self._pool.prepare()
            self._roster.spawn(self.residency.watch())
        await update.finish()
        poller.after_loads()
        self.started = True
        self._announce()
        if self._roster.wait_for_front_ends:
            await self._roster.wait_for_front_ends()
        return sorted(name for name in update.failures if self._entries[name].failure)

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
        if self.on_demand and (config or files):
            raise invalid(
                f"failed to load '{name}', an override would be lost when the model is evicted; "
                "change its files, or use --model-control-mode=explicit"
            )
        self.residency.backoff.clear(name)
        was_loaded = bool(self.residency.residents.current(name))
        async with self.holding(name, Demand(is_new_work=False, caller=caller)):
            if was_loaded or not self.residency.residents.current(name):
                await self._load(name, config, files, caller)
                if self.on_demand:
                    self.residency.residents.adopt(name)

    async def load_for_callers(self, name: str) -> None:
        if name in self._entries and self._entries[name].failure:  # a member may have come
            with contextlib.suppress(StartupError):
                await self._scan()
        if name not in self._folders:  # it was removed while they waited
            raise self._unknown(name)
        update = self._new_update(self._folders)
        update.begin(name)
        await update.finish(name)
        if error := self._outcome(update, name):
            raise InferenceError(Code.UNAVAILABLE, error.message)

    def hold(self, name: str, demand: Demand, on_ready: OnReady) -> Call:
        if self._finalizing:
            raise InferenceError(Code.UNAVAILABLE, "the server is shutting down")
        if not self.residency.residents.current(name) and self._has_come_or_gone(name):
            with contextlib.suppress(StartupError):
                self._folders = find_models(self.control.paths, self.control.lone_name)
                self._announce()
        return self.residency.hold(name, demand, on_ready)

    async def wait_for(self, name: str, demand: Demand) -> Callable[[], None]:
        ready: asyncio.Future[InferenceError | None] = asyncio.get_running_loop().create_future()
        hold = self.hold(name, demand, lambda e: None if ready.done() else ready.set_result(e))
        try:
            if error := await ready:
                raise error
        except BaseException:
            hold.cancel()
            raise
        return hold.cancel

    def set_paused(self, is_paused: bool) -> None:
        self.is_paused = is_paused
        self._announce()

    async def _load(
        self, name: str, config: str, files: Mapping[str, bytes] | None, caller: str
    ) -> None:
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
        with self._waiting(caller, name):
            update.begin(name, override)
            self._entries[name].requested = True
            await update.finish(name)
        self._announce()
        if failure := self._outcome(update, name):
            raise failure

    def _outcome(self, update: Update, name: str) -> InferenceError | None:
        if name in update.unloaded:
            problem = f"failed to load '{name}', it was unloaded meanwhile"
            return InferenceError(Code.UNAVAILABLE, problem)
        failures = dict(update.failures)
        if link_failure := self._entries[name].link_failure:
            failures.setdefault(name, link_failure)
        return _failed(name, failures) if failures else None

    async def unload(self, name: str, dependents: bool = False, *, caller: str = "") -> None:
        self._require_control(name)
        if caller and self._finalizing:  # as from `finalize`, and every model is on its way out
            return
        self._require_running(caller)
        if entry := self._entries.get(name):
            self._roster.cancel_and_unload(entry, dependents)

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
        self.residency.close()
        late = []
        try:
            late = await self._roster.close(seconds)
        finally:
            await self._pool.kill()
            await asyncio.gather(*late)

    def find(self, name: str, version: str) -> Servable:
        if not version and (entry := self._entries.get(name)) and entry.default:
            return entry.default
        return self.served(name, version).servable

    @property
    def on_disk(self) -> Collection[str]:
        return self._folders

    @property
    def folders(self) -> Folders:
        return self._folders

    def listing(self, name: str) -> Listing | None:
        return entry.listing() if (entry := self._entries.get(name)) else None

    def listings(self) -> Iterator[Listing]:
        # On demand there may be thousands that were once loaded, and every change lists them.
        names = [n for n, e in self._entries.items() if e.current or e.loads or not self.on_demand]
        return (self._entries[name].listing() for name in sorted(names))

    async def wait_until_loaded(self, name: str, waiter: str) -> None:
        entry = self._entries.get(name)
        if entry and entry.loads and not entry.current:
            with contextlib.suppress(InferenceError), self._waiting(waiter, name):
                while entry.loads and not entry.current:
                    await asyncio.wait(entry.loads, return_when=asyncio.FIRST_COMPLETED)

    async def is_ready(self) -> bool:
        if self.leaving or not self.started:
            return False
        if not self.control.strict_readiness:
            return True
        # Whoever asks for a load is told how it went, and the other models are still to be served.
        if any(e.required and e.failure and not e.current for e in self._entries.values()):
            return False
        # A model whose versions have weights is ready while any of them can take the calls.
        models = (
            s for x in self.listings() for s in ([x.split] if x.split else x.versions.values())
        )
        return all(await asyncio.gather(*(served.servable.is_ready() for served in models)))

    async def index(self) -> list[Status]:
        if self.control.mode in _CONTROLLED:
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
        served = [status for status in statuses if status.state is State.READY]
        ready = await asyncio.gather(*(self.is_model_ready(s.name, s.version) for s in served))
        down = {status for status, is_ready in zip(served, ready, strict=True) if not is_ready}
        return [
            status._replace(state=State.UNAVAILABLE, reason="the model is not ready")
            if status in down
            else status
            for status in statuses
        ]

    def failures(self) -> dict[str, LoadError]:
        return {name: entry.failure for name, entry in self._entries.items() if entry.failure}

    def confirm_changes_with(self, wait: Callable[[], Awaitable[None]]) -> None:
        """Until `wait` returns, a load is not logged and a replaced model still serves."""
        self._roster.wait_for_front_ends = wait

    def _require_control(self, name: str) -> None:
        if self.control.mode not in _CONTROLLED:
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

    @contextlib.contextmanager
    def _waiting(self, caller: str, name: str) -> Iterator[None]:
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

    def _has_come_or_gone(self, name: str) -> bool:
        """Since the last scan. Any caller can send an unknown name, so this must be quick."""
        if name in self._folders:
            return not all(map(os.path.exists, self._folders[name]))
        return any(has_model(path, name) for path in self._repositories)

    async def _scan(self) -> Folders:
        control = self.control
        before = self._folders
        self._folders = await asyncio.to_thread(find_models, control.paths, control.lone_name)
        if self._folders.keys() != before.keys():
            self._announce()
        return self._folders

    def _on_idle(self, name: str) -> None:
        self.residency.note_use(name)

    def _announce(self) -> None:
        if self.is_paused:  # a caller's own reload may have ended, which lets that model go
            self.residency.wake()
        self.broker.review_leases()
        super()._announce()


def _failed(name: str, failures: Mapping[str, LoadError]) -> InferenceError:
    """The model's own failure, then those of its members. Tracebacks stay in the log and index."""
    causes = [
        ("" if key == name else f"its member '{key}' failed: ")
        + redacted(str(failures[key]).partition("\nTraceback")[0])
        for key in sorted(failures, key=lambda key: key != name)
    ]
    return invalid(f"load failed for model '{name}': " + "\n".join(causes))
