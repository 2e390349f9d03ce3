"""Swaps a model's generations, so that no request finds it missing or loses its model."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from inferlane.core.errors import LoadError
from inferlane.server.model_log import log_for_model
from inferlane.server.repository.lifecycle.entry import Entry, Generation
from inferlane.server.repository.lifecycle.loader import Loader

T = TypeVar("T")

_log = logging.getLogger("inferlane")


class Roster:
    def __init__(self, loader: Loader, on_change: Callable[[], None]) -> None:
        self.entries: dict[str, Entry] = {}
        self.retiring: set[Generation] = set()
        self.installs = 0
        # Waits until every front end knows the models as they are now.
        self.wait_for_front_ends: Callable[[], Awaitable[None]] | None = None
        self._loader = loader
        self.on_change = on_change
        self.on_retired: Callable[[], None] = lambda: None
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """A task that outlives whoever asked for it, but not the server."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def install(self, entry: Entry, generation: Generation) -> None:
        old, entry.current, entry.default = entry.current, generation, generation.default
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
                    served.servable.take_over_from(old.versions[version].servable)
                elif served.servable is generation.newest:
                    served.servable.take_over_from(old.newest)
            if generation.split:
                generation.default.take_over_from(old.default)
            self.retire(old)
        siblings, generation.siblings = generation.siblings, {}
        for gone in self.siblings_of(entry.name):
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
        self.on_change()

    def on_new_weights(self, entry: Entry) -> None:
        assert entry.current
        entry.default = entry.current.default
        for user in self._users_of(entry):
            self.relink(user)
        self.on_change()

    def log_loaded(self, name: str, text: str) -> None:
        """Whoever reads the line may call the model at once, through any front end."""

        async def log_after(wait: Callable[[], Awaitable[None]]) -> None:
            await wait()
            log_for_model(name, logging.INFO, text)

        if self.wait_for_front_ends:
            self.spawn(log_after(self.wait_for_front_ends))
        else:
            log_for_model(name, logging.INFO, text)

    def relink(self, entry: Entry) -> None:
        """Move an ensemble to its members' current generations. If it cannot, it keeps the old."""
        current = entry.current
        if not current or all(self.entries[n].default is d for n, d in current.linked.items()):
            return
        try:
            generation = self._loader.link(entry, current.source, self.entries)
        except LoadError as error:
            entry.link_failure = LoadError(str(error))  # without the frames
            log_for_model(entry.name, logging.ERROR, f"serves on with its old members: {error}")
        else:
            self.install(entry, generation)

    def cancel_and_unload(self, entry: Entry, with_members: bool = False) -> None:
        """End its loads too, and perhaps unload the members that only it needed."""
        members = {*entry.waits_for, *(entry.current.members if entry.current else ())}
        entry.cancel_loads()
        entry.waits_for = set()
        self.unload(entry)
        for member in [self.entries[n] for n in members & self.entries.keys() if with_members]:
            is_awaited = any(e.loads and member.name in e.waits_for for e in self.entries.values())
            if not (member.requested or is_awaited or self._users_of(member)):
                self.cancel_and_unload(member, with_members=True)

    def unload(self, entry: Entry, eviction: str = "") -> None:
        """With the ensembles that contain it. `eviction` says why, if nobody has asked for it."""
        old, entry.current, entry.default = entry.current, None, None
        entry.failure = entry.link_failure = entry.tried = None
        if not eviction:  # or else its counters run on when it comes back
            entry.statistics = {}
        entry.requested = entry.required = False
        if old is None:
            self.on_change()
            return
        log_for_model(entry.name, logging.INFO, f"unloading {eviction}".rstrip())
        self.retire(old)
        for user in (*self._users_of(entry), *self.siblings_of(entry.name)):
            self.unload(user, eviction)
        self.on_change()

    def retire(self, generation: Generation) -> None:
        async def finish() -> None:
            if self.wait_for_front_ends:
                await self.wait_for_front_ends()
            await generation.retire()
            self.retiring.discard(generation)
            self.on_retired()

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

    def siblings_of(self, name: str) -> list[Entry]:
        return [other for other in self.entries.values() if other.sibling_of == name]

    def _users_of(self, member: Entry) -> list[Entry]:
        return [e for e in self.entries.values() if e.current and member.name in e.current.members]
