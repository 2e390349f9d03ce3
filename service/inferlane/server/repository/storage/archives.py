"""Unpacks tar and zip files, which may be hostile, into one folder."""

import os
import re
import shutil
import stat
import tarfile
import zipfile
from pathlib import Path
from typing import IO

from inferlane.core.errors import StartupError

_SUFFIX = re.compile(r"\.(zip|tar|tgz|tar\.(gz|bz2|xz))$", re.IGNORECASE)
_MEDIA_TYPE = re.compile(r"application/(x-)?(zip|zip-compressed|tar|gtar|gzip)")


def is_archive(name: str, media_type: str = "") -> bool:
    """Goes by name and not by content, since torch's model files are zip files too."""
    return bool(_SUFFIX.search(name) or ("." not in name and _MEDIA_TYPE.fullmatch(media_type)))


def stem(name: str) -> str:
    return _SUFFIX.sub("", name).lstrip(".") or "download"


def safe_join(folder: Path, name: str) -> Path:
    """Joins an untrusted name to the folder. Raises StartupError if it would lead outside."""
    if name.startswith("/") or ".." in name.split("/"):
        raise StartupError(f"{name!r} would be outside the model's folder")
    return folder / name


def unpack(archive: Path, folder: Path) -> Path:
    """The folder to serve. Raises StartupError, or whatever the reader of a damaged file does."""
    extractor = _Extractor(folder)
    if tarfile.is_tarfile(archive):
        _unpack_tar(archive, extractor)
    elif zipfile.is_zipfile(archive):
        _unpack_zip(archive, extractor)
    else:
        raise StartupError("it is not a whole tar or zip file")
    extractor.make_links()
    # A single top-level folder only wraps the content, unless it is a model's version folder.
    seen = [p for p in folder.iterdir() if not p.name.startswith(".") and p.name != "__MACOSX"]
    is_wrapped = len(seen) == 1 and seen[0].is_dir() and not seen[0].name.isdecimal()
    return seen[0] if is_wrapped else folder


class _Extractor:
    """Symbolic links are made last of all, so that nothing is ever written through one."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._links: dict[str, str] = {}
        root.mkdir()

    def add_folder(self, name: str) -> None:
        safe_join(self._root, name).mkdir(parents=True, exist_ok=True)

    def add_file(self, name: str, content: IO[bytes], size: int, mode: int) -> None:
        if size > shutil.disk_usage(self._root).free:
            raise StartupError(f"{name!r} has {size} bytes, which is more than the disk has free")
        with content, self._place(name).open("xb") as file:
            shutil.copyfileobj(content, file, 1 << 20)
            os.fchmod(file.fileno(), 0o755 if mode & stat.S_IXUSR else 0o644)

    def add_hard_link(self, name: str, target: str) -> None:
        if name != target:  # tar writes a file that it was given twice as a link to itself
            os.link(safe_join(self._root, target), self._place(name))

    def add_symbolic_link(self, name: str, target: str) -> None:
        self._place(name)
        self._links[name] = target

    def make_links(self) -> None:
        # Every parent is a real folder by now, so a link cannot be made in another's target.
        for name, target in self._links.items():
            (self._root / name).symlink_to(target)
        root = self._root.resolve()
        for name, target in self._links.items():
            try:
                reached = (root / name).resolve(strict=True)
            except (OSError, RuntimeError):
                reached = None
            if target.startswith("/") or not reached or not reached.is_relative_to(root):
                raise StartupError(
                    f"{name!r} is a link to {target!r}, which is outside the archive"
                )

    def _place(self, name: str) -> Path:
        path = safe_join(self._root, name)
        if path == self._root:
            raise StartupError(f"{name!r} would replace the model's folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # of two members with one name, the later counts
        return path


def _unpack_tar(archive: Path, extractor: _Extractor) -> None:
    with tarfile.open(archive) as tar:
        for member in tar:
            if member.isdir():
                extractor.add_folder(member.name)
            elif member.issym():
                extractor.add_symbolic_link(member.name, member.linkname)
            elif member.islnk():
                extractor.add_hard_link(member.name, member.linkname)
            elif member.isfile() and (content := tar.extractfile(member)):
                extractor.add_file(member.name, content, member.size, member.mode)
            else:
                raise StartupError(f"{member.name!r} is not a file, a folder or a link")
        # tarfile takes a missing or damaged header for the end, and stops short of the checksum.
        if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise StartupError("it is not a whole tar file")
        while tar.fileobj.read(1 << 20):
            pass


def _unpack_zip(archive: Path, extractor: _Extractor) -> None:
    with zipfile.ZipFile(archive) as zip_file:
        for member in zip_file.infolist():
            # Some Windows tools write their own separator.
            name, mode = member.filename.replace("\\", "/"), member.external_attr >> 16
            if name.endswith("/"):
                extractor.add_folder(name)
            elif stat.S_ISLNK(mode):
                with zip_file.open(member) as content:
                    extractor.add_symbolic_link(name, os.fsdecode(content.read(4096)))
            else:
                extractor.add_file(name, zip_file.open(member), member.file_size, mode)
