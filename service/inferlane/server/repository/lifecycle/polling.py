"""The control mode `poll`: the served models follow the repository."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from pathlib import Path

from inferlane.core.errors import StartupError, describe
from inferlane.server.repository.discovery.fingerprint import fingerprint, read_code, was_edited
from inferlane.server.repository.lifecycle.entry import Entry
from inferlane.server.repository.lifecycle.roster import Roster
from inferlane.server.repository.lifecycle.update import Update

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
        from inferlane.server.repository.discovery import watching  # which most servers never need

        self._is_watched = True
        self._roster.spawn(watching.watch(paths, self._saved))
        _log.info("watching %s for changes", ", ".join(map(str, paths)))

    def after_loads(self) -> None:
        """Look again at once, for files other than code that were saved during a load."""
        if self._is_watched:
            self._saved.set()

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
            self._roster.cancel_and_unload(entries[name])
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
            done.add_done_callback(lambda _: self.after_loads())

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

    async def _differences(self) -> tuple[Folders, dict[str, int], set[str]]:
        folders, entries = await self._scan(), self._roster.entries
        found = await asyncio.to_thread(lambda: {n: fingerprint(f) for n, f in folders.items()})
        changed = {
            name: now
            for name, now in found.items()
            if name not in entries or await _is_stale(entries[name], folders[name], now)
        }
        gone = {n for n, entry in entries.items() if entry.tried is not None and n not in folders}
        return folders, changed, gone


async def _is_stale(entry: Entry, folders: list[Path], now: int) -> bool:
    if entry.tried == now or not entry.loads:
        return entry.tried != now
    # A load may be downloading into the folder, and only an edit must cancel it.
    before = next(reversed(entry.loads.values()))
    return before is not None and was_edited(before, await asyncio.to_thread(read_code, folders))
