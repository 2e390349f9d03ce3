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
    """Not by content, since torch's model files are zip files."""
    return bool(_SUFFIX.search(name) or ("." not in name and _MEDIA_TYPE.fullmatch(media_type)))


def stem(name: str) -> str:
    return _SUFFIX.sub("", name).lstrip(".") or "download"


def inside(folder: Path, name: str) -> Path:
    """Where a name that came from elsewhere goes. Raises StartupError."""
    if name.startswith("/") or ".." in name.split("/"):
        raise StartupError(f"{name!r} would be outside the model's folder")
    return folder / name


def unpack(archive: Path, folder: Path) -> Path:
    """The folder to serve. Raises StartupError, or whatever the reader of a damaged file does."""
    tree = _Tree(folder)
    if tarfile.is_tarfile(archive):
        _unpack_tar(archive, tree)
    elif zipfile.is_zipfile(archive):
        _unpack_zip(archive, tree)
    else:
        raise StartupError("it is not a whole tar or zip file")
    tree.make_links()
    # A lone folder is the archive's wrapping, unless it is a model's version.
    seen = [p for p in folder.iterdir() if not p.name.startswith(".") and p.name != "__MACOSX"]
    is_wrapped = len(seen) == 1 and seen[0].is_dir() and not seen[0].name.isdecimal()
    return seen[0] if is_wrapped else folder


class _Tree:
    """Symbolic links are made last of all, so that nothing is ever written through one."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._links: dict[str, str] = {}
        root.mkdir()

    def add_folder(self, name: str) -> None:
        inside(self._root, name).mkdir(parents=True, exist_ok=True)

    def add_file(self, name: str, content: IO[bytes], size: int, mode: int) -> None:
        if size > shutil.disk_usage(self._root).free:
            raise StartupError(f"{name!r} has {size} bytes, which is more than the disk has free")
        with content, self._place(name).open("xb") as file:
            shutil.copyfileobj(content, file, 1 << 20)
            os.fchmod(file.fileno(), 0o755 if mode & stat.S_IXUSR else 0o644)

    def add_hard_link(self, name: str, target: str) -> None:
        if name != target:  # tar writes a file that it was given twice as a link to itself
            os.link(inside(self._root, target), self._place(name))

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
        path = inside(self._root, name)
        if path == self._root:
            raise StartupError(f"{name!r} would replace the model's folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # of two members with one name, the later counts
        return path


def _unpack_tar(archive: Path, tree: _Tree) -> None:
    with tarfile.open(archive) as tar:
        for member in tar:
            if member.isdir():
                tree.add_folder(member.name)
            elif member.issym():
                tree.add_symbolic_link(member.name, member.linkname)
            elif member.islnk():
                tree.add_hard_link(member.name, member.linkname)
            elif member.isfile() and (content := tar.extractfile(member)):
                tree.add_file(member.name, content, member.size, member.mode)
            else:
                raise StartupError(f"{member.name!r} is not a file, a folder or a link")
        # tarfile takes a missing or damaged header for the end, and stops short of the checksum.
        if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise StartupError("it is not a whole tar file")
        while tar.fileobj.read(1 << 20):
            pass


def _unpack_zip(archive: Path, tree: _Tree) -> None:
    with zipfile.ZipFile(archive) as zip_file:
        for member in zip_file.infolist():
            # Some Windows tools write their own separator.
            name, mode = member.filename.replace("\\", "/"), member.external_attr >> 16
            if name.endswith("/"):
                tree.add_folder(name)
            elif stat.S_ISLNK(mode):
                with zip_file.open(member) as content:
                    tree.add_symbolic_link(name, os.fsdecode(content.read(4096)))
            else:
                tree.add_file(name, zip_file.open(member), member.file_size, mode)
