"""Addresses such as `unix:/run/inferlane/grpc.sock`."""

import contextlib
import os
import socket
import stat
from collections.abc import Mapping

from inferlane.core.errors import StartupError


def claim(paths: Mapping[str, str | None], exits: contextlib.AsyncExitStack) -> None:
    """Check each port's path, and have its socket removed at the exit. Raises StartupError.

    gRPC and asyncio both replace a socket that is there, even one that another server is using.
    """
    for kind, path in paths.items():
        if path is None:
            continue
        try:
            if list(paths.values()).count(path) > 1:
                raise OSError("each port needs a socket of its own")
            _clear(path)
        except OSError as error:
            problem = error.strerror or error
            raise StartupError(f"cannot listen for {kind} on unix:{path}: {problem}") from None
        exits.callback(_remove, path)


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):  # a successor may have taken it already
        _clear(path)


def _clear(path: str) -> None:
    if not path:
        raise OSError("give a path, as in unix:/run/inferlane.sock")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if not os.path.lexists(path):
            probe.bind(path)  # to learn what is wrong with the folder, which gRPC would not say
        elif not stat.S_ISSOCK(os.lstat(path).st_mode):
            raise OSError("a file that is not a socket is there")
        else:
            with contextlib.suppress(ConnectionRefusedError):  # its server is gone
                probe.connect(path)
                raise OSError("the socket is in use")
    os.unlink(path)
