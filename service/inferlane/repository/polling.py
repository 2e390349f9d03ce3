"""The control mode `poll`: the served models follow the repository."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence
from pathlib import Path

from inferlane.core.errors import StartupError, describe
from inferlane.repository.roster import Roster
from inferlane.repository.update import Update, stamps

_log = logging.getLogger("inferlane")

# A folder that changes within this time is taken to be in the middle of a copy.
_SETTLE_SECONDS = 0.25
_WATCHED_SETTLE_SECONDS = 0.05
_MAX_RETRY_SECONDS = 300.0

Folders = dict[str, list[Path]]


class Poller:
    def __init__(
        self,
        roster: Roster,
        scan: Callable[[], Awaitable[Folders]],
        new_update: Callable[[Folders], Update],
    ) -> None:
        self._roster = roster
        self._scan = scan
        self._new_update = new_update
        self._complaint = ""
        self._installs = roster.installs
        self._retries: dict[str, int] = {}  # since a failed model's files last changed
        self._retry_at: dict[str, float] = {}
        self._saved = asyncio.Event()
        self._is_watched = False

    def watch(self, paths: Sequence[Path]) -> None:
        """Act on a save at once. A failure then waits for the next, and does not fill the log."""
        from inferlane.repository import watching  # which most servers never need

        self._is_watched = True
        self._roster.spawn(watching.watch(paths, self._saved))
        _log.info("watching %s for changes", ", ".join(map(str, paths)))

    async def run(self, seconds: float) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._saved.wait()
            self._saved.clear()
            try:
                await self._poll()
                self._complaint = ""
            except Exception as error:  # a volume that is away must not unload every model
                complaint = str(error) if isinstance(error, StartupError) else describe(error)
                if self._complaint != complaint:
                    self._complaint = complaint
                    _log.error("the models stay as they are: %s", complaint)

    async def _poll(self) -> None:
        folders, changed, gone = await self._differences()
        settled = folders.keys() - changed.keys()
        if changed or gone:
            await asyncio.sleep(_WATCHED_SETTLE_SECONDS if self._is_watched else _SETTLE_SECONDS)
            folders, still_changed, still_gone = await self._differences()
            changed = dict(changed.items() & still_changed.items())
            gone &= still_gone
            settled &= folders.keys() - still_changed.keys()
        entries = self._roster.entries
        for name in gone:
            self._roster.unload(entries[name])
        due = {*changed, *(() if self._is_watched else self._due_again(settled))}
        if self._installs != (installs := self._roster.installs):  # a missing member may have come
            due |= {n for n, e in entries.items() if e.failure and e.is_ensemble and n in settled}
            self._installs = installs
        if due:
            update = self._new_update(folders)
            for name in sorted(due):
                update.begin(name)
                entries[name].required = True
            done = self._roster.spawn(update.finish())  # a slow load must not hold up the others
            if self._is_watched:  # a model that was saved while it loaded has been passed over
                done.add_done_callback(lambda _: self._saved.set())

    def _due_again(self, unchanged: set[str]) -> Iterator[str]:
        """A load may have failed for a cause outside the folder, such as a missing package."""
        now = time.monotonic()
        for name, entry in self._roster.entries.items():
            if name not in unchanged or not entry.failure:
                self._retries.pop(name, None)
                self._retry_at.pop(name, None)
            elif not entry.loads:
                count = self._retries.get(name, 0)
                delay = min(2.0 ** min(count, 16), _MAX_RETRY_SECONDS)
                if now >= self._retry_at.setdefault(name, now + delay):
                    self._retries[name] = count + 1
                    del self._retry_at[name]
                    yield name

    async def _differences(self) -> tuple[Folders, dict[str, Hashable], set[str]]:
        folders, entries = await self._scan(), self._roster.entries
        found = await asyncio.to_thread(stamps, folders)
        changed = {
            name: stamp
            for name, stamp in found.items()
            if name not in entries or not (entries[name].loads or entries[name].tried == stamp)
        }
        gone = {n for n, e in entries.items() if e.tried and not e.loads and n not in folders}
        return folders, changed, gone
