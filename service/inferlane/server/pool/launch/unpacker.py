"""A program that unpacks an archive, and removes the files when its standard input ends.

As a process of its own it does not hold up the event loop, and it cleans up after a server that
was killed. It prints one line of JSON, with the `folder` or an `error`.
"""

import contextlib
import json
import os
import select
import shutil
import signal
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def unpack(archive: str, folder: Path) -> Iterator[None]:
    """Yields after each member.

    tarfile's filters either refuse the absolute links that environments have, or let a hard link
    out of the folder. Here symbolic links are made last, so nothing is written through one.
    """
    links: dict[Path, str] = {}
    try:
        tar = tarfile.open(archive)  # noqa: SIM115
    except tarfile.ReadError:
        raise ValueError("it is not a tar archive, such as conda-pack makes") from None
    with tar:
        for member in tar:
            path = _inside(folder, member.name)
            (path if member.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
            if not member.isdir():  # of two with one name, the later counts
                path.unlink(missing_ok=True)
                links.pop(path, None)
            if member.issym():
                links[path] = member.linkname
            elif member.islnk():
                original = _inside(folder, member.linkname)
                if original in links:
                    links[path] = links[original]
                else:
                    path.hardlink_to(original)
            elif member.isfile() and (content := tar.extractfile(member)):
                with path.open("wb") as file:
                    shutil.copyfileobj(content, file)
                path.chmod(member.mode & 0o755 | 0o600)
                os.utime(path, (member.mtime, member.mtime))  # bytecode is valid for this time
            yield
        # tarfile takes a cut between members for the end, and stops before gzip's checksum.
        assert tar.fileobj
        if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise ValueError("it is cut short or damaged")
        while tar.fileobj.read(1 << 20):
            pass
    for path, target in links.items():
        path.symlink_to(target)


def _inside(folder: Path, name: str) -> Path:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts:
        raise ValueError(f"its member {name[:300]!r} would lie outside its folder")
    return folder / path


def main(archive: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # systemd signals every process at once
        signal.signal(number, signal.SIG_IGN)
    with contextlib.ExitStack() as exits:
        try:
            folder = exits.enter_context(
                tempfile.TemporaryDirectory(prefix="inferlane-env-", ignore_cleanup_errors=True)
            )
            for _ in unpack(archive, Path(folder)):
                if select.select([sys.stdin], [], [], 0)[0]:
                    return
        except Exception as error:  # each decompressor has errors of its own
            exits.close()
            report = {"error": str(error)}
        else:
            report = {"folder": folder}
        with contextlib.suppress(BrokenPipeError):
            os.write(sys.stdout.fileno(), json.dumps(report).encode() + b"\n")
        if "folder" in report:
            sys.stdin.read()


if __name__ == "__main__":
    main(sys.argv[1])
