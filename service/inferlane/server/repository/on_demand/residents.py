"""The models that take room: when each was last used, and how much memory it has."""

import asyncio
import contextlib
import re
import statistics
import time
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from inferlane.server.repository.lifecycle.entry import Generation
from inferlane.server.repository.lifecycle.roster import Roster
from inferlane.server.repository.on_demand.room import Limits, Size, Sizes


class Residents:
    """A model takes room from the start of its load until its workers have ended."""

    def __init__(self, roster: Roster, limits: Limits) -> None:
        self._roster = roster
        self._limits = limits
        self._present: dict[str, Size] = {}  # as their files suggest
        self._used: dict[str, float] = {}
        # These two outlast an eviction.
        self._measured: dict[str, int] = {}
        self._callers: set[str] = set()

    def sizes(self) -> dict[str, Size]:
        return self.expected(self._present)

    def expected(self, needs: Sizes, *, guesses: bool = True) -> dict[str, Size]:
        """A model that was never measured may well be like the others, whatever its files are."""
        typical = self._limits.nbytes // 2 if guesses else 0
        if guesses and self._measured and not needs.keys() <= self._measured.keys():
            typical = int(statistics.fmean(self._measured.values()))
        return {
            name: Size(
                self._measured.get(name) or max(size.nbytes, typical),
                size.calls_models or name in self._callers,
            )
            for name, size in needs.items()
        }

    def add(self, needs: Sizes) -> None:
        self._present = {**needs, **self._present}
        self._used |= dict.fromkeys(needs, time.monotonic())

    def adopt(self, name: str) -> set[str]:
        """Add any parts of a loaded model that its files did not show. Returns all its parts."""
        self.add(dict.fromkeys(parts := self.parts(name), Size()))
        return parts

    def forget_stopped(self, loading: Collection[str]) -> None:
        stopping = {generation.source.config.name for generation in self._roster.retiring}
        for name in [n for n in self._present if not self.current(n)]:
            if name not in stopping and name not in loading:
                del self._present[name], self._used[name]

    def note_use(self, name: str) -> None:
        for part in self.parts(name) & self._used.keys():
            self._used[part] = time.monotonic()

    def note_call(self, caller: str) -> None:
        self._callers.add(caller)

    def has_made_calls(self, name: str) -> bool:
        return not self._callers.isdisjoint(self.parts(name))

    def current(self, name: str) -> Generation | None:
        return entry.current if (entry := self._roster.entries.get(name)) else None

    def owner(self, name: str) -> str:
        """A script's further API loads and leaves with the script."""
        return (entry.sibling_of if (entry := self._roster.entries.get(name)) else "") or name

    def parts(self, name: str) -> set[str]:
        """The residents on which a loaded model's requests run."""
        if (generation := self.current(name)) and generation.members:
            return set().union(*map(self.parts, generation.members))
        return {self.owner(name)}

    def busy_ensembles(self, name: str) -> Iterator[str]:
        """Those that contain the model and have a request."""
        for user in _users(self.current(name)):
            if not _is_idle(user):
                yield user.source.config.name

    def idle(self, kept: Collection[str]) -> Iterator[tuple[str, float]]:
        """Those that may be evicted, each with its last use, the earliest first."""
        used = {
            name: max(
                since, *(s.servable.statistics.last_success for s in loaded.versions.values())
            )
            for name, since in self._used.items()
            if name not in kept and (loaded := self.current(name))
        }
        for name in sorted(used, key=used.__getitem__):
            if not self._roster.entries[name].loads and all(
                map(_is_idle, self._leaving_with(name))
            ):
                yield name, used[name]

    async def measure(self, names: Iterable[str]) -> None:
        """A worker's memory is its PSS, which a worker group's instances share equally."""
        shares = {
            name: [
                (instance.connection.process.pid, len(instance.connection.lanes))
                for generation in self._leaving_with(name)
                for instance in generation.instances
                if instance.is_up
            ]
            for name in names
        }
        pids = {pid for workers in shares.values() for pid, _ in workers}
        pss = await asyncio.to_thread(lambda: {pid: _pss(pid) for pid in pids})
        for name, workers in shares.items():
            if nbytes := sum(pss[pid] // lanes for pid, lanes in workers):
                self._measured[name] = nbytes

    def _leaving_with(self, name: str) -> Iterator[Generation]:
        """Its own load, its script's further APIs, and the ensembles that contain any of them."""
        if generation := self.current(name):
            has_siblings = generation.newest.spec.signature.siblings
            siblings = self._roster.siblings_of(name) if has_siblings else []
            for each in filter(None, (generation, *(entry.current for entry in siblings))):
                yield from (each, *_users(each))


def _users(generation: Generation | None) -> Iterator[Generation]:
    for user in generation.users if generation else ():
        yield from (user, *_users(user))


def _is_idle(generation: Generation) -> bool:
    return all(served.servable.is_idle for served in generation.versions.values())


def _pss(pid: int | None) -> int:
    with contextlib.suppress(OSError):  # it has just died
        if found := re.search(
            r"^Pss:\s*(\d+) kB", Path(f"/proc/{pid}/smaps_rollup").read_text(), re.M
        ):
            return int(found[1]) << 10
    return 0
