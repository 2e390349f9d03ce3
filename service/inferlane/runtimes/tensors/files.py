"""Checks that every tensor format shares, and the one copy of a file's weights in a worker."""

import threading
import weakref
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar, cast

from inferlane.core import lfs
from inferlane.core.errors import LoadError

T = TypeVar("T")

_loaded: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
# Also keeps a worker to one load at a time: torch's importers have global state.
_lock = threading.RLock()


def refuse_placeholder(file: Path) -> None:
    with file.open("rb") as stream:
        head = stream.read(40)
    if lfs.is_pointer(head):
        raise LoadError(lfs.complaint(file))
    if not head:
        raise LoadError(f"{file} is empty")


def load_once(file: Path, key: Hashable, load: Callable[[], T], share: Callable[[T], bool]) -> T:
    """What another lane has loaded from the same file, if `share` allows; or else a new one."""
    status = file.stat()
    identity = (file.resolve(), status.st_mtime_ns, status.st_size, key)
    with _lock:
        if (loaded := _loaded.get(identity)) is not None and share(loaded):
            return cast(T, loaded)
        loaded = _loaded[identity] = load()
        return loaded
