"""`inferlane serve` as a child of the test."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from typing import Any, Literal, Self
from urllib.parse import quote

from inferlane_client import RemoteModel, Unavailable

_FREE_PORTS = ("--host=127.0.0.1", "--grpc-port=0", "--http-port=0", "--metrics-port=0")


class LocalServer:
    """Serves `path` on free loopback ports until it is closed or this process ends.

    `flags` are those of `inferlane serve`. The constructor returns once the models have loaded,
    and raises `inferlane_client.Unavailable` if the server exits or takes over `timeout` seconds.
    The server's log goes to this process's standard error.
    """

    grpc_address: str
    """HOST:PORT, like the next two. Empty if a flag has turned the port off."""
    http_address: str
    metrics_address: str

    def __init__(self, path: str | os.PathLike[str], *flags: str, timeout: float = 300) -> None:
        self._parent, child = socket.socketpair()
        self._models = contextlib.ExitStack()
        with child:
            command = (sys.executable, "-P", "-m", "inferlane", "serve", *_FREE_PORTS, *flags)
            self._process = subprocess.Popen(
                (*command, f"--parent-fd={child.fileno()}", "--", os.fspath(path)),
                stdin=subprocess.DEVNULL,
                pass_fds=[child.fileno()],
            )
        try:
            ports = self._await_ports(timeout)
        except BaseException:
            self._process.kill()
            self.close()
            raise
        self.grpc_address, self.http_address, self.metrics_address = ports

    def model(self, name: str, *, timeout: float | None = None) -> RemoteModel:
        """A gRPC client of the model, which closes with the server. `name` may end in /VERSION."""
        model = RemoteModel(f"grpc://{self.grpc_address}/{quote(name)}", timeout=timeout)
        return self._models.enter_context(model)

    def close(self) -> None:
        """Stop the server, and wait while it finalizes its models."""
        self._models.close()
        self._process.terminate()
        try:
            self._process.wait()
        finally:
            self._process.kill()
            self._parent.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _await_ports(self, timeout: float) -> list[str]:
        self._parent.settimeout(timeout)
        try:
            with self._parent.makefile() as lines:
                line = lines.readline()
        except TimeoutError:
            raise Unavailable(f"the server's models did not load in {timeout} s") from None
        if not line:
            status = self._process.wait()
            raise Unavailable(f"the server exited with status {status}; standard error says why")
        return list(json.loads(line))


def server_fixture(
    path: str | os.PathLike[str],
    *flags: str,
    scope: Literal["function", "class", "module", "package", "session"] = "module",
) -> Any:
    """A pytest fixture that gives a `LocalServer`: `server = server_fixture("models")`."""
    import pytest  # which only this function needs

    @pytest.fixture(scope=scope)
    def server() -> Iterator[LocalServer]:
        with LocalServer(path, *flags) as running:
            yield running

    return server
