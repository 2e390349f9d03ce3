"""Tensors that are large enough to travel in shared buffers."""

import contextlib
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from inferlane.ipc.arena import MIN_SHARED_BYTES
from tests.support.clients import Stream, floats, infer
from tests.support.gates import ONE, add_ping, failure, receive_arrays, wait_until_accepted
from tests.support.models import X_TO_Y, inp, out, step
from tests.support.server import COMMAND, eventually, label_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

MB = 1 << 20

# Adds one in place, and reports where in the arena its input was (-1 if elsewhere).
SCRIBBLE = """
def offset_of(array):
    for line in open("/proc/self/maps"):
        span, _, offset = line.split()[:3]
        start, end = (int(address, 16) for address in span.split("-"))
        if "inferlane-tensors" in line and start <= array.ctypes.data < end:
            return int(offset, 16) + array.ctypes.data - start
    return -1


class TritonPythonModel:
    def execute(self, requests):
        x, name = get(requests[0], "X"), requests[0].request_id()
        x += 1
        if name.startswith("wait"):
            wait_for_file(name)
        if name == "raise":
            raise ValueError("on purpose")
        return [reply(Y=x, AT=np.array([offset_of(x) if name == "where" else 0]))]
"""
# Keeps a view of every input, and gives them all back when asked.
HOARD = """
class TritonPythonModel:
    kept = []

    def execute(self, requests):
        if requests[0].request_id() == "give":
            kept, self.kept = self.kept, []
            return [reply(Y=np.concatenate(kept))]
        self.kept.append(get(requests[0], "X")[1:])
        return [reply(Y=np.zeros(1, np.float32))]
"""
# Answers from one array, which it overwrites for the next request.
REFILL = """
class TritonPythonModel:
    array = np.zeros(50_000, np.float32)

    def execute(self, requests):
        self.array[:] = get(requests[0], "X")[0]
        return [reply(Y=self.array)]
"""
ECHO = """
class TritonPythonModel:
    def execute(self, requests):
        return [pb_utils.InferenceResponse(request.inputs()) for request in requests]
"""
SECOND = """
class TritonPythonModel:
    def execute(self, requests):
        get(requests[0], "A")[:] = -1
        return [reply(Y=get(requests[0], "B"))]
"""


def link(model, source, target):
    return step(model, {"X": source}, {"Y": target})


def build(repository):
    add, ensemble, at = repository.add, repository.add_ensemble, out("AT", "INT64")
    add_ping(repository)
    add("scribble", SCRIBBLE, X_TO_Y + at)
    add("plain", config=X_TO_Y + "instance_group { count: 2 }")
    add("hoard", HOARD)
    add("refill", REFILL)
    add("strings", ECHO, inp("S", "BYTES") + out("S", "BYTES"))
    add("second", SECOND, inp("A") + inp("B") + out("Y"))
    last = step("scribble", {"X": "t"}, {"Y": "Y", "AT": "AT"})
    ensemble("chain", X_TO_Y + at, link("plain", "X", "t"), last)
    ensemble("into_hoard", X_TO_Y, link("plain", "X", "t"), link("hoard", "t", "Y"))
    ensemble("inner", X_TO_Y, link("scribble", "X", "Y"))
    first, both = link("plain", "X", "t"), X_TO_Y + out("Z")
    ensemble("fan", both, first, link("scribble", "t", "Y"), link("scribble", "t", "Z"))
    ensemble("fan_nested", both, first, link("inner", "t", "Y"), link("inner", "t", "Z"))
    ensemble("fan_input", both, link("scribble", "X", "Y"), link("scribble", "X", "Z"))
    ensemble("fan_output", both, link("plain", "X", "Y"), link("scribble", "Y", "Z"))
    ensemble("fan_one_step", X_TO_Y, first, step("second", {"A": "t", "B": "t"}, {"Y": "Y"}))


def ramp(nbytes, start=0):
    return np.arange(nbytes // 4, dtype=np.float32) % 1000 + start


def arena_files(server):
    files = []
    for fd in Path(f"/proc/{server.process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # it was closed meanwhile
            if "inferlane-tensors" in os.readlink(fd):
                files.append(fd)
    return files


def arena_bytes(server):
    return arena_files(server)[0].stat().st_blocks * 512


@pytest.mark.parametrize("nbytes", [0, MIN_SHARED_BYTES - 4, MIN_SHARED_BYTES, MB + 4, 65 * MB])
def test_every_size_crosses_a_chain(client, nbytes):
    x = ramp(nbytes)
    assert np.array_equal(infer(client, "chain", {"X": x})["Y"], x + 2)


def test_large_strings_cross(client):
    strings = np.array([b"", b"\0" * 100_000, *(b"%d" % n for n in range(5000))], object)
    assert infer(client, "strings", {"S": strings})["S"].tolist() == strings.tolist()


def test_a_step_reads_its_input_where_the_last_step_wrote_it(client):
    def region(model, nbytes):
        return infer(client, model, {"X": ramp(nbytes)}, request_id="where")["AT"][0] >> 40

    assert region("scribble", 400) == -1
    assert region("scribble", MB) == 0  # the front end's
    assert region("chain", MB) > 0


def test_buffers_are_reused(client):
    x = {"X": ramp(3 * MB)}
    places = {infer(client, "chain", x, request_id="where")["AT"][0] for _ in range(20)}
    assert len(places) <= 4  # two for each instance of the first step


@pytest.mark.parametrize("nbytes", [400, MB])
@pytest.mark.parametrize(
    ("model", "added"),
    [
        ("fan", {"Y": 2, "Z": 2}),
        ("fan_nested", {"Y": 2, "Z": 2}),
        ("fan_input", {"Y": 1, "Z": 1}),
        ("fan_output", {"Y": 1, "Z": 2}),
        ("fan_one_step", {"Y": 1}),
    ],
)
def test_a_reader_that_writes_in_place_does_not_affect_the_others(client, model, added, nbytes):
    outputs = infer(client, model, {"X": ramp(nbytes)})
    for name, amount in added.items():
        assert_array_equal(outputs[name], ramp(nbytes, amount))


@pytest.mark.parametrize(("model", "added"), [("hoard", 0), ("into_hoard", 1)])
def test_an_input_that_a_model_keeps_is_not_reused(client, model, added):
    for n in range(10):
        infer(client, model, {"X": ramp(100_000, n)})
        infer(client, "chain", {"X": ramp(100_000, -7)})
    kept = infer(client, "hoard", ONE, request_id="give")["Y"]
    assert_array_equal(kept, np.concatenate([ramp(100_000, n + added)[1:] for n in range(10)]))


def test_a_kept_input_outlives_the_worker_that_wrote_it(server, client):
    infer(client, "into_hoard", {"X": ramp(100_000)})
    writers = [worker for worker in server.workers() if label_of(worker) == "plain"]
    for worker in writers:
        worker.kill()
    server.wait_for_log("restarted 'plain", 2)
    for _ in range(4):
        infer(client, "chain", {"X": ramp(100_000, -7)})
    assert_array_equal(infer(client, "hoard", ONE, request_id="give")["Y"], ramp(100_000, 1)[1:])


def test_a_model_may_overwrite_an_output_that_it_has_returned(client):
    with Stream(client) as stream:
        for n in range(20):
            stream.send("refill", {"X": floats(n)})
        answers = receive_arrays(stream, 20)
    assert [np.unique(answer["Y"]).tolist() for answer in answers] == [[n] for n in range(20)]


def test_many_clients_with_mixed_sizes_each_get_their_own_bytes(server):
    def work(seed, client):
        random = np.random.default_rng(seed)
        for _ in range(25):
            x = random.integers(0, 10**6, int(2 ** random.uniform(8, 18))).astype(np.float32)
            model, added = [("scribble", 1), ("chain", 2), ("fan", 2)][random.integers(3)]
            assert np.array_equal(infer(client, model, {"X": x})["Y"], x + added)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8), [server.client() for _ in range(8)]))


def test_failed_and_cancelled_requests_give_their_buffers_back(server, client):
    x = {"X": ramp(2 * MB)}
    before = arena_bytes(server)
    for n in range(20):
        failure(infer, client, "fan", x, request_id="raise")
        with Stream(client) as stream:
            stream.send("fan", x, request_id=f"wait-{n}")
            wait_until_accepted(stream)
        server.repository.touch("scribble", f"wait-{n}")
    assert arena_bytes(server) - before <= 20 * MB


def test_memory_goes_back_to_the_system_after_a_burst_and_after_a_death(serve, repository):
    repository.add("hoard", HOARD)
    server = serve()
    client, x = server.client(), {"X": ramp(16 * MB)}
    for _ in range(12):
        infer(client, "hoard", x)
    assert arena_bytes(server) >= 192 * MB
    eventually(server.workers)[0].kill()
    eventually(lambda: arena_bytes(server) <= 128 * MB, "the front end's buffers")

    server.wait_for_log("restarted")
    infer(client, "hoard", x)
    infer(client, "hoard", ONE, request_id="give")
    assert arena_bytes(server) > 128 * MB
    eventually(server.workers)[0].kill()
    eventually(lambda: arena_bytes(server) <= 128 * MB, "the worker's buffers")


def test_without_shared_memory_tensors_travel_in_the_messages(serve, repository):
    repository.add("plain")
    repository.add_ensemble("chain", X_TO_Y, link("plain", "X", "t"), link("plain", "t", "Y"))
    server = serve(command=("sh", "-c", 'ulimit -f 1000000 && exec "$@"', "sh", *COMMAND))
    assert not arena_files(server)
    assert np.array_equal(
        infer(server.client(), "chain", {"X": ramp(8 * MB)})["Y"], ramp(8 * MB, 2)
    )
