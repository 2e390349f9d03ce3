"""Runs other programs' servers on loopback."""

import atexit
import contextlib
import socket
import subprocess

from tests.support.programs import require


def free_ports(count):
    """For programs that cannot pick their own.

    Each stays bound, so the kernel gives it to no other test. Nothing listens on it, so a program
    that names it and sets SO_REUSEADDR can.
    """
    held = [socket.socket() for _ in range(count)]
    for each in held:
        atexit.register(each.close)
        each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        each.bind(("127.0.0.1", 0))
    return [each.getsockname()[1] for each in held]


@contextlib.contextmanager
def running(folder, program, *arguments):
    """With no environment, so that no setting of the machine's sends it elsewhere."""
    log = folder / f"{program}.log"
    with log.open("wb") as file:
        command = [require(program), *arguments]
        process = subprocess.Popen(command, stdout=file, stderr=file, cwd=folder, env={})
    try:
        yield process
    finally:
        process.kill()
        process.wait()
        print(log.read_text()[-3000:])  # pytest shows it if the test failed
