"""Checks that every tensor format shares, and the one copy of a file's weights in a worker."""

import weakref
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar, cast

from inferlane.core import lfs
from inferlane.core.errors import LoadError
from inferlane.worker.runtimes.load_queue import turn_to_load

T = TypeVar("T")

_loaded: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()


def refuse_placeholder(file: Path) -> None:
    with file.open("rb") as stream:
        head = stream.read(40)
    if lfs.is_pointer(head):
        raise LoadError(lfs.complaint(file))
    if not head:
        raise LoadError(f"{file} is empty")


def load_once(file: Path, key: Hashable, load: Callable[[], T], share: Callable[[T], bool]) -> T:
    """What another lane has loaded from the same file, if `share` allows; or else a new one."""
    # The weights may be in a file beside it, and be all that changed since the last load.
    files = {path.name: path.stat() for path in file.parent.iterdir() if path.is_file()}
    stamps = frozenset((name, s.st_mtime_ns, s.st_size) for name, s in files.items())
    identity = (file.resolve(), stamps, key)
    with turn_to_load():  # torch's importers have global state
        if (loaded := _loaded.get(identity)) is not None and share(loaded):
            return cast(T, loaded)
        loaded = _loaded[identity] = load()
        return loaded
