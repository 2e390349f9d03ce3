"""Reloads and unloads lose no request."""

import psutil
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.clients import Stream, floats, infer, to_arrays
from tests.support.control import (
    BROKEN,
    CONSTANT_CONFIG,
    EXPLICIT,
    PASS_ON,
    Traffic,
    answer,
    constant,
    pid,
    write,
)
from tests.support.gates import (
    GATE,
    GATE_CONFIG,
    ONE,
    Held,
    add_ping,
    failure,
    is_gone,
    wait_until_accepted,
)
from tests.support.models import DECOUPLED, X_TO_Y, parameter, step
from tests.support.server import eventually

FLAGS = (EXPLICIT, "--load-model=ping")
PLACEMENTS = {
    "alone": "",
    "instances": "instance_group { count: 2 kind: KIND_CPU }",
    "grouped": parameter("inferlane.worker_group", "g"),
}
CALLS = """
class TritonPythonModel:
    def execute(self, requests):
        options = {{"model_name": "{}", "requested_output_names": ["Y"]}}
        return [pb_utils.InferenceRequest(inputs=r.inputs(), **options).exec() for r in requests]
"""
STREAMS = """
class TritonPythonModel:
    def execute(self, requests):
        threading.Thread(target=self.stream, args=[requests[0].get_response_sender()]).start()

    def stream(self, sender):
        sender.send(reply(Y=np.float32([1])))
        wait_for_file(".go")
        sender.send(reply(Y=np.float32([2])), FINAL)
"""
COUNTS = """
class TritonPythonModel:
    count = {}

    def execute(self, requests):
        self.count += 1
        return [reply(Y=np.float32([self.count]))]

    def finalize(self):
        print("finalized")
"""


def build(repository):
    add_ping(repository)


@pytest.fixture
def models(server):
    return server.repository


def asking(model):
    return lambda client: answer(client, model)


def streaming(model):
    def ask(client):
        with Stream(client) as stream:
            for _ in range(8):
                stream.send(model, ONE)
            return min(to_arrays(stream.receive())["Y"].item() for _ in range(8))

    return ask


@pytest.mark.parametrize("name", PLACEMENTS)
def test_every_caller_is_answered_throughout_reloads(server, client, models, name):
    config = CONSTANT_CONFIG + PLACEMENTS[name]
    bls, inner, outer = (f"{name}_{kind}" for kind in ("bls", "inner", "outer"))
    write(models, name, constant(1), config)
    write(models, bls, CALLS.format(inner), config)
    models.add_ensemble(inner, X_TO_Y, step(name, *PASS_ON))
    models.add_ensemble(outer, X_TO_Y, step(bls, *PASS_ON))
    for model in (inner, outer):
        client.load_model(model)

    with Traffic(server, streaming(name), *map(asking, (name, bls, inner, outer))) as traffic:
        traffic.wait_for(1)
        write(models, name, constant(2), config)
        client.load_model(name)
        assert answer(client, outer) == 2
        write(models, name, BROKEN, config, version=2)
        failure(client.load_model, name)
        traffic.wait_for(2)
        write(models, name, constant(3), config, version=2)
        client.load_model(inner)
        write(models, bls, CALLS.format(name), config)
        client.load_model(outer)
        traffic.wait_for(3)
    assert set(traffic.outcomes) == {1, 2, 3}
    server.wait_for_log(rf"\[({name}|group g)\] finalized 2$")


def test_an_unload_under_load_answers_each_request_or_refuses_it_cleanly(server, client, models):
    write(models, "busy", constant(1))
    models.add_ensemble("of_busy", X_TO_Y, step("busy", *PASS_ON))

    def ask(model):
        def outcome(client):
            try:
                return answer(client, model)
            except InferenceServerException as error:
                if "it was unloaded" not in error.message():
                    raise
                return error.status()

        return outcome

    client.load_model("of_busy")
    with Traffic(server, *map(ask, ["busy", "of_busy"] * 2)) as traffic:
        traffic.wait_for(1)
        client.unload_model("of_busy", unload_dependents=True)
        traffic.wait_for("StatusCode.NOT_FOUND")
    assert set(traffic.outcomes) == {1, "StatusCode.NOT_FOUND"}


@pytest.mark.parametrize("action", ["reload", "unload"])
def test_running_and_queued_requests_and_later_steps_finish_first(server, client, models, action):
    first, last, chain = (f"{action}_{part}" for part in ("first", "last", "chain"))
    write(models, first, GATE, GATE_CONFIG)
    write(models, last, constant(1))
    steps = step(first, {"X": "X"}, {"Y": "a"}), step(last, {"X": "a"}, {"Y": "Y"})
    models.add_ensemble(chain, X_TO_Y, *steps)
    client.load_model(chain)
    workers = [psutil.Process(pid(client, model)) for model in (first, last)]
    held = Held(server, models, first)
    with Stream(client) as stream:
        stream.send(first, ONE)
        stream.send(chain, ONE)
        wait_until_accepted(stream)
        if action == "unload":
            client.unload_model(chain, unload_dependents=True)
        else:
            write(models, first, constant(8))
            write(models, last, constant(9))
            client.load_model(chain)
            assert answer(client, chain) == 9
        assert held.release()["Y"].item() == 2
        assert [to_arrays(stream.receive())["Y"].item() for _ in range(2)] == [2, 1]
    eventually(lambda: all(map(is_gone, workers)))
    server.wait_for_log(rf"\[{last}\] finalized 1")


def test_a_stream_goes_on_after_its_model_is_unloaded(client, models):
    write(models, "streams", STREAMS, X_TO_Y + DECOUPLED)
    client.load_model("streams")
    with Stream(client) as stream:
        stream.send("streams", ONE)
        stream.receive()
        client.unload_model("streams")
        models.touch("streams", ".go")
        assert [response["Y"].item() for response in stream.collect()] == [2]


def test_a_sequence_ends_on_the_load_that_began_it(server, client, models):
    def send(sequence, **flags):
        return infer(client, "counts", {"X": floats(1)}, sequence_id=sequence, **flags)["Y"].item()

    config = X_TO_Y + "sequence_batching { max_sequence_idle_microseconds: 60000000 }"
    write(models, "counts", COUNTS.format(0), config)
    client.load_model("counts")
    assert send(1, sequence_start=True) == 1
    write(models, "counts", COUNTS.format(100), config)
    client.load_model("counts")
    assert send(2, sequence_start=True) == 101
    assert [send(1), send(1, sequence_end=True), send(2)] == [2, 3, 102]
    server.wait_for_log(r"\[counts\] finalized")


def test_a_server_that_stops_after_a_reload_finishes_the_old_loads_request(repository, serve):
    write(repository, "m", GATE, GATE_CONFIG)
    server = serve(EXPLICIT, "--load-model=m")
    held = Held(server, repository, "m")
    write(repository, "m", constant(1))
    server.client().load_model("m")
    server.process.terminate()
    server.wait_for_log("stopping")
    assert held.release()["Y"].item() == 2
    assert server.wait() == 0
    assert "m finalized." in server.log
    assert "finalized 1" in server.log
