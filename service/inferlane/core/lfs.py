"""Git LFS pointers: the short texts that a clone has in place of files that were never fetched."""

from pathlib import Path

MAX_POINTER_BYTES = 1024

_PREFIX = b"version https://git-lfs"


def is_pointer(content: bytes) -> bool:
    return content.startswith(_PREFIX)


def is_pointer_file(path: Path | str) -> bool:
    try:
        with open(path, "rb") as file:
            return is_pointer(file.read(len(_PREFIX)))
    except OSError:
        return False


def complaint(path: Path | str) -> str:
    return f"{path} is a Git LFS pointer and not the file itself; run `git lfs pull`"
