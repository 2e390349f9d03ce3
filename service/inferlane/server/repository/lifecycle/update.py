"""One pass that brings some models, and the members of those that are ensembles, up to date."""

import asyncio
import contextlib
import logging
import time
import traceback
from collections.abc import Mapping
from pathlib import Path

from inferlane.core import lfs
from inferlane.core.errors import ConfigError, LoadError, describe
from inferlane.server.model_log import log_for_model
from inferlane.server.repository.config.backends import is_ensemble
from inferlane.server.repository.discovery.fingerprint import (
    file_stamps,
    fingerprint,
    lfs_pointers,
    read_code,
)
from inferlane.server.repository.discovery.folders import has_script
from inferlane.server.repository.discovery.overrides import Override
from inferlane.server.repository.discovery.source import LoadOptions, Source, read_source
from inferlane.server.repository.lifecycle import canary
from inferlane.server.repository.lifecycle.entry import Entry, Generation
from inferlane.server.repository.lifecycle.groups import check_group
from inferlane.server.repository.lifecycle.loader import Loader
from inferlane.server.repository.lifecycle.roster import Roster
from inferlane.server.scheduling.cache import Cached

_log = logging.getLogger("inferlane")

_PROGRESS_SECONDS = 5.0
# How long a model that was just unloaded may take to free its ports and memory for its next load.
_FINALIZE_SECONDS = 5.0


class Update:
    """Each model has two tasks. `_attempt` does the load, and an unload or a newer load may cancel
    it. `_follow` is what callers wait for, and it outlives that cancel to report the outcome.
    """

    def __init__(
        self,
        roster: Roster,
        loader: Loader,
        options: LoadOptions,
        folders: Mapping[str, list[Path]],
    ) -> None:
        self._roster = roster
        self._loader = loader
        self._options = options
        self._folders = folders
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._cycles: dict[str, list[str]] = {}
        self._done: set[str] = set()
        self.failures: dict[str, LoadError] = {}
        self.unloaded: set[str] = set()  # while they loaded

    def begin(self, name: str, override: Override | None = None) -> asyncio.Task[None]:
        """A model is loaded again only if its files have changed, or it does not work."""
        if name not in self._tasks:
            entry = self._roster.entries.setdefault(name, Entry(name))
            load = self._roster.spawn(self._attempt(entry, override))
            entry.loads[load] = None
            load.add_done_callback(lambda _: entry.loads.pop(load, None))
            load.add_done_callback(lambda _: self._roster.on_change())
            self._roster.on_change()
            self._tasks[name] = self._roster.spawn(self._follow(entry, load, override))
        return self._tasks[name]

    async def finish(self, only: str = "") -> None:
        """Wait for every model, or only for one, which itself waits for its members."""
        started = time.monotonic()
        while pending := [t for n, t in self._tasks.items() if only in ("", n) and not t.done()]:
            if (await asyncio.wait(pending, timeout=_PROGRESS_SECONDS))[1]:
                names = ", ".join(name for name in sorted(self._tasks) if name not in self._done)
                _log.info("still loading after %.0f s: %s", time.monotonic() - started, names)

    async def _follow(
        self, entry: Entry, load: asyncio.Task[None], override: Override | None
    ) -> None:
        """Wait for the load, or for the newer one that has cancelled it."""
        await asyncio.wait([load])
        if load.cancelled():
            while entry.loads:
                await asyncio.wait(entry.loads)
            if entry.failure:
                self.failures[entry.name] = entry.failure
            elif not entry.current:
                self.unloaded.add(entry.name)
        self._done.add(entry.name)
        if not entry.loads:
            self._roster.relink(entry)
        if override:
            await override.release()

    async def _attempt(self, entry: Entry, override: Override | None) -> None:
        folders = self._folders.get(entry.name, ())
        files, code = await asyncio.to_thread(lambda: (fingerprint(folders), read_code(folders)))
        if override:
            code["the override"] = override.digest
        load = asyncio.current_task()
        assert load
        entry.supersede_loads(load, code)
        async with entry.lock:
            try:
                await self._load(entry, override, None if override else files)
            except Exception as error:  # whatever goes wrong, the other models are served
                entry.failure = self.failures[entry.name] = _as_load_error(error)
                outcome = "to reload, and serves on as it was" if entry.current else "to load"
                log_for_model(entry.name, logging.ERROR, f"failed {outcome}: {entry.failure}")
            except asyncio.CancelledError:
                entry.tried = None  # or the next load could take the old instances for new
                log_for_model(entry.name, logging.INFO, "its load was cancelled")
                raise
            finally:
                entry.waits_for, entry.starting = set(), None

    async def _load(self, entry: Entry, override: Override | None, stamp: int | None) -> None:
        current, unchanged = entry.current, stamp is not None and stamp == entry.tried
        entry.tried = stamp
        folder = (override and override.folder) or self._folder_of(entry)
        if current and unchanged and not entry.failure and self._loader.is_sound(current):
            await self._update_members(entry, current.source)
            for served in current.versions.values():
                if isinstance(served.servable, Cached):
                    served.servable.clear()
            return
        entry.tried_versions = []
        source = read_source(entry.name, folder, self._options, override)
        entry.tried_versions = [str(version) for version in source.versions]
        entry.is_ensemble = is_ensemble(source.config)
        files = await _files_of(source)
        if current and self._needs_only_weights(current, source, hash(files)):
            await canary.change_weights(current, source)
            entry.failure = None
            self._roster.on_new_weights(entry)
            weights = ",".join(f"{version}={w:g}" for version, w in source.weights.items())
            self._roster.log_loaded(entry.name, f"its version weights are now {weights or 'off'}")
            return
        await self._update_members(entry, source)
        log_for_model(entry.name, logging.INFO, "reloading" if entry.current else "loading")
        started = time.monotonic()
        if entry.is_ensemble:
            generation = self._loader.link(entry, source, self._roster.entries)
        else:
            generation = await self._start(entry, source)
        entry.failure = None
        self._roster.install(entry, generation)
        count = f" ({len(self._done) + 1} of {len(self._tasks)})" if len(self._tasks) > 1 else ""
        seconds = time.monotonic() - started
        self._roster.log_loaded(entry.name, f"loaded in {seconds:.1f} s{count}")
        if files is not None:
            # A load may add files. One that has changed meanwhile may be an edit that it missed.
            after = await _files_of(source) or files
            generation.files = (hash(files), hash(after if files <= after else files))

    def _needs_only_weights(self, current: Generation, source: Source, files: int) -> bool:
        """New weights apply even while a version is down, since that is when they are needed."""
        if source.members:  # they may have changed, and linking it again starts no worker
            return False
        if not canary.differs_only_in_weights(current, source):
            return False
        if source.weights != current.source.weights:
            return files in current.files
        return files in current.files[:1] and self._loader.is_sound(current)

    async def _start(self, entry: Entry, source: Source) -> Generation:
        check_group(entry, source, self._roster.entries.values())
        entry.starting = source
        self._roster.on_change()
        for old in list(self._roster.retiring) if entry.current is None else ():
            if old.source.config.name == entry.name:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_FINALIZE_SECONDS):
                        await old.stopped.wait()
        # Only the model knows which files it reads, and its own error would not name the cause.
        pointers = []
        if not source.is_script:
            pointers = await asyncio.to_thread(lfs_pointers, source.folder, source.versions)
        generation = Generation(source)
        try:
            await self._loader.start(entry, generation)
            self._check_siblings(entry, generation)
        except asyncio.CancelledError:
            self._roster.retire(generation)
            raise
        except Exception as error:
            await generation.stop()
            if pointers and isinstance(error, LoadError) and "Git LFS" not in error.summary:
                rest = str(error).removeprefix(error.summary)
                raise LoadError(f"{error.summary}; {_complaint(pointers)}{rest}") from None
            raise
        if pointers:
            log_for_model(entry.name, logging.WARNING, _complaint(pointers))
        return generation

    async def _update_members(self, entry: Entry, source: Source) -> None:
        needed = [owner for name in source.members for owner in self._owners(name)]
        entry.waits_for = {*source.members, *needed} - ({entry.name} - set(source.members))
        if cycle := self._roster.chain(entry.name, entry.name):
            self._cycles.update(dict.fromkeys(cycle, cycle[1:]))
        elif members := [self.begin(name) for name in needed if name != entry.name]:
            await asyncio.wait(members)
        if names := self._cycles.get(entry.name):  # only the last of a cycle to begin finds it
            at = names.index(entry.name)
            way = " -> ".join(names[at:] + names[: at + 1])
            problem = ConfigError(f"ensembles contain each other: {way}", "ensemble_scheduling")
            raise source.file.locate(problem)

    def _check_siblings(self, entry: Entry, generation: Generation) -> None:
        for name in generation.siblings:
            other = self._roster.entries.get(name)
            is_taken = other and other.current and other.sibling_of != entry.name
            if is_taken or name in self._folders:
                raise LoadError(f"the script has a further model, '{name}', whose name is taken")

    def _owners(self, name: str) -> list[str]:
        """The models to bring up to date for a member, which may be a script's further API."""
        if name in self._folders:
            return [name] if self._is_stored(name) else []
        named = [owner for owner in self._folders if name.startswith(f"{owner}_")]
        entry = self._roster.entries.get(name)
        if entry and entry.sibling_of:
            named = [entry.sibling_of]
        # A script names its own models, so any that this pass loads may have it.
        named = named or [o for o in self._tasks if any(map(has_script, self._folders.get(o, ())))]
        return [owner for owner in named if self._is_stored(owner)]

    def _is_stored(self, name: str) -> bool:
        """Whether a member follows its folder. One loaded with an override keeps that."""
        entry = self._roster.entries.get(name)
        return name in self._folders and not (
            entry and entry.current and entry.current.source.override
        )

    def _folder_of(self, entry: Entry) -> Path:
        folders = self._folders[entry.name]
        if len(folders) > 1:
            places = " and ".join(map(str, folders))
            raise LoadError(f"model appears in two or more repositories: {places}")
        return folders[0]


async def _files_of(source: Source) -> frozenset[object] | None:
    """The stamps of all but the config, or None for a model whose versions need no weights."""
    if len(source.versions) < 2 and not source.weights:
        return None
    return await asyncio.to_thread(file_stamps, [source.folder], with_configs=False)


def _complaint(pointers: list[str]) -> str:
    others = f" (like {len(pointers) - 1} more)" if pointers[1:] else ""
    return lfs.complaint(pointers[0] + others)


def _as_load_error(error: Exception) -> LoadError:
    if isinstance(error, LoadError):
        return LoadError(str(error))  # without the frames, which hold the failed generation
    return LoadError(f"{describe(error)}\n{''.join(traceback.format_exception(error)).rstrip()}")
