"""Runs other programs' servers on loopback."""

import contextlib
import socket
import subprocess

from tests.support.programs import require


def free_ports(count):
    """For programs that cannot pick their own."""
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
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
