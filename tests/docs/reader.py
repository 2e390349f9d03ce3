"""Follows a page of the manual as a reader would: each block in turn, in one shell.

A `text` block has lines that the block before it must print. A block whose first line is a comment
with a path is saved as that file. Only addresses are changed, to free
loopback ports.
"""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support.examples import ROOT
from tests.support.server import PATIENCE, Server

_BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
_FILE = re.compile(r"# ([\w/]+/\w+\.\w+)\n")

# Commands that cannot run as they stand, with the test that comes nearest.
ELSEWHERE = {
    "pip install ": "tests/packaging/test_install.py",
    "scripts/bench": "tests/tools/test_benchmark.py",
    "scripts/prove-gpu": "tests/tools/test_prove_gpu.py",
    "docker ": "tests/deploy/test_deploy.py",
    "(cd clients/": "tests/clients/test_other_languages.py",
    "scripts/test --all tests/reliability/test_soak.py": "tests/reliability/test_soak.py",
    ".venv/bin/python scripts/soak": "tests/reliability/test_soak.py",
    "inferlane serve s3:": "tests/server/repository/storage/test_s3.py",
}


def blocks(page):
    return _BLOCK.findall(page.read_text())


def commands(block):
    command = ""
    for line in block.splitlines(keepends=True):
        command += line
        is_open = subprocess.run(["bash", "-nc", command], capture_output=True).returncode
        if not (is_open or line.endswith("\\\n")):
            if command.strip() and not command.startswith("#"):
                yield command.strip()
            command = ""
    assert not command


class Reader(contextlib.ExitStack):
    def __init__(self, folder, programs=None):
        """With `programs`, the folder of a new environment's, `pip install` is run too."""
        super().__init__()
        self.server = None
        self.printed = ""
        self._installs = programs is not None
        self._state = folder.parent / "shell-state"
        self._python = self._text = ""
        path = f"{programs or os.path.dirname(sys.executable)}:{os.environ['PATH']}"
        self._env = {**os.environ, "PATH": path, "PWD": str(folder)}
        self._env["INFERLANE_URL"] = "no-server://yet"  # and never whatever has the default port
        self.addresses = {"0.0.0.0": "127.0.0.1"}

    def follow(self, page):
        self._text = page.read_text()
        found = blocks(page)
        for (kind, text), (next_kind, next_text) in zip(found, [*found[1:], ("", "")], strict=True):
            expected = next_text.splitlines() if next_kind == "text" else []
            if file := _FILE.match(text):
                Path(self._env["PWD"], file[1]).write_text(text)
                continue
            if kind == "sh":
                may_fail = any(": error: " in line for line in expected)
                printed = "".join(self._enter(each, may_fail) for each in commands(text))
            elif kind == "python":
                printed = self._run_python(text)
            else:
                continue
            self.printed += printed
            assert [line for line in printed.splitlines() if line in expected] == expected, printed

    def _enter(self, command, may_fail):
        if command.startswith(("pip install .", "pip install '.")) and self._installs:
            return self._shell(f"(cd '{ROOT}'\n{command}\n)", timeout=600)
        if command.startswith(tuple(ELSEWHERE)):
            return ""
        if command.startswith("inferlane serve"):
            self._serve(command)
            return ""
        if "sleep " in command:  # which is too short on a busy machine
            self.server.wait_for_log(r"\] reloading\n(.*\n)*?.*\] loaded")
        if "pgrep " in command:  # it must find only a worker of this reader's own server
            command = command.replace("pgrep ", f"pgrep -P {self.server.process.pid} ")
        return self._shell(command, may_fail)

    def _serve(self, command):
        # The server's helper adds the word `serve` and free ports.
        line = self._localized(command).replace("inferlane serve", 'exec inferlane "$@"', 1)
        shell = ("bash", "-c", line, "bash")
        server = self.enter_context(Server(command=shell, env=self._env, cwd=self._env["PWD"]))
        self.server = server.ready()
        self.addresses |= {
            "localhost:8000": server.http_address,
            "localhost:8001": server.address,
            "localhost:8002": server.metrics_address,
        }
        self._env["INFERLANE_URL"] = server.address

    def _run_python(self, code):
        """A block that imports is a program, which later blocks continue. Others are excerpts."""
        compile(code, "the page", "exec")
        self._python = (
            code if re.match("from |import ", code) else self._python and self._python + code
        )
        if not self._python:
            return ""
        before = self._text.partition(code)[0].rpartition("```\n")[2]
        for line in re.findall(r"Once its log says `(.*?)`", before):
            self.server.wait_for_log(re.escape(line))
        with open(os.path.join(self._env["PWD"], "test_page.py"), "w") as file:
            file.write(self._localized(self._python))
        return self._shell(f"{'pytest' if 'def test_' in code else 'python'} test_page.py")

    def _shell(self, command, may_fail=False, timeout=PATIENCE):
        script = f"trap \"env -0 >'{self._state}'\" EXIT\n{self._localized(command)}"
        done = subprocess.run(
            ["bash", "-ec", script],
            cwd=self._env["PWD"],
            env=self._env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert done.returncode in (0, int(may_fail)), command + "\n" + done.stdout + done.stderr
        self._env = dict(each.split("=", 1) for each in self._state.read_text().split("\0") if each)
        return done.stdout

    def _localized(self, text):
        for written, ours in self.addresses.items():
            text = text.replace(written, ours)
        assert not re.search(r"localhost:\d", re.sub(r"\s#.*", "", text)), "no server was started"
        return text
