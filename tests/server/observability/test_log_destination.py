"""A log whose destination is unread, closed or full."""

import contextlib
import json
import os
import pty
import re
import socket
import subprocess
import types

import pytest

from tests.support.metrics import metric
from tests.support.server import COMMAND, PATIENCE, eventually
from tests.support.web import Web

LINES = 400  # of 32 KiB, which is more than the log holds
TALKS = """
class TritonPythonModel:
    def execute(self, requests):
        for _ in range(int(get(requests[0], "X")[0])):
            pb_utils.Logger.log_info("said " + "." * 32768)
        return [reply(Y=get(requests[0], "X"))]

    def finalize(self):
        print("last words")
"""
GRPC_PRINTS = {"GRPC_VERBOSITY": "debug", "GRPC_TRACE": "api"}
slow = pytest.mark.slow


@pytest.fixture
def exits():
    with contextlib.ExitStack() as exits:
        yield exits


@pytest.fixture
def start(repository, exits):
    """Learns the ports as `LocalServer` does, since the log cannot tell them."""
    repository.add("talks", TALKS)

    def start(stderr, *flags, env=None, before=()):
        ours, theirs = map(exits.enter_context, socket.socketpair())
        ports = ("--grpc-port=0", "--http-port=0", "--metrics-port=0")
        parent = f"--parent-fd={theirs.fileno()}"
        process = subprocess.Popen(
            [*before, *COMMAND, "serve", repository.path, *ports, parent, *flags],
            stderr=stderr,
            env={**os.environ, **(env or {})},
            pass_fds=[theirs.fileno()],
        )
        exits.enter_context(process)
        exits.callback(process.kill)
        theirs.close()
        ours.settimeout(PATIENCE)
        _, http, metrics = json.loads(ours.recv(4096) or "[0, 0, 0]")
        return types.SimpleNamespace(process=process, web=Web(http), metrics_address=metrics)

    return start


def talk(server, lines):
    """Returns how many lines have been dropped so far."""
    assert server.web.post("/v2/models/talks/generate", {"X": lines}).status == 200
    return metric(server, "inferlane_log_dropped_lines_total")


def stop(server):
    server.process.terminate()
    return server.process.wait(PATIENCE)


def filled(kind, exits):
    """A descriptor that takes no more, from before the server's first line."""
    if kind == "full disk":
        return exits.enter_context(open("/dev/full", "w")).fileno()
    if kind == "socket":
        reading, writing = (end.detach() for end in socket.socketpair())
    else:
        reading, writing = pty.openpty() if kind == "terminal" else os.pipe()
    exits.callback(os.close, writing)
    os.set_blocking(writing, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(writing, b"\n" * 4096)
    os.set_blocking(writing, True)
    if kind == "closed pipe":
        os.close(reading)
    else:
        exits.callback(os.close, reading)
    return writing


@pytest.mark.parametrize(
    "kind",
    [
        "closed pipe",
        *(pytest.param(each, marks=slow) for each in ("pipe", "socket", "terminal", "full disk")),
    ],
)
def test_the_server_starts_serves_and_stops_though_nothing_can_be_written(start, exits, kind):
    stderr = filled(kind, exits)
    server = start(stderr, env=GRPC_PRINTS)
    assert talk(server, LINES) + talk(server, 1) > 0
    assert os.get_blocking(stderr)  # other processes share this flag
    assert stop(server) == 0


@slow
def test_a_failed_start_ends_though_nothing_can_be_written(start, exits, repository):
    repository.add("broken", "1 / 0")
    assert start(filled("pipe", exits)).process.wait(PATIENCE) == 1


@slow
def test_a_log_file_that_nobody_reads_and_no_standard_error(start, tmp_path):
    os.mkfifo(tmp_path / "log")
    without_stderr = ("sh", "-c", 'exec "$@" 2>&-', "sh")
    server = start(None, f"--log-file={tmp_path / 'log'}", before=without_stderr)
    assert talk(server, LINES) > 0
    assert stop(server) == 0


def test_a_reader_that_returns_learns_how_many_lines_it_lost(start):
    server = start(subprocess.PIPE, "--log-format=json")
    dropped = talk(server, LINES)
    kept = 0
    for line in server.process.stderr:
        message = json.loads(line)["message"]
        kept += message.startswith("said")
        if found := re.search(r"lines dropped so far: (\d+)", message):
            break
    assert int(found[1]) == dropped == LINES - kept > 0
    server.process.terminate()
    assert b"last words" in server.process.stderr.read()
    assert server.process.wait(PATIENCE) == 0


@slow
def test_a_file_and_a_socket_that_keep_up_lose_nothing(start, tmp_path):
    (log := tmp_path / "log").write_text("earlier\n")
    ours, theirs = socket.socketpair()
    with ours, ours.makefile() as printed:
        with theirs:
            server = start(theirs, f"--log-file={log}", env={"GRPC_VERBOSITY": "debug"})
        # The log holds two such parts, so a pause of its thread drops nothing.
        part = LINES // 4
        for total in range(part, LINES + 1, part):
            assert talk(server, part) == 0
            eventually(lambda total=total: log.read_bytes().count(b"said ") == total)
        assert stop(server) == 0
        text = printed.read()
    assert "  gRPC  " in text
    assert re.search(r"\.cc:\d+\]", text)  # a line of gRPC's own
    written = log.read_text()
    assert (written[:8], written.count("said ")) == ("earlier\n", LINES)
    assert "last words" in written
