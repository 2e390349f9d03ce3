"""A cancel frees all that the request held at once, whatever the model does with it."""

import numpy as np
import psutil
import pytest

from tests.support.clients import Stream, infer
from tests.support.control import EXPLICIT
from tests.support.gates import GATE, GATE_CONFIG, ONE, Held, failure, is_gone
from tests.support.models import DECOUPLED, X_TO_Y, out, parameter, step
from tests.support.sequences import sequence_batching
from tests.support.server import eventually

FLAGS = (EXPLICIT, "--load-model=*")

# Answers once, and then keeps the request open for ever, unless its id is "brief".
KEEPER = """
class TritonPythonModel:
    senders = []

    def execute(self, requests):
        for request in requests:
            self.senders.append(sender := request.get_response_sender())
            response = reply(Y=np.float32([1]), PID=np.array([os.getpid()]))
            sender.send(response, FINAL * (request.request_id() == "brief"))
"""
KEEPS = X_TO_Y + DECOUPLED + out("PID", "INT64")


def build(repository):
    repository.add("small_queue", GATE, GATE_CONFIG + parameter("inferlane.max_queue_bytes", 100))
    repository.add("keeper", KEEPER, KEEPS)
    repository.add("direct", KEEPER, KEEPS + sequence_batching())
    repository.add(
        "oldest", KEEPER, KEEPS + sequence_batching("oldest { max_candidate_sequences: 1 }")
    )
    repository.add_ensemble("through", X_TO_Y, step("direct", {"X": "X"}, {"Y": "Y"}))


def cancellations(client, model):
    stats = client.get_inference_statistics(model, as_json=True)["model_stats"][0]
    return int(stats["inference_stats"]["fail"].get("count", 0))


@pytest.mark.parametrize("model", ["direct", "oldest", "through"])
def test_cancelling_a_request_that_is_left_open_frees_its_sequences_slot(server, model):
    for sequence_id in (1, 2, 3):
        with Stream(server.client()) as stream:
            stream.send(model, ONE, sequence_id=sequence_id, sequence_start=True)
            assert stream.receive().as_numpy("Y") == 1
    with Stream(server.client()) as stream:
        stream.send(model, ONE, sequence_id=1)
        assert "one of its requests was cancelled" in failure(stream.receive)[1]


def test_a_sequence_that_has_started_afresh_outlives_a_cancel_from_its_earlier_run(server, client):
    options = {"sequence_id": 9, "request_id": "brief"}
    with Stream(server.client()) as later:
        before = cancellations(client, "oldest")
        with Stream(server.client()) as earlier:
            earlier.send("oldest", ONE, sequence_id=9, sequence_start=True)
            earlier.receive()
            later.send("oldest", ONE, sequence_start=True, **options)
            later.receive()
        eventually(lambda: cancellations(client, "oldest") > before)
        later.send("oldest", ONE, sequence_end=True, **options)
        assert later.receive().as_numpy("Y") == 1


def test_a_running_request_gives_up_its_room_in_the_queue(server, client):
    large = {"X": np.zeros(100, np.float32)}
    held = Held(server, server.repository, "small_queue", large)
    assert failure(infer, client, "small_queue", large)[0] == "UNAVAILABLE"
    held.future.call.cancel()
    server.wait_for_log(f"saw {held.id} cancelled")
    with Stream(client) as stream:
        stream.send("small_queue", large)
        stream.send("keeper", ONE, request_id="brief")  # overtakes it, unless it was refused
        assert stream.receive().get_response().model_name == "keeper"
        server.repository.touch("small_queue", held.id)
        assert stream.receive().as_numpy("Y")[0] == 1


def test_an_unload_does_not_wait_for_a_cancelled_request_that_the_model_keeps(server, client):
    with Stream(client) as stream:
        stream.send("keeper", ONE)
        worker = psutil.Process(stream.receive().as_numpy("PID").item())
    client.unload_model("keeper")
    eventually(lambda: is_gone(worker), "the worker's end")
    client.load_model("keeper")


def test_finalize_waits_for_a_cancelled_request_that_is_still_in_execute(server, client):
    held = Held(server, server.repository, "small_queue")
    held.future.call.cancel()
    server.wait_for_log(f"saw {held.id} cancelled")
    client.unload_model("small_queue")
    server.repository.touch("small_queue", held.id)
    server.wait_for_log("small_queue finalized")
    client.load_model("small_queue")
