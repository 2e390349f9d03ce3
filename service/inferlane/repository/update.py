"""One pass that brings some models, and the members of those that are ensembles, up to date."""

import asyncio
import contextlib
import logging
import time
import traceback
from collections.abc import Hashable, Mapping
from pathlib import Path

from inferlane.core import lfs
from inferlane.core.errors import ConfigError, LoadError, describe
from inferlane.pool.output import log_for_model
from inferlane.repository.backends import is_ensemble
from inferlane.repository.discovery import has_script
from inferlane.repository.entry import Entry, Generation
from inferlane.repository.fingerprint import fingerprint, lfs_pointers
from inferlane.repository.groups import check_group
from inferlane.repository.loader import Loader
from inferlane.repository.overrides import Override
from inferlane.repository.roster import Roster
from inferlane.repository.source import LoadOptions, Source, read_source
from inferlane.scheduling.cache import Cached

_log = logging.getLogger("inferlane")

_PROGRESS_SECONDS = 5.0
# How long a model that was just unloaded may take to free its ports and memory for its next load.
_FINALIZE_SECONDS = 5.0


class Update:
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

    def begin(self, name: str, override: Override | None = None) -> asyncio.Task[None]:
        """A model is loaded again only if its files have changed, or it does not work."""
        if name not in self._tasks:
            entry = self._roster.entries.setdefault(name, Entry(name))
            entry.loads += 1
            self._tasks[name] = self._roster.spawn(self._update(entry, override))
        return self._tasks[name]

    async def finish(self) -> None:
        started = time.monotonic()
        while pending := {name: task for name, task in self._tasks.items() if not task.done()}:
            if (await asyncio.wait(pending.values(), timeout=_PROGRESS_SECONDS))[1]:
                names = ", ".join(name for name in sorted(self._tasks) if name not in self._done)
                _log.info("still loading after %.0f s: %s", time.monotonic() - started, names)

    async def _update(self, entry: Entry, override: Override | None) -> None:
        try:
            async with entry.lock:
                try:
                    await self._load(entry, override)
                except Exception as error:  # whatever goes wrong, the other models are served
                    entry.failure = self.failures[entry.name] = _as_load_error(error)
                    outcome = "to reload, and serves on as it was" if entry.current else "to load"
                    log_for_model(entry.name, logging.ERROR, f"failed {outcome}: {entry.failure}")
                finally:
                    entry.waits_for, entry.starting = set(), None
        finally:
            entry.loads -= 1
            self._done.add(entry.name)
        if not entry.loads:
            self._roster.relink(entry)
        if override:
            await override.release()

    async def _load(self, entry: Entry, override: Override | None) -> None:
        folder = (override and override.folder) or self._folder_of(entry)
        stamp = None if override else (folder, await asyncio.to_thread(fingerprint, folder))
        current, unchanged = entry.current, stamp is not None and stamp == entry.tried
        entry.tried = stamp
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
        log_for_model(entry.name, logging.INFO, f"loaded in {seconds:.1f} s{count}")

    async def _start(self, entry: Entry, source: Source) -> Generation:
        check_group(entry, source, self._roster.entries.values())
        entry.starting = source
        for old in list(self._roster.retiring) if entry.current is None else ():
            if old.source.config.name == entry.name:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(old.stopped.wait(), _FINALIZE_SECONDS)
        # Only the model knows which files it reads, and its own error would not name the cause.
        pointers = []
        if not source.is_script:
            pointers = await asyncio.to_thread(lfs_pointers, source.folder, source.versions)
        generation = Generation(source)
        try:
            await self._loader.start(entry, generation)
            self._check_siblings(entry, generation)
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
        # A KServe script names its own models, so any that this pass loads may have it.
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
            entry.tried = tuple(folders)
            places = " and ".join(map(str, folders))
            raise LoadError(f"model appears in two or more repositories: {places}")
        return folders[0]


def stamps(folders: Mapping[str, list[Path]]) -> dict[str, Hashable]:
    """What `Entry.tried` would be after loading each model now."""
    return {
        name: (paths[0], fingerprint(paths[0])) if len(paths) == 1 else tuple(paths)
        for name, paths in folders.items()
    }


def _complaint(pointers: list[str]) -> str:
    others = f" (like {len(pointers) - 1} more)" if pointers[1:] else ""
    return lfs.complaint(pointers[0] + others)


def _as_load_error(error: Exception) -> LoadError:
    if isinstance(error, LoadError):
        return LoadError(str(error))  # without the frames, which hold the failed generation
    return LoadError(f"{describe(error)}\n{''.join(traceback.format_exception(error)).rstrip()}")
