"""A front end that dies or hangs loses its own connections, and nothing else."""

import contextlib
import os
import signal
import socket
import time

import numpy as np
import psutil
import pytest

from tests.support.clients import Stream, infer, infer_later, to_inputs
from tests.support.control import EXPLICIT, answer, constant, write
from tests.support.front_ends import ALONE, clients_by_front_end, suspended
from tests.support.gates import (
    GATE,
    GATE_CONFIG,
    ONE,
    failure,
    is_gone,
    receive_arrays,
    unique,
    wait_for_line,
)
from tests.support.memory import MB, Growth, arena_bytes
from tests.support.metrics import metric, wait_for_pending
from tests.support.models import DECOUPLED, X_TO_Y
from tests.support.server import PATIENCE, eventually

pytestmark = pytest.mark.slow

FLAGS = ("--front-ends=3", EXPLICIT, "--load-model=*")
READS_LATE = """
class TritonPythonModel:
    def execute(self, requests):
        print("it has its input")
        wait_for_file("go")
        values = np.unique(get(requests[0], "X"))
        print(f"the input held {values}")  # in one write, since a pause between two splits the line
        return [reply(Y=get(requests[0], "X")[:1])]
"""
FIRST = """
class TritonPythonModel:
    def execute(self, requests):
        return [reply(Y=get(requests[0], "X")[:1])]
"""
# A file's length shows how far it is.
ENDLESS = """
class TritonPythonModel:
    def execute(self, requests):
        sender = requests[0].get_response_sender()
        while not sender.is_cancelled():
            sender.send(reply(Y=np.zeros(25_000, np.float32)))
            with open(HERE / "progress", "ab") as progress:
                progress.write(b".")
        print("endless was cancelled")
        sender.send(flags=FINAL)
"""


def build(repository):
    repository.add("add")
    repository.add("gate", GATE, GATE_CONFIG + "dynamic_batching { }")
    repository.add("reader", READS_LATE)
    repository.add("endless", ENDLESS, X_TO_Y + DECOUPLED)


def kill_and_wait(server, *front_ends):
    """Returns once they are replaced."""
    restarts = server.log.count("restarted front end")
    for front_end in front_ends:
        front_end.kill()
    server.wait_for_log("restarted front end", restarts + len(front_ends))


def test_a_killed_front_end_has_its_requests_cancelled_and_is_replaced(server):
    with clients_by_front_end(server) as clients:
        (victim, doomed), (_, other), _ = clients.items()
        running_id, queued_id = unique("hold"), unique("queued")
        running = infer_later(doomed, "gate", ONE, request_id=running_id)
        wait_for_line(server, f"gate began {running_id}.")
        queued = infer_later(doomed, "gate", ONE, request_id=queued_id)
        spared = infer_later(other, "gate", ONE)
        wait_for_pending(server, "gate", 2)
        kill_and_wait(server, victim)
        assert [failure(f.result, PATIENCE)[0] for f in (running, queued)] == ["UNAVAILABLE"] * 2
        wait_for_line(server, f"gate saw {running_id} cancelled.")
        server.repository.touch("gate", running_id)
        assert spared.result(PATIENCE)["Y"] == 2
    assert queued_id not in server.log
    assert metric(server, "inferlane_queued_bytes", model="gate") == 0
    with clients_by_front_end(server) as clients:
        assert [answer(client, "add") for client in clients.values()] == [2] * 3


def test_a_dead_front_ends_buffers_last_while_a_worker_reads_them_and_no_longer(server):
    size = 40 * MB
    with clients_by_front_end(server) as clients:
        victim, doomed = next(iter(clients.items()))
        infer_later(doomed, "reader", {"X": np.full(size // 4, 7, "f")})
        wait_for_line(server, "it has its input")
        kill_and_wait(server, victim)
    with clients_by_front_end(server) as clients:
        for client in clients.values():  # the replacement must not write where the worker reads
            assert infer(client, "add", {"X": np.ones(MB, "f")})["Y"][-1] == 2
    held = arena_bytes(server)
    server.repository.touch("reader", "go")
    assert server.wait_for_log("the input held (.*)")[1] == "[7.]"
    eventually(lambda: arena_bytes(server) <= held - size, "the buffer to be freed")


def test_a_hung_front_end_holds_its_models_back_and_is_killed_so_that_a_load_returns(server):
    progress = server.repository.path / "endless" / "1" / "progress"
    write(server.repository, "late", constant(5))
    restarts = server.log.count("restarted front end")
    with clients_by_front_end(server) as clients:
        (victim, doomed), (_, other), _ = clients.items()
        doomed.start_stream(lambda result, error: None)
        doomed.async_stream_infer("endless", to_inputs(ONE))
        eventually(progress.exists)
        with suspended(victim):
            sent = progress.stat().st_size
            other.load_model("late", client_timeout=PATIENCE)
            assert is_gone(victim)
        assert answer(other, "late") == 5
        wait_for_line(server, "endless was cancelled")
        assert (progress.stat().st_size - sent) * 100_000 < 20 * MB
    wait_for_line(server, "was killed, since it gave no answer for 10 s")
    server.wait_for_log("restarted front end", restarts + 1)


def test_the_port_is_held_while_no_front_end_is_alive(server):
    restarts, front_ends = server.log.count("restarted front end"), server.front_ends()
    with suspended(psutil.Process(server.process.pid)):
        for front_end in front_ends:
            front_end.kill()
        eventually(lambda: all(map(is_gone, front_ends)))
        with pytest.raises(OSError, match="in use"):
            socket.create_server(("127.0.0.1", int(server.address.rpartition(":")[2])))
    server.wait_for_log("restarted front end", restarts + 3)
    with clients_by_front_end(server) as clients:
        assert [answer(client, "add") for client in clients.values()] == [2] * 3


def test_a_replacement_that_cannot_start_is_tried_again(serve, repository, tmp_path):
    repository.add("add")
    (tokens := tmp_path / "tokens").write_text("secret")
    server = serve("--front-ends=2", f"--auth-token-file={tokens}")
    tokens.unlink()
    server.front_ends()[0].kill()
    server.wait_for_log("cannot restart front end .: cannot use the auth tokens")
    tokens.write_text("secret")
    server.wait_for_log("restarted front end")
    with clients_by_front_end(server) as clients:
        for client in clients.values():
            assert failure(infer, client, "add", ONE)[0] == "UNAUTHENTICATED"
            assert infer(client, "add", ONE, headers={"authorization": "Bearer secret"})["Y"] == 2


@pytest.mark.parametrize("seconds", [4, 3600], ids=["until the exit timeout", "until it is killed"])
def test_a_signal_to_every_process_drains_although_a_front_end_hangs(serve, repository, seconds):
    repository.add("gate", GATE, GATE_CONFIG)
    server = serve("--front-ends=2", f"--exit-timeout-secs={seconds}")
    with clients_by_front_end(server) as clients:
        (hung, _), (well, client) = clients.items()
        accepted = infer_later(client, "gate", ONE, request_id="hold")
        wait_for_line(server, "gate began hold.")
        with suspended(hung):
            for pid in (server.process.pid, hung.pid, well.pid):
                os.kill(pid, signal.SIGTERM)
            wait_for_line(server, "stopping; accepted requests finish first")
            repository.touch("gate", "hold")
            assert accepted.result(PATIENCE)["Y"] == 2
            assert server.wait() == 0
            assert is_gone(hung)
    assert "gate finalized." in server.log


def test_front_ends_die_with_a_killed_scheduler(serve):
    server = serve("--front-ends=2")
    front_ends = server.front_ends()
    assert len(front_ends) == 2
    with suspended(front_ends[0]):
        server.process.kill()
        eventually(lambda: all(map(is_gone, front_ends)), "the front ends to end")


def test_bodies_wait_in_their_clients_while_the_scheduler_is_behind(serve, repository):
    repository.add("first", FIRST)
    server, x = serve("--front-ends=2"), np.ones(MB, "f")
    with clients_by_front_end(server) as clients:
        with suspended(psutil.Process(server.process.pid)):
            calls = [infer_later(c, "first", {"X": x}) for c in clients.values() for _ in range(20)]
            eventually(lambda: arena_bytes(server) >= 24 * MB)
            for client in clients.values():  # which gives the front ends time to read on
                late = failure(infer, client, "first", {"X": x}, client_timeout=0.5)
                assert late[0] == "DEADLINE_EXCEEDED"
            assert arena_bytes(server) < 64 * MB
        assert [call.result(PATIENCE)["Y"] for call in calls] == [1] * 40


def test_so_do_the_messages_of_streams(serve, repository):
    repository.add("first", FIRST)
    server, x = serve("--front-ends=2"), np.ones(MB // 4, "f")
    with contextlib.ExitStack() as exits:
        streams = [exits.enter_context(Stream(server.client(channel_args=ALONE))) for _ in range(4)]
        with suspended(psutil.Process(server.process.pid)):
            for stream in streams * 40:
                stream.send("first", {"X": x})
            eventually(lambda: arena_bytes(server) >= 12 * MB)
            time.sleep(1)  # that nothing more is read is no event
            assert arena_bytes(server) < 40 * MB
        for stream in streams:
            assert [answer["Y"] for answer in receive_arrays(stream, 40)] == [1] * 40


def test_the_bodies_that_waited_for_the_scheduler_still_take_turns(serve, repository):
    repository.add("first", FIRST)
    server, x = serve("--front-ends=2"), np.ones(2 * MB, "f")
    clients = [server.client(channel_args=ALONE) for _ in range(50)]
    assert all(client.is_server_live() for client in clients)
    with Growth(server) as growth:
        with suspended(psutil.Process(server.process.pid)):
            calls = [infer_later(client, "first", {"X": x}) for client in clients]
            time.sleep(2)  # in which clients that had stalled would all have lost their turns
        assert [call.result(PATIENCE)["Y"] for call in calls] == [1] * 50
    assert growth.peak < 300 * MB


def test_a_server_whose_scheduler_hangs_is_not_live(server):
    client = server.client()
    with suspended(psutil.Process(server.process.pid)):
        assert failure(client.is_server_live, client_timeout=0.3)[0] == "DEADLINE_EXCEEDED"
    assert client.is_server_live()
