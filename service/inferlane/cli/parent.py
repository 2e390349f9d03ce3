"""The server's side of `inferlane.testing.LocalServer`: a socket to the process that started it."""

import json
import os
import signal
import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from inferlane.app import Server


def stop_with(parent_fd: int) -> None:
    """A test run that is killed must not leave its server behind."""

    def wait() -> None:
        try:
            os.read(parent_fd, 1)
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=wait, name="parent", daemon=True).start()


def report_ports(parent_fd: int, server: "Server") -> None:
    addresses = [str(address or "") for address in (server.grpc, server.http, server.metrics)]
    os.write(parent_fd, json.dumps(addresses).encode() + b"\n")
