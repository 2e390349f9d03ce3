"""The downloads on disk. docs/storage.md has the layout; a change to it needs a new FORMAT."""

import contextlib
import fcntl
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

FORMAT = "v1"

_log = logging.getLogger(__name__)


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "inferlane/downloads")


def digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:24]


class CacheEntry:
    """The cache of one URL or archive: downloaded `files`, and the `trees` that are served.

    Both are written in `partial` and then renamed into place, so neither is ever incomplete.
    """

    def __init__(self, folder: Path) -> None:
        self._files, self._trees = folder / "files", folder / "trees"
        self._partial, self._current = folder / "partial", folder / "current"
        self.incoming = self._partial / "file"

    @classmethod
    @contextlib.contextmanager
    def locked(cls, cache: Path, key: str) -> Iterator["CacheEntry"]:
        """Only one process has the lock, so anything in `partial` was left by one that died."""
        folder = cache.absolute() / FORMAT / key
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        entry = cls(folder)
        with (folder / "lock").open("a") as lock:
            if not _try_lock(lock.fileno()):
                _log.info("waiting for another process that downloads to %s", folder)
                fcntl.flock(lock, fcntl.LOCK_EX)
            shutil.rmtree(entry._partial, ignore_errors=True)
            for part in (entry._files, entry._trees, entry._partial):
                part.mkdir(exist_ok=True)
            try:
                yield entry
            finally:
                shutil.rmtree(entry._partial, ignore_errors=True)

    def file(self, key: str) -> Path:
        return self._files / key

    def keep_incoming(self, key: str) -> None:
        with self.incoming.open("rb") as file:
            os.fsync(file.fileno())
        self.incoming.replace(self.file(key))

    def drop_files_except(self, keys: Collection[str]) -> None:
        for file in self._files.iterdir():
            if file.name not in keys:
                file.unlink()

    def has_tree(self, key: str) -> bool:
        return (self._trees / key).is_dir()

    def add_tree(self, key: str, fill: Callable[[Path], Path]) -> None:
        """`fill` writes into a folder, and returns the path in it that is to be served."""
        tree = self._partial / "tree"
        tree.mkdir()
        (tree / "lock").touch()
        (tree / "content").mkdir()
        (tree / "top").symlink_to(fill(tree / "content").relative_to(tree))
        _fsync_tree(tree)
        tree.rename(self._trees / key)

    def last_used(self) -> str | None:
        with contextlib.suppress(FileNotFoundError):
            if (key := self._current.read_text()) and self.has_tree(key):
                return key
        return None

    def use(self, key: str, in_use: contextlib.ExitStack) -> Path:
        """The path to serve, locked until `in_use` closes. Deletes the trees that nobody uses."""
        lock = in_use.enter_context((self._trees / key / "lock").open("a+"))
        fcntl.flock(lock, fcntl.LOCK_SH)
        self._current.write_text(key)
        for tree in self._trees.iterdir():
            with contextlib.suppress(OSError), (tree / "lock").open("a") as other:
                if tree.name != key and _try_lock(other.fileno()):
                    tree.rename(self._partial / tree.name)  # never left half deleted
        return self._trees / key / (self._trees / key / "top").readlink()


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _fsync_tree(tree: Path) -> None:
    """Without this, a power cut could leave a renamed tree whose files are empty."""
    for folder, _, names in os.walk(tree):
        for path in (Path(folder, name) for name in (*names, ".")):
            if not path.is_symlink():
                descriptor = os.open(path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)
