"""Stopping. With an hour's exit timeout, a server that ends was not held up."""

import queue
import signal
import urllib.error
import urllib.request

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from tests.support.clients import Stream, infer_later
from tests.support.gates import (
    GATE,
    GATE_CONFIG,
    ONE,
    Held,
    add_ping,
    failure,
    is_gone,
    receive_arrays,
    wait_for_line,
    wait_until_accepted,
)
from tests.support.models import X_TO_Y, step
from tests.support.server import eventually

NO_HURRY = "--exit-timeout-secs=3600"

# Starts a child, then hangs in the named hook without ever letting go of the GIL.
STUCK = """
import ctypes, subprocess

def hang():
    subprocess.Popen(["sleep", "600"])
    libc = ctypes.PyDLL(None)
    libc.write(1, b"stuck.\\n", 7)
    while True:
        libc.sleep(600)

class TritonPythonModel:
    def {hook}(self, *arguments):
        hang()
"""
UNTIDY = """
class TritonPythonModel:
    def finalize(self):
        threading.Thread(target=time.sleep, args=(600,)).start()
        raise ValueError("untidy")
"""


def descendants(server):
    return psutil.Process(server.process.pid).children(recursive=True)


def begin_stopping(server, number=signal.SIGTERM):
    server.process.send_signal(number)
    server.wait_for_log("stopping")


def http_status(server, probe):
    try:
        with urllib.request.urlopen(f"http://{server.http_address}/v2/health/{probe}") as answer:
            return answer.status
    except urllib.error.HTTPError as error:
        with error:
            return error.code


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_accepted_work_finishes_and_then_models_finalize(serve, repository, number):
    add_ping(repository)
    repository.add("first", GATE, GATE_CONFIG)
    repository.add("second", GATE, GATE_CONFIG)
    steps = step("first", {"X": "X"}, {"Y": "t"}), step("second", {"X": "t"}, {"Y": "Y"})
    repository.add_ensemble("both", X_TO_Y, *steps)
    server = serve(NO_HURRY)
    workers, held = server.workers(), Held(server, repository, "first")
    with Stream(server.client()) as stream:
        for _ in range(3):
            stream.send("both", ONE)
        wait_until_accepted(stream)
        for worker in workers:  # as systemd does
            worker.send_signal(number)
        begin_stopping(server, number)

        newcomer = server.client()
        refusal = eventually(lambda: infer_later(newcomer, "second", ONE).exception())
        assert refusal.status() in ("StatusCode.UNAVAILABLE", "StatusCode.CANCELLED")
        assert (http_status(server, "live"), http_status(server, "ready")) == (200, 400)
        assert "finalized" not in server.log
        assert held.release()["Y"] == 2
        assert [answer["Y"] for answer in receive_arrays(stream, 3)] == [3] * 3
        assert server.wait() == 0
    assert server.log.count("finalized.") == 2
    assert "ERROR" not in server.log
    assert all(map(is_gone, workers))


def test_idle_streams_and_untidy_models_do_not_hold_it_up(serve, repository):
    add_ping(repository)
    repository.add("untidy", UNTIDY)
    server = serve(NO_HURRY)
    workers = server.workers()
    with Stream(server.client()) as stream, grpc.insecure_channel(server.address) as channel:
        wait_until_accepted(stream)
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        assert server.stop() == 0
        assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
        assert failure(stream.receive)[0] == "UNAVAILABLE"
    assert "finalize failed: ValueError: untidy" in server.log
    assert all(map(is_gone, workers))


def test_an_idle_reflection_stream_does_not_hold_it_up(serve):
    server, requests = serve(NO_HURRY), queue.SimpleQueue()
    requests.put(reflection_pb2.ServerReflectionRequest(list_services=""))
    with grpc.insecure_channel(server.address) as channel:
        stub = reflection_pb2_grpc.ServerReflectionStub(channel)
        answers = stub.ServerReflectionInfo(iter(requests.get, None))
        assert next(answers).list_services_response.service
        assert server.stop() == 0
    requests.put(None)


def test_hung_models_are_killed_at_the_timeout_and_the_others_still_finalize(serve, repository):
    repository.add("in_execute", STUCK.format(hook="execute"))
    repository.add("in_finalize", STUCK.format(hook="finalize"))
    repository.add("sound", GATE, GATE_CONFIG)
    server = serve("--exit-timeout-secs=4")
    future = infer_later(server.client(), "in_execute", ONE)
    wait_for_line(server, "stuck.")
    processes = descendants(server)
    assert server.stop() == 0
    assert failure(future.result)[0] in ("UNAVAILABLE", "CANCELLED")
    assert "sound finalized." in server.log
    assert "did not finalize in time" in server.log
    eventually(lambda: all(map(is_gone, processes)))


def test_a_signal_during_the_load_does_not_wait_for_it(serve, repository):
    repository.add("slow", STUCK.format(hook="initialize"))
    repository.add("sound", GATE, GATE_CONFIG)
    server = serve(NO_HURRY, wait=False)
    wait_for_line(server, "stuck.")
    wait_for_line(server, "[sound] loaded")
    processes = descendants(server)
    assert server.stop() == 0
    assert "sound finalized." in server.log
    assert "Traceback" not in server.log
    eventually(lambda: all(map(is_gone, processes)))


def test_a_signal_as_soon_as_it_listens_is_an_orderly_stop(serve, repository):
    repository.add("sound")
    server = serve(NO_HURRY, wait=False)
    server.wait_for_log("listening for HTTP")
    assert server.stop() == 0
    assert "Traceback" not in server.log


def test_a_signal_during_a_restart_does_not_wait_for_it(serve, repository):
    folder = repository.add("model")
    server = serve(NO_HURRY)
    (folder / "model.py").write_text(STUCK.format(hook="initialize"))
    server.workers()[0].kill()
    wait_for_line(server, "stuck.")
    processes = descendants(server)
    assert server.stop() == 0
    eventually(lambda: all(map(is_gone, processes)))


@pytest.mark.parametrize(
    ("first", "last", "status"),
    [(signal.SIGTERM, signal.SIGINT, 130), (None, signal.SIGKILL, -signal.SIGKILL)],
    ids=["a second signal", "SIGKILL"],
)
def test_an_abrupt_end_leaves_no_process(serve, repository, first, last, status):
    repository.add("busy", STUCK.format(hook="execute"))
    repository.add("idle")
    server = serve(NO_HURRY)
    future = infer_later(server.client(), "busy", ONE)
    wait_for_line(server, "stuck.")
    processes = descendants(server)
    assert len(set(processes) - {*server.front_ends(), *server.fork_servers()}) == 3
    if first:
        begin_stopping(server, first)
    server.process.send_signal(last)
    assert server.wait() == status
    assert failure(future.result)[0] == "UNAVAILABLE"
    eventually(lambda: all(map(is_gone, processes)))


CALLS_IN_FINALIZE = """
class TritonPythonModel:
    def finalize(self):
        wait_for_file("go")
        x = [pb_utils.Tensor("X", np.ones(1, np.float32))]
        call = pb_utils.InferenceRequest(model_name="gate", inputs=x, requested_output_names=[])
        print(f"refused: {call.exec().has_error()}")
"""


def test_a_call_to_a_model_that_has_finalized_fails_rather_than_hangs(serve, repository):
    repository.add("gate", GATE, GATE_CONFIG)
    repository.add("caller", CALLS_IN_FINALIZE)
    server = serve(NO_HURRY)
    begin_stopping(server)
    wait_for_line(server, "gate finalized.")
    repository.touch("caller", "go")
    assert server.wait() == 0
    assert "refused: True" in server.log
