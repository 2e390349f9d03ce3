"""`inferlane serve --debug`, in a terminal."""

import os
import pty
import re
import select
import subprocess
import sys
import termios
from concurrent.futures import ThreadPoolExecutor

import pytest

from inferlane_client import ModelError, RemoteError, RemoteModel
from tests.support.commands import run
from tests.support.models import X_TO_Y, parameter
from tests.support.server import COMMAND, PATIENCE

STOPS = """
class TritonPythonModel:
    def execute(self, requests):
        x = get(requests[0], "X")
        breakpoint()
        return [reply(Y=x)]
"""
# As a shell starts a command: in the foreground of its controlling terminal.
_IN_TERMINAL = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"


class Terminal:
    def __init__(self, *flags):
        self._keyboard, self.device = pty.openpty()
        ports = ("--grpc-port=0", "--allow-http=0", "--allow-metrics=0")
        command = [sys.executable, "-c", _IN_TERMINAL, *COMMAND, "serve", *ports, *flags]
        self.process = subprocess.Popen(command, stdin=self.device)
        self._unread = ""

    def expect(self, pattern):
        while not (found := re.search(pattern, self._unread)):
            assert select.select([self._keyboard], [], [], PATIENCE)[0], self._unread
            self._unread += os.read(self._keyboard, 1 << 16).decode(errors="replace")
        self._unread = self._unread[found.end() :]
        return found

    def answer(self, keys):
        self.expect(r"\(Pdb\) ")
        self.type(keys)

    def type(self, keys):
        os.write(self._keyboard, keys.encode())

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._keyboard)
        os.close(self.device)


@pytest.fixture
def terminal(repository):
    crowded = "instance_group { count: 3 }\n" + parameter("inferlane.worker_group", "g")
    crowded += parameter("inferlane.execute_timeout_secs", "0.001")
    repository.add("stops", STOPS, X_TO_Y + crowded)
    repository.add("other", STOPS)
    terminal = Terminal(repository.path, "--debug", "stops", "--reload")
    yield terminal
    terminal.close()


def test_a_breakpoint_gives_a_prompt_while_the_server_serves_on(repository, terminal):
    address = terminal.expect(r"listening for gRPC on (\S+)\s")[1]
    terminal.expect("grpcurl")
    stops, other = (RemoteModel(f"grpc://{address}/{n}", timeout=60) for n in ("stops", "other"))
    with ThreadPoolExecutor() as threads, stops, other:
        paused = threads.submit(stops, [20])
        terminal.answer("p float(x[0]) + 1\n")
        terminal.expect(r"21\.0")
        terminal.answer("x *= 5\n")
        terminal.expect(r"\(Pdb\) ")
        assert other([7]).item() == 7
        terminal.expect(r"\[other\] passing the breakpoint\(\) at \S+model.py:\d+.* --debug")
        terminal.type("continue\n")
        assert paused.result().item() == 100

        repository.touch("stops", "model.py")
        terminal.expect(r"\[stops\] loaded")
        paused = threads.submit(stops, [1])
        terminal.answer("quit\n")
        assert isinstance(paused.exception(), ModelError)

        paused = threads.submit(stops, [1])
        terminal.answer("\x03")
        assert terminal.process.wait(PATIENCE) == 0
        assert isinstance(paused.exception(), RemoteError)
    assert termios.tcgetattr(terminal.device)[3] & termios.ECHO


def test_an_unknown_model_is_refused(repository):
    repository.add("model")
    refusal = run("serve", repository.path, "--debug=modle", status=1).stderr
    assert "did you mean 'model'?" in refusal
