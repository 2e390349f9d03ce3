"""Ensembles with decoupled steps."""

import numpy as np
import pytest

from tests.support.clients import Stream, floats, infer
from tests.support.gates import ONE, failure, receive_arrays, unique, wait_for_line
from tests.support.models import DECOUPLED, X_TO_Y, parameter, step

# For X = [value, count, next count, ...] it sends [10 * value + n, next count, ...] count times.
COUNT = """
class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        name, sender, x = request.request_id(), request.get_response_sender(), get(request, "X")
        for n in range(int(x[1])):
            y = x[1:].copy()
            y[0] = 10 * x[0] + n
            if name == "error" and n == 2:
                sender.send(pb_utils.InferenceResponse(error=pb_utils.TritonError("ran dry")))
            sender.send(reply(Y=y))
        if name.startswith("hold"):
            while not sender.is_cancelled():
                time.sleep(0.005)
            print(f"count saw {name} cancelled.")
        sender.send(flags=FINAL)
"""
# Negates. With the id "overtake", 0 is answered only once 2 has been, by the other instance.
NEGATE = """
class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        x = get(request, "X")
        if request.request_id() == "overtake" and x[0] == 0:
            wait_for_file("2")
        elif request.request_id() == "overtake":
            (HERE / f"{x[0]:.0f}").touch()
        if request.request_id() == "slow" and x[0] < 2:
            time.sleep(0.5)  # lets the earlier step run as far ahead as it may
        if x[0] == 772:
            raise ValueError("unlucky")
        return [reply(Y=-x)]
"""


def build(repository):
    repository.add("count", COUNT, X_TO_Y + DECOUPLED)
    repository.add("recount", COUNT, X_TO_Y + DECOUPLED)
    limit = parameter("inferlane.max_queue_bytes", 64 << 20)
    repository.add("negate", NEGATE, X_TO_Y + limit + "instance_group { count: 2 }")

    def chain(name, *models):
        names = ["X", *(f"t{n}" for n in range(1, len(models))), "Y"]
        steps = [step(m, {"X": names[n]}, {"Y": names[n + 1]}) for n, m in enumerate(models)]
        repository.add_ensemble(name, X_TO_Y, *steps)

    chain("alone", "count")
    chain("after", "count", "negate")
    chain("around", "negate", "negate", "count", "negate")
    chain("double", "count", "recount", "negate")
    chain("nested", "alone", "recount", "negate")
    chain("repeated", "count", "count", "negate")
    chain("repeated_inside", "alone", "after")


def firsts(client, model, x, **options):
    with Stream(client) as stream:
        stream.send(model, {"X": x}, **options)
        return [response["Y"][0] for response in stream.collect()]


@pytest.mark.parametrize(("model", "sign"), [("alone", 1), ("after", -1), ("around", -1)])
@pytest.mark.parametrize("count", [0, 1, 100])
def test_later_steps_run_once_for_each_response(client, model, sign, count):
    assert firsts(client, model, floats(1, count)) == [sign * (10 + n) for n in range(count)]


def test_order_is_kept_when_a_later_response_finishes_first(client):
    assert firsts(client, "after", floats(0, 4), request_id="overtake") == [0, -1, -2, -3]


@pytest.mark.parametrize("model", ["double", "nested", "repeated"])
@pytest.mark.parametrize(("outer", "inner"), [(4, 3), (3, 0), (0, 3)])
def test_a_chain_of_decoupled_steps_keeps_its_order(client, model, outer, inner):
    expected = [-(100 + 10 * i + j) for i in range(outer) for j in range(inner)]
    assert firsts(client, model, floats(1, outer, inner)) == expected


def padded(size, *head):
    return np.concatenate([floats(*head), np.zeros(size // 4, np.float32)])


@pytest.mark.parametrize("model", ["repeated", "repeated_inside"])
def test_a_step_is_not_held_back_for_a_later_one_that_needs_its_instance(client, model):
    assert firsts(client, model, padded(300_000, 0, 20, 1)) == [-10 * n for n in range(20)]


def test_one_stream_of_large_responses_does_not_overflow_the_next_queue(client):
    got = firsts(client, "after", padded(8 << 20, 0, 16), request_id="slow")
    assert got == [-n for n in range(16)]


def test_requests_on_one_stream_each_keep_their_order(client):
    got = {str(value): [] for value in range(5)}
    with Stream(client) as stream:
        for name in got:
            stream.send("double", {"X": floats(int(name), 3, 3)}, request_id=name)
        finals = 0
        while finals < len(got):
            response = (result := stream.receive()).get_response()
            finals += response.parameters["triton_final_response"].bool_param
            got[response.id] += [-result.as_numpy("Y")[0]] if response.outputs else []
    for name, values in got.items():
        assert values == [100 * int(name) + 10 * i + j for i in range(3) for j in range(3)]


def test_a_decoupled_step_makes_the_ensemble_decoupled(client):
    assert failure(infer, client, "after", ONE)[0] == "UNIMPLEMENTED"


def test_an_error_from_the_decoupled_step_comes_in_its_place_and_ends_the_request(client):
    with Stream(client) as stream:
        stream.send("after", {"X": floats(0, 5)}, request_id="error")
        assert [response["Y"][0] for response in receive_arrays(stream, 2)] == [0, -1]
        assert failure(stream.receive)[1] == "in ensemble 'after', ran dry"
        stream.send("after", {"X": floats(5, 1)})
        assert [response["Y"][0] for response in stream.collect()] == [-50]


def test_an_error_from_a_later_step_cancels_the_decoupled_one(server, client):
    name = unique("hold")
    with Stream(client) as stream:
        stream.send("after", {"X": floats(77, 5)}, request_id=name)
        assert [response["Y"][0] for response in receive_arrays(stream, 2)] == [-770, -771]
        assert "ValueError: unlucky" in failure(stream.receive)[1]
        wait_for_line(server, f"count saw {name} cancelled.")


def test_responses_flow_before_the_end_and_cancelling_reaches_every_stream(server, client):
    name = unique("hold")
    with Stream(client) as stream:
        stream.send("nested", {"X": floats(1, 1, 1)}, request_id=name)
        assert receive_arrays(stream, 1)[0]["Y"][0] == -100
    wait_for_line(server, f"count saw {name} cancelled.", 2)
