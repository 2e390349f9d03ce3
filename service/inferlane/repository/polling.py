"""The control mode `poll`: the served models follow the repository."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable
from pathlib import Path

from inferlane.core.errors import StartupError
from inferlane.repository.roster import Roster
from inferlane.repository.update import Update, stamps

_log = logging.getLogger("inferlane")

# A folder that changes within this time is taken to be in the middle of a copy.
_SETTLE_SECONDS = 0.25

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

    async def run(self, seconds: float) -> None:
        while True:
            await asyncio.sleep(seconds)
            try:
                await self._poll()
                self._complaint = ""
            except StartupError as error:  # a volume that is away must not unload every model
                if self._complaint != str(error):
                    self._complaint = str(error)
                    _log.error("the models stay as they are: %s", error)

    async def _poll(self) -> None:
        folders, changed, gone = await self._differences()
        if changed or gone:
            await asyncio.sleep(_SETTLE_SECONDS)
            folders, still_changed, still_gone = await self._differences()
            changed = dict(changed.items() & still_changed.items())
            gone &= still_gone
        entries = self._roster.entries
        for name in gone:
            self._roster.unload(entries[name])
        due = set(changed)
        if self._installs != (installs := self._roster.installs):  # a missing member may have come
            due |= {n for n, e in entries.items() if e.failure and e.is_ensemble and n in folders}
            self._installs = installs
        if due:
            update = self._new_update(folders)
            for name in sorted(due):
                update.begin(name)
                entries[name].required = True
            self._roster.spawn(update.finish())  # a slow load must not hold up the others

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
