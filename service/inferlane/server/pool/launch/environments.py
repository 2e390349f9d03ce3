"""The Python environments that models bring. Each is prepared once, and kept while it is used."""

import asyncio
import contextlib
import json
import logging
import stat
import subprocess
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NamedTuple

from inferlane.core import lfs
from inferlane.core.errors import LoadError
from inferlane.server.pool.launch import interpreters
from inferlane.server.pool.launch.process import Launcher

_log = logging.getLogger("inferlane")

_UNPACKER = (sys.executable, "-I", "-S", str(Path(__file__).with_name("unpacker.py")))


class _Identity(NamedTuple):
    path: Path
    inode: int
    archive: tuple[int, int] | None  # its size and time, so that a new one is unpacked anew


class Environments:
    def __init__(self) -> None:
        self._in_use: dict[_Identity, _Environment] = {}
        self._closing: set[asyncio.Task[None]] = set()

    @contextlib.asynccontextmanager
    async def use(self, path: Path) -> AsyncIterator[Launcher]:
        """The same launcher for all who use the environment at once. Raises LoadError."""
        try:
            key = _identify(path)
        except (OSError, ValueError) as error:
            raise _unusable(path, error) from None
        if key not in self._in_use:
            self._in_use[key] = _Environment(key.path, key.archive is not None)
        environment = self._in_use[key]
        environment.users += 1
        try:
            try:
                launcher = await asyncio.shield(environment.launcher)
            except (LoadError, OSError) as error:
                raise _unusable(path, error) from None
            yield launcher
        finally:
            environment.users -= 1
            if not environment.users:
                self._discard(key)

    def is_current(self, path: Path, launcher: Launcher) -> bool:
        """Whether `use` would give that launcher again: the environment was not replaced."""
        try:
            environment = self._in_use[_identify(path)]
        except (KeyError, OSError):
            return False
        prepared = environment.launcher
        return prepared.done() and not prepared.exception() and prepared.result() is launcher

    async def close(self) -> None:
        for key in list(self._in_use):
            self._discard(key)
        await asyncio.gather(*self._closing)

    def _discard(self, key: _Identity) -> None:
        if environment := self._in_use.pop(key, None):
            task = asyncio.create_task(environment.close())
            self._closing.add(task)
            task.add_done_callback(self._closing.discard)


class _Environment:
    def __init__(self, path: Path, is_archive: bool) -> None:
        self.users = 0
        self._unpacker: subprocess.Popen[bytes] | None = None
        self.launcher = asyncio.create_task(self._prepare(path, is_archive))

    async def close(self) -> None:
        self.launcher.cancel()
        await asyncio.gather(self.launcher, return_exceptions=True)
        if unpacker := self._unpacker:
            assert unpacker.stdin
            unpacker.stdin.close()
            await asyncio.to_thread(unpacker.wait)

    async def _prepare(self, path: Path, is_archive: bool) -> Launcher:
        folder = await self._unpack(path) if is_archive else path
        launcher = await interpreters.launcher_in(folder)
        if is_archive:
            try:
                await interpreters.relocate(folder)
            except LoadError as error:  # Triton does without it, and so can most packages
                _log.warning("conda-unpack failed for %s: %s", path, error)
        return launcher

    async def _unpack(self, archive: Path) -> Path:
        if lfs.is_pointer_file(archive):
            raise LoadError(lfs.complaint(archive))
        _log.info("unpacking %s", archive)
        self._unpacker = subprocess.Popen(  # noqa: ASYNC220 (as in `interpreters`)
            (*_UNPACKER, archive),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        reader = asyncio.StreamReader()
        pipe, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), self._unpacker.stdout
        )
        with contextlib.closing(pipe):
            line = await reader.readline()
        report = json.loads(line) if line else {"error": "the process that unpacks it died"}
        if "error" in report:
            raise LoadError(f"cannot unpack it: {report['error']}")
        return Path(report["folder"])


def _identify(path: Path) -> _Identity:
    status = path.stat()
    archive = (status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else None
    return _Identity(path.resolve(), status.st_ino, archive)


def _unusable(path: Path, error: Exception) -> LoadError:
    cause = str(error)
    if isinstance(error, OSError):
        cause = f"{error.filename}: {error.strerror}".removeprefix(f"{path}: ")
    return LoadError(f"cannot use the environment {path} (EXECUTION_ENV_PATH): {cause}")
