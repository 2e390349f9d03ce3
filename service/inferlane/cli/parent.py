"""The server's side of `inferlane.testing.LocalServer`: a socket to the process that started it."""

import json
import os
import signal
import threading


def stop_with(parent_fd: int) -> None:
    """A test run that is killed must not leave its server behind."""

    def wait() -> None:
        try:
            os.read(parent_fd, 1)
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=wait, name="parent", daemon=True).start()


def report_ports(parent_fd: int, *addresses: object) -> None:
    os.write(parent_fd, json.dumps([str(each or "") for each in addresses]).encode() + b"\n")
