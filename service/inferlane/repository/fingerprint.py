"""Tells whether a model's folder has changed."""

import fnmatch
import os
import re
from collections.abc import Iterator
from pathlib import Path

# What interpreters, editors, downloads and the model itself leave behind.
_PATTERNS = (
    *(".*", "__pycache__", "*.py[co]", "*.nb[ci]", "*.log", "*.lock", "*.tmp", "*.temp"),
    *("*~", "#*#", "*.sw[a-p]", "4913", "*.bak", "*.orig", "*___jb_*___", "*.part", "*.crdownload"),
)
_IGNORED = re.compile("|".join(map(fnmatch.translate, _PATTERNS)))


def fingerprint(folder: Path) -> int:
    """Of the files alone: a folder's own time changes with each file that is ignored."""
    return hash(frozenset(_files(str(folder), set())))


def _files(folder: str, seen: set[tuple[int, int]]) -> Iterator[tuple[object, ...]]:
    try:
        entries = [entry for entry in os.scandir(folder) if not _IGNORED.fullmatch(entry.name)]
    except OSError:
        return
    if any(entry.name in ("pyvenv.cfg", "conda-meta") for entry in entries):
        return  # an environment has tens of thousands of files
    for entry in entries:
        try:
            status = entry.stat()
        except OSError:  # a dangling link, or a file that has just gone
            continue
        if not entry.is_dir():
            yield (entry.path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        elif (identity := (status.st_dev, status.st_ino)) not in seen:  # links may form a loop
            if entry.name.isdigit():  # an ensemble's version folders are empty
                yield (entry.path,)
            yield from _files(entry.path, seen | {identity})
