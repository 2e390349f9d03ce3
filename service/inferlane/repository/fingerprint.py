"""Looks through a model's folder, leaving out what is no part of the model."""

import contextlib
import fnmatch
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from inferlane.core import lfs
from inferlane.repository.discovery import CLUTTER

# What interpreters, editors, downloads, file managers and the model itself leave behind.
_PATTERNS = (
    *(".*", "*.py[co]", "*.nb[ci]", "*.log", "*.lock", "*.tmp", "*.temp", "nohup.out"),
    *("*~", "#*#", "*.sw[a-p]", "4913", "*.bak", "*.orig", "*___jb_*___", "*.part", "*.crdownload"),
    *("Thumbs.db", "desktop.ini", "*:Zone.Identifier", *CLUTTER),
)
_IGNORED = re.compile("|".join(map(fnmatch.translate, _PATTERNS)))


def fingerprint(folder: Path) -> int:
    """Of the files alone: a folder's own time changes with each file that is ignored."""
    return hash(
        frozenset(
            (path, status and (status.st_size, status.st_mtime_ns, status.st_ctime_ns))
            for path, status in (
                _beside(folder) if folder.is_file() else _files(str(folder), set())
            )
        )
    )


def lfs_pointers(folder: Path, versions: list[int]) -> list[str]:
    """Those that these versions might read."""

    def is_of_another_version(path: str) -> bool:
        top = Path(path).relative_to(folder).parts[0]
        return top.isdecimal() and int(top) not in versions

    return sorted(
        path
        for path, status in _files(str(folder), set())
        if status and stat.S_ISREG(status.st_mode) and status.st_size < lfs.MAX_POINTER_BYTES
        if not is_of_another_version(path) and lfs.is_pointer_file(path)
    )


def _files(folder: str, seen: set[tuple[int, int]]) -> Iterator[tuple[str, os.stat_result | None]]:
    """A version's folder counts too, with no status: an ensemble's are empty."""
    try:
        entries = [entry for entry in os.scandir(folder) if not _IGNORED.fullmatch(entry.name)]
    except OSError:
        return
    if seen and any(entry.name in ("pyvenv.cfg", "conda-meta") for entry in entries):
        return  # an environment has tens of thousands of files
    for entry in entries:
        try:
            status = entry.stat()
        except OSError:  # a dangling link, or a file that has just gone
            continue
        if not stat.S_ISDIR(status.st_mode):
            yield entry.path, status
        elif (identity := (status.st_dev, status.st_ino)) not in seen:  # links may form a loop
            if not seen and entry.name.isdigit():
                yield entry.path, None
            yield from _files(entry.path, seen | {identity})


def _beside(script: Path) -> Iterator[tuple[str, os.stat_result]]:
    """A lone script's folder may be a home directory, so only the code in it counts."""
    for path in (*script.parent.glob("[!.]*.py"), *script.parent.glob("*.pbtxt")):
        with contextlib.suppress(OSError):
            yield str(path), path.stat()
