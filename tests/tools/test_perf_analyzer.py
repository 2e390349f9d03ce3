"""NVIDIA's perf_analyzer sends a fixed number of requests, and reads the server's statistics."""

import re
import subprocess
import sys

import pytest

from tests.support.metrics import counts
from tests.support.models import DECOUPLED, Repository, inp, out, step
from tests.support.programs import require
from tests.support.sequences import sequence_batching
from tests.support.server import PATIENCE, Server

pytestmark = pytest.mark.external

REQUESTS = 40
NAP_MICROSECONDS = 2000
TENSORS = "max_batch_size: 4 " + inp("X", dims=[16]) + out("Y", dims=[16])
BREAKDOWN = re.compile(
    r"Avg request latency: (\d+) usec \(overhead \d+ usec \+ queue \d+ usec \+ "
    r"compute input \d+ usec \+ compute infer (\d+) usec \+ compute output \d+ usec\)"
)

NAPPER = f"""
class TritonPythonModel:
    def execute(self, requests):
        wait_for_file(os.environ["STATISTICS_READ"])
        time.sleep({NAP_MICROSECONDS / 1e6})
        for request in requests:
            request.get_response_sender().send(reply(Y=get(request, "X")), FINAL)
"""
# perf_analyzer begins to send before it first reads the statistics, and so misses any request that
# has ended by then. This server leaves a file at each reading, for which its models wait.
SERVER = """
import os, pathlib, runpy
from inferlane.server.api.control_plane import ControlPlane

async def statistics(*arguments, read=ControlPlane.statistics):
    result = await read(*arguments)
    pathlib.Path(os.environ["STATISTICS_READ"]).touch()
    return result

ControlPlane.statistics = statistics
runpy.run_module("inferlane", run_name="__main__")
"""
TRANSPORTS = {
    "grpc": ["-i", "grpc"],
    "stream": ["-i", "grpc", "--streaming"],
    "http": ["-i", "http"],
}


def build(repository):
    repository.add("plain", NAPPER, TENSORS + "dynamic_batching {}")
    repository.add("second", NAPPER, TENSORS)
    repository.add("decoupled", NAPPER, TENSORS + DECOUPLED)
    for transport in TRANSPORTS:  # a run may leave sequences open, and they keep their slots
        repository.add(f"sequence_{transport}", NAPPER, TENSORS + sequence_batching())
    steps = step("plain", {"X": "X"}, {"Y": "T"}), step("second", {"X": "T"}, {"Y": "Y"})
    repository.add_ensemble("ensemble", TENSORS, *steps)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    build(repository := Repository(tmp_path_factory.mktemp("models")))
    read = tmp_path_factory.mktemp("statistics") / "read"
    options = {"command": (sys.executable, "-c", SERVER), "env": {"STATISTICS_READ": str(read)}}
    with Server(repository.path, "--allow-client-shm", **options) as server:
        server.statistics_read = read
        yield server.ready()


def analyze(server, model, transport, *flags):
    """The server's part of the report, once its count is seen to be the server's own."""
    client = server.client()
    before = counts(client, model).get("success", 0)
    server.statistics_read.unlink()
    address = server.http_address if transport == "http" else server.address
    command = [require("perf_analyzer"), "-m", model, "-u", address, *TRANSPORTS[transport], *flags]
    command += ["--concurrency-range=2", f"--request-count={REQUESTS}"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=False)
    print(result.stdout, result.stderr)
    assert result.returncode == 0
    report = result.stdout.partition("Server:")[2]
    after = counts(client, model)
    reported = int(re.search(r"Successful request count: (\d+)", report)[1])
    assert reported == after["success"] - before == REQUESTS
    assert "fail" not in after
    return report


def assert_breakdowns(report, count=1):
    breakdowns = BREAKDOWN.findall(report)
    assert len(breakdowns) == count
    assert all(int(total) > int(infer) >= NAP_MICROSECONDS for total, infer in breakdowns)


@pytest.mark.parametrize("memory", ["none", "system"])
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_model(server, client, transport, memory):
    assert_breakdowns(analyze(server, "plain", transport, "-b2", f"--shared-memory={memory}"))
    assert not client.get_system_shared_memory_status().regions


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_an_ensemble_is_broken_down_by_member(server, transport):
    report = analyze(server, "ensemble", transport)
    assert sorted(re.findall(r"(\w+), version: ", report)) == ["plain", "second"]
    assert_breakdowns(report, 2)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_sequence_model(server, transport):
    assert_breakdowns(analyze(server, f"sequence_{transport}", transport, "--sequence-length=5"))


def test_a_decoupled_model(server):
    assert_breakdowns(analyze(server, "decoupled", "stream"))
