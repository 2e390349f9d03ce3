"""Workers that start ahead of a reload, and do a model's heavy imports meanwhile."""

import asyncio
import contextlib
from collections.abc import Callable, Hashable
from typing import NamedTuple

from inferlane.core.errors import LoadError
from inferlane.server.pool.worker import Worker

# Each holds as much memory as its imports. Those of the models that loaded last are kept.
_MAX_SPARES = 4
# The load that takes a spare should not have to share the CPU with the next one's imports.
_DELAY_SECONDS = 0.5


class _Spare(NamedTuple):
    worker: Worker
    imports: list[str]
    start: asyncio.TimerHandle


class Spares:
    def __init__(self) -> None:
        self._spares: dict[Hashable, _Spare] = {}
        self._ending: set[asyncio.Task[None]] = set()

    def exchange(
        self, key: Hashable, imports: list[str] | None, new_worker: Callable[[list[str]], Worker]
    ) -> Worker:
        """A worker for now, while another gets ready. None stands for the imports of last time."""
        spare = self._spares.pop(key, None)
        if imports is None:
            imports = spare.imports if spare else []
        if spare and not _packages(spare.imports) <= _packages(imports):
            self._end(spare)
            spare = None
        if imports:
            worker = new_worker(imports)
            start = asyncio.get_running_loop().call_later(_DELAY_SECONDS, _start, worker)
            self._spares[key] = _Spare(worker, imports, start)
        if len(self._spares) > _MAX_SPARES:
            self._end(self._spares.pop(next(iter(self._spares))))
        if spare is None:
            return new_worker([])
        spare.start.cancel()
        return spare.worker

    def _end(self, spare: _Spare) -> None:
        spare.start.cancel()
        task = asyncio.create_task(spare.worker.kill())
        self._ending.add(task)
        task.add_done_callback(self._ending.discard)


def _start(worker: Worker) -> None:
    with contextlib.suppress(LoadError):  # the load that takes it tries again
        worker.connect()


def _packages(imports: list[str]) -> set[str]:
    return {name.replace(":", ".").partition(".")[0] for name in imports}
