"""What happens when a worker dies."""

import os
import signal

import psutil
import pytest

from tests.support.clients import Stream, floats, infer, infer_later
from tests.support.gates import (
    GATE,
    GATE_CONFIG,
    ONE,
    Held,
    add_ping,
    failure,
    is_gone,
    receive_arrays,
    unique,
    wait_for_line,
    wait_until_accepted,
)
from tests.support.models import DECOUPLED, X_TO_Y, step
from tests.support.server import eventually

# Files in its folder make `initialize` wait or fail, and a request's id picks a stunt.
FRAGILE = (
    GATE
    + """
import ctypes, multiprocessing, signal, subprocess


def stop_children_at_once():
    for _ in range(20):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
        child.start()
        child.terminate()
        child.join(20)
        assert child.exitcode == -signal.SIGTERM, "the child missed its signal"


def leave_children():
    forked = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
    forked.start()
    subprocess.Popen(["sleep", "600"])


def read_natively():
    pipe = os.open(HERE / "pipe", os.O_RDWR)
    say("reading natively")
    assert ctypes.CDLL(None).read(pipe, bytes(8), 1) == 1, "the read was interrupted"


STUNTS = {
    "exit": lambda: os._exit(3),
    "segfault": lambda: ctypes.string_at(0),
    "last-words": lambda: (sys.stdout.write("out of luck"), os._exit(0)),
    "sys.exit": lambda: sys.exit(4),
    "children": leave_children,
    "terminate": stop_children_at_once,
    "native-read": read_natively,
}
Gate = TritonPythonModel


class TritonPythonModel(Gate):
    def initialize(self, args):
        super().initialize(args)
        while (HERE / "slow").exists():
            time.sleep(0.005)
        if (HERE / "broken").exists():
            raise OSError("the weights are gone")

    def execute(self, requests):
        STUNTS.get(requests[0].request_id(), int)()
        return super().execute(requests)
"""
)
DIES_MIDWAY = """
class TritonPythonModel:
    def execute(self, requests):
        sender = requests[0].get_response_sender()
        for n in range(3):
            sender.send(reply(Y=np.full(50_000, n, np.float32)))
        os._exit(1)
"""


def build(repository):
    add_ping(repository)
    os.mkfifo(repository.add("lone", FRAGILE, GATE_CONFIG) / "pipe")
    repository.add("pair", FRAGILE, GATE_CONFIG + "instance_group { count: 2 }")
    repository.add("batching", GATE, f"max_batch_size: 2 {GATE_CONFIG} dynamic_batching {{}}")
    repository.add("streamer", DIES_MIDWAY, X_TO_Y + DECOUPLED)
    repository.add_ensemble("outer", X_TO_Y, step("lone", {"X": "X"}, {"Y": "Y"}))


def worker_of(client, model="lone", arrays=ONE):
    return psutil.Process(int(infer(client, model, arrays)["PID"][0]))


@pytest.fixture
def marker(server):
    """Puts a file in a model's folder, until the test ends or unlinks it."""
    paths = []

    def put(model, name):
        server.repository.touch(model, name)
        paths.append(server.repository.path / model / "1" / name)
        return paths[-1]

    yield put
    for path in paths:
        path.unlink(missing_ok=True)


def kill_and_wait(server, worker):
    deaths = server.log.count("was killed by SIGKILL")
    worker.kill()
    server.wait_for_log("was killed by SIGKILL", deaths + 1)


@pytest.mark.parametrize(
    ("stunt", "cause", "logged"),
    [
        ("exit", "exited with status 3", "the worker of 'lone_0' exited with status 3"),
        ("segfault", "was killed by SIGSEGV", "in string_at"),
        ("last-words", "exited with status 0", "[lone] out of luck"),
    ],
)
def test_a_request_that_ends_its_worker_fails_alone(server, client, stunt, cause, logged):
    before = worker_of(client)
    status, message = failure(infer, client, "lone", ONE, request_id=stunt)
    assert status == "INTERNAL"
    assert message == f"Stub process 'lone_0' is not healthy: its worker {cause}"
    wait_for_line(server, logged)
    assert worker_of(client) != before


def test_sys_exit_in_execute_is_only_an_error(client):
    before = worker_of(client)
    assert "SystemExit" in failure(infer, client, "lone", ONE, request_id="sys.exit")[1]
    assert worker_of(client) == before


@pytest.mark.parametrize(("model", "size"), [("lone", 1), ("lone", 50_000), ("batching", 1)])
def test_queued_requests_wait_for_the_replacement_of_a_busy_worker(server, client, model, size):
    def arrays(n):
        return {"X": floats(*[n] * size).reshape((1, -1) if model == "batching" else -1)}

    worker = worker_of(client, model, arrays(0))
    held = Held(server, server.repository, model, arrays(0))
    with Stream(client) as stream:
        for n in range(40):
            stream.send(model, arrays(n))
        wait_until_accepted(stream)
        kill_and_wait(server, worker)
        answers = receive_arrays(stream, 40)
    assert "was killed by SIGKILL" in failure(held.future.result)[1]
    assert [answer["Y"].mean() for answer in answers] == list(range(1, 41))
    assert server.log.count(f"began {held.id}.") == 1


def test_a_cancelled_request_is_not_given_to_the_replacement(server, client):
    worker, running, queued = worker_of(client), unique("hold"), unique("queued")
    with Stream(client) as stream:
        stream.send("lone", ONE, request_id=running)
        stream.send("lone", ONE, request_id=queued)
        wait_until_accepted(stream)
        wait_for_line(server, f"began {running}.")
    wait_for_line(server, f"saw {running} cancelled.")
    kill_and_wait(server, worker)
    infer(client, "lone", ONE, request_id=f"after-{running}")
    wait_for_line(server, f"began after-{running}.")
    assert queued not in server.log


def test_nothing_is_ready_between_an_idle_workers_death_and_its_restart(server, client, marker):
    def readiness():
        return [*map(client.is_model_ready, ("lone", "outer")), client.is_server_ready()]

    eventually(client.is_server_ready)
    worker, slow = worker_of(client), marker("lone", "slow")
    kill_and_wait(server, worker)
    waiting = infer_later(client, "outer", ONE)
    assert readiness() == [False] * 3
    assert client.is_server_live()
    assert client.is_model_ready("pair")
    slow.unlink()
    assert waiting.result()["Y"] == 2
    assert readiness() == [True] * 3


def test_a_failed_restart_fails_requests_with_its_cause_and_is_tried_again(server, client, marker):
    worker, broken = worker_of(client), marker("lone", "broken")
    held = Held(server, server.repository, "lone")
    with Stream(client) as stream:
        stream.send("lone", ONE)
        wait_until_accepted(stream)
        kill_and_wait(server, worker)
        assert "failed to restart: OSError: the weights are gone" in failure(stream.receive)[1]
    assert failure(held.future.result)[0] == "INTERNAL"
    assert failure(infer, client, "outer", ONE)[0] == "UNAVAILABLE"
    assert not client.is_model_ready("lone")
    broken.unlink()
    eventually(lambda: client.is_model_ready("lone"))
    assert infer(client, "outer", ONE)["Y"] == 2


def test_the_other_instance_carries_on_while_one_cannot_restart(server, client, marker):
    worker, broken = worker_of(client, "pair"), marker("pair", "broken")
    kill_and_wait(server, worker)
    server.wait_for_log("cannot restart 'pair")
    assert client.is_model_ready("pair")
    assert len({worker_of(client, "pair") for _ in range(4)}) == 1
    broken.unlink()
    server.wait_for_log("restarted 'pair")
    assert len({worker_of(client, "pair") for _ in range(4)}) == 2


def test_a_death_is_noticed_though_children_hold_the_socket_and_they_end_too(client):
    infer(client, "lone", ONE, request_id="children")
    children = worker_of(client).children()
    assert len(children) == 2
    assert failure(infer, client, "lone", ONE, request_id="exit")[0] == "INTERNAL"
    eventually(lambda: all(map(is_gone, children)))


def test_what_a_stream_sent_before_the_death_arrives_before_the_error(client):
    with Stream(client) as stream:
        stream.send("streamer", ONE)
        assert [answer["Y"].mean() for answer in receive_arrays(stream, 3)] == [0, 1, 2]
        assert "is not healthy" in failure(stream.receive)[1]


def test_restarts_leak_no_descriptors(server, client):
    front_end = psutil.Process(server.process.pid)
    eventually(client.is_server_ready)
    before = front_end.num_fds()
    for _ in range(4):
        failure(infer, client, "lone", ONE, request_id="exit")
        worker_of(client)
    fork_servers = server.fork_servers()
    # A worker can answer before its fork is reported, and its own ends stay open until then.
    eventually(lambda: front_end.num_fds() <= before, "the descriptors to be closed")
    assert server.fork_servers() == fork_servers  # the end of an idle one could hide a leak


def test_a_model_can_terminate_a_child_that_it_has_just_forked(client):
    assert infer(client, "lone", ONE, request_id="terminate")["Y"] == 2


def test_a_stop_signal_does_not_disturb_a_worker_even_in_native_code(server, client):
    worker = worker_of(client)
    future = infer_later(client, "lone", ONE, request_id="native-read")
    wait_for_line(server, "reading natively")
    for number in (signal.SIGTERM, signal.SIGINT):
        eventually(lambda: worker.status() == psutil.STATUS_SLEEPING)
        worker.send_signal(number)
    eventually(lambda: worker.status() == psutil.STATUS_SLEEPING)
    (server.repository.path / "lone/1/pipe").write_bytes(b"x")
    assert future.result()["PID"] == worker.pid
