"""Swaps a model's generations, so that no request finds it missing or loses its model."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from inferlane.core.errors import LoadError
from inferlane.pool.output import log_for_model
from inferlane.repository.entry import Entry, Generation
from inferlane.repository.loader import Loader

T = TypeVar("T")

_log = logging.getLogger("inferlane")


class Roster:
    def __init__(self, loader: Loader, on_change: Callable[[], None]) -> None:
        self.entries: dict[str, Entry] = {}
        self.retiring: set[Generation] = set()
        self.installs = 0
        self._loader = loader
        self._on_change = on_change
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """A task that outlives whoever asked for it, but not the server."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def install(self, entry: Entry, generation: Generation) -> None:
        old, entry.current, entry.newest = entry.current, generation, generation.newest
        if override := generation.source.override:
            override.retain()
            generation.holds.push_async_callback(override.release)
        entry.link_failure = None
        self.installs += 1
        entry.known_versions.update(generation.versions)
        entry.statistics = {version: entry.statistics[version] for version in generation.versions}
        if old:
            for version, served in generation.versions.items():
                if version in old.versions:
                    served.servable.succeed(old.versions[version].servable)
                elif served.servable is entry.newest:
                    served.servable.succeed(old.newest)
            self.retire(old)
        siblings, generation.siblings = generation.siblings, {}
        for gone in self._siblings_of(entry):
            if gone.name not in siblings:
                self.unload(gone)
        for name, sibling in siblings.items():
            other = self.entries.setdefault(name, Entry(name))
            other.sibling_of = entry.name
            other.statistics = {v: s.servable.statistics for v, s in sibling.versions.items()}
            self.install(other, sibling)
        for user in self._users_of(entry):
            if not user.loads:  # or else it links by itself, once all its members have loaded
                self.relink(user)
        self._on_change()

    def relink(self, entry: Entry) -> None:
        """Move an ensemble to its members' current generations. If it cannot, it keeps the old."""
        current = entry.current
        if not current or all(self.entries[n].current is g for n, g in current.members.items()):
            return
        try:
            generation = self._loader.link(entry, current.source, self.entries)
        except LoadError as error:
            entry.link_failure = LoadError(str(error))  # without the frames
            log_for_model(entry.name, logging.ERROR, f"serves on with its old members: {error}")
        else:
            self.install(entry, generation)

    def unload(self, entry: Entry, with_members: bool = False) -> None:
        """With the ensembles that contain it, and perhaps the members that only it needed."""
        old, entry.current, entry.newest = entry.current, None, None
        entry.failure = entry.link_failure = entry.tried = None
        entry.statistics = {}
        entry.requested = entry.required = False
        if old is None:
            return
        log_for_model(entry.name, logging.INFO, "unloading")
        self.retire(old)
        for user in (*self._users_of(entry), *self._siblings_of(entry)):
            self.unload(user)
        for member in [self.entries[name] for name in old.members] if with_members else ():
            if not (member.requested or member.loads or self._users_of(member)):
                self.unload(member, with_members=True)
        self._on_change()

    def retire(self, generation: Generation) -> None:
        async def finish() -> None:
            await generation.retire()
            self.retiring.discard(generation)

        self.retiring.add(generation)
        self.spawn(finish())

    def chain(self, start: str, end: str) -> list[str] | None:
        """How the load of one model waits for that of another, if it does."""
        paths, seen = [[start]], set()
        while paths:
            path = paths.pop()
            entry = self.entries.get(path[-1])
            for needed in sorted(entry.waits_for) if entry else ():
                if needed == end:
                    return [*path, needed]
                if needed not in seen:
                    seen.add(needed)
                    paths.append([*path, needed])
        return None

    async def close(self, seconds: float) -> list[asyncio.Task[None]]:
        """Finalize what is loaded for up to `seconds`. Returns the stops that are not done."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        loaded = [entry.current for entry in self.entries.values() if entry.current]
        stops = [asyncio.create_task(generation.stop()) for generation in (*loaded, *self.retiring)]
        late = list((await asyncio.wait(stops, timeout=seconds))[1]) if stops else []
        if late:
            _log.warning("killing the models that did not finalize in time")
        return late

    def _siblings_of(self, entry: Entry) -> list[Entry]:
        return [other for other in self.entries.values() if other.sibling_of == entry.name]

    def _users_of(self, member: Entry) -> list[Entry]:
        return [e for e in self.entries.values() if e.current and member.name in e.current.members]
