"""Builds archives, and reads folders back."""

import io
import stat
import tarfile
import zipfile
from typing import NamedTuple

from tests.support.clients import floats, infer


class Special(NamedTuple):
    kind: bytes
    target: str = ""


def link(target):
    return Special(tarfile.SYMTYPE, target)


def tar(*members, compression=""):
    """Each member is a name, and its bytes or a `Special`."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}") as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.mode = 0o4777 if name.endswith(".sh") else 0o666
            if isinstance(content, Special):
                member.type, member.linkname = content
                archive.addfile(member)
            else:
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def zipped(*members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members:
            member = zipfile.ZipInfo(name)
            if isinstance(content, Special):
                member.external_attr, content = stat.S_IFLNK << 16, content.target
            archive.writestr(member, content)
    return buffer.getvalue()


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def answer(server, model):
    """What a model makes of 1."""
    return infer(server.ready().client(), model, {"X": floats(1)})["Y"].item()
