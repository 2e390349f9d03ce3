"""Which instance gets a request, and which requests never reach one."""

import os

import pytest

from tests.support.clients import Stream, floats, infer, infer_later
from tests.support.gates import (
    GATE,
    GATE_CONFIG,
    ONE,
    Held,
    add_ping,
    failure,
    receive_arrays,
    unique,
    wait_for_line,
    wait_until_accepted,
)
from tests.support.models import parameter

# Like a native library, it lets no other thread of its process run while it works.
KEEPS_THE_GIL = """
import ctypes

class TritonPythonModel:
    ran = []

    def execute(self, requests):
        name = requests[0].request_id()
        self.ran.append(name)
        if name == "first":
            wait_for_file("go")
        elif name == "native":
            ctypes.PyDLL(None).read(os.open(HERE / "pipe", os.O_RDWR), bytes(8), self.announce())
        return [reply(BATCH=np.array(self.ran, object))]

    def announce(self):
        ctypes.PyDLL(None).write(1, b"the GIL is taken\\n", 17)
        return 1
"""
KILOBYTE = {"X": floats(*range(250))}


def build(repository):
    add_ping(repository)
    groups = "instance_group [{ count: 2 kind: KIND_CPU }, { count: 1 kind: KIND_CPU }]"
    repository.add("three", GATE, GATE_CONFIG + groups)
    repository.add("one", GATE, GATE_CONFIG + parameter("inferlane.max_queue_bytes", 2000))
    os.mkfifo(repository.add("native", KEEPS_THE_GIL, GATE_CONFIG) / "pipe")


def occupy(server, model, count):
    return [Held(server, server.repository, model) for _ in range(count)]


def test_the_instances_of_every_group_run_at_once_in_their_own_processes(server):
    assert len({held.release()["PID"][0] for held in occupy(server, "three", 3)}) == 3


def test_work_goes_round_the_busy_instances(server, client):
    busy = occupy(server, "three", 2)
    futures = [infer_later(client, "three", {"X": floats(n)}) for n in range(20)]
    answers = [future.result() for future in futures]
    assert [answer["Y"][0] for answer in answers] == list(range(1, 21))
    (free,) = {answer["PID"][0] for answer in answers}
    assert free not in [held.release()["PID"][0] for held in busy]


@pytest.mark.parametrize("first_free", range(3))
def test_queued_work_goes_to_whichever_instance_is_free_first(server, client, first_free):
    busy = occupy(server, "three", 3)
    with Stream(client) as stream:
        for _ in range(4):
            stream.send("three", ONE)
        wait_until_accepted(stream)
        free = busy.pop(first_free).release()["PID"][0]
        assert [answer["PID"][0] for answer in receive_arrays(stream, 4)] == [free] * 4
    for held in busy:
        held.release()


def assert_never_ran(server, client, model, name):
    later = unique("later")
    infer(client, model, ONE, request_id=later)
    wait_for_line(server, f"{model} began {later}.")
    assert name not in server.log


# A lone instance has its queue in its worker; several share one in the front end.
QUEUES = pytest.mark.parametrize(("model", "count"), [("one", 1), ("three", 3)])


@QUEUES
def test_queued_work_does_not_run_after_its_stream_is_cancelled(server, client, model, count):
    others, running, queued = occupy(server, model, count - 1), unique("hold"), unique("queued")
    with Stream(client) as stream:
        stream.send(model, ONE, request_id=running)
        wait_for_line(server, f"began {running}.")
        for _ in range(50):
            stream.send(model, ONE, request_id=queued)
        wait_until_accepted(stream)
    wait_for_line(server, f"saw {running} cancelled.")
    server.repository.touch(model, running)
    assert_never_ran(server, client, model, queued)
    for held in others:
        held.release()


@QUEUES
def test_queued_work_does_not_run_after_its_deadline(server, client, model, count):
    busy, late = occupy(server, model, count), unique("late")
    status, _ = failure(infer, client, model, ONE, request_id=late, client_timeout=0.3)
    assert status == "DEADLINE_EXCEEDED"
    with Stream(client) as stream:
        wait_until_accepted(stream)
    busy.pop().release()
    assert_never_ran(server, client, model, late)
    for held in busy:
        held.release()


def test_a_cancel_that_came_while_the_model_kept_the_gil_is_not_missed(server, client):
    with Stream(client) as stream:
        stream.send("native", ONE, request_id="first")
        stream.send("native", ONE, request_id="native")
        wait_until_accepted(stream)
        with Stream(leaver := server.client()) as leaving:
            for _ in range(5):
                leaving.send("native", ONE, request_id="cancelled")
            wait_until_accepted(leaving)
            server.repository.touch("native", "go")
            wait_for_line(server, "the GIL is taken")
        with Stream(leaver) as after:
            wait_until_accepted(after)
        (server.repository.path / "native/1/pipe").write_bytes(b"x")
        receive_arrays(stream, 2)
    ran = infer(client, "native", ONE, request_id="last")["BATCH"]
    assert ran.tolist() == [b"first", b"native", b"last"]


def test_a_request_past_the_byte_limit_is_refused_and_harms_no_other(server, client):
    held = Held(server, server.repository, "one", KILOBYTE)
    with Stream(client) as stream:
        stream.send("one", KILOBYTE)
        wait_until_accepted(stream)
        status, message = failure(infer, client, "one", KILOBYTE)
        held.release()
        assert receive_arrays(stream, 1)[0]["Y"][-1] == 250
    assert status == "UNAVAILABLE"
    assert message.startswith("Exceeds maximum queue size")
    assert "inferlane.max_queue_bytes is 2000" in message
    assert infer(client, "one", KILOBYTE)["Y"][-1] == 250


def test_a_lone_request_above_the_byte_limit_is_served(client):
    assert infer(client, "one", {"X": floats(*range(5000))})["Y"][-1] == 5000
