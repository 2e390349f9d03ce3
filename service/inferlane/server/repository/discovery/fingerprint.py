"""Looks through a model's folder, leaving out what is no part of the model."""

import contextlib
import fnmatch
import os
import re
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

from inferlane.core import lfs
from inferlane.server.repository.discovery.folders import CLUTTER

# What interpreters, editors, downloads, file managers and the model itself leave behind.
_PATTERNS = (
    *(".*", "*.py[co]", "*.nb[ci]", "*.log", "*.lock", "*.tmp", "*.temp", "nohup.out"),
    *("*~", "#*#", "*.sw[a-p]", "4913", "*.bak", "*.orig", "*___jb_*___", "*.part", "*.crdownload"),
    *("Thumbs.db", "desktop.ini", "*:Zone.Identifier", *CLUTTER),
)
_IGNORED = re.compile("|".join(map(fnmatch.translate, _PATTERNS)))


CodeDigests: TypeAlias = dict[str, int]  # a digest for each path


def fingerprint(folders: Sequence[Path]) -> int:
    return hash((*folders, file_stamps(folders)))


def file_stamps(folders: Sequence[Path], *, with_configs: bool = True) -> frozenset[object]:
    """Of the files alone: a folder's own time changes with each file that is ignored."""
    return frozenset(
        (path, status and (status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        for path, status in _all_files(folders)
        if with_configs or not _is_config(Path(path), folders)
    )


def file_sizes(folders: Sequence[Path]) -> dict[str, int]:
    return {path: status.st_size for path, status in _all_files(folders) if status}


def read_code(folders: Sequence[Path]) -> CodeDigests:
    """The model's configs, Python files and version folders."""
    code = {}
    for path, status in _all_files(folders):
        if status is None:
            code[path] = 0
        elif stat.S_ISREG(status.st_mode) and path.endswith((".py", ".pbtxt")):
            with contextlib.suppress(OSError):
                code[path] = hash(Path(path).read_bytes())
    return code


def was_edited(before: CodeDigests, now: CodeDigests) -> bool:
    """New Python files do not count, since a load may download or generate them."""
    added = (path for path in now.keys() - before.keys() if not path.endswith(".py"))
    return any(added) or not before.items() <= now.items()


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


def _is_config(file: Path, folders: Sequence[Path]) -> bool:
    owner = file.parent.parent if file.parent.name == "configs" else file.parent
    return file.suffix == ".pbtxt" and owner in folders


def _all_files(folders: Sequence[Path]) -> Iterator[tuple[str, os.stat_result | None]]:
    for folder in folders:
        yield from _beside(folder) if folder.is_file() else _files(str(folder), set())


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
