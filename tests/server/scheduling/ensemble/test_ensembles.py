"""Ensembles whose steps answer once. None of them has a version folder."""

import json

import numpy as np
import pytest

from tests.support.clients import Stream, floats, infer, infer_later, to_inputs
from tests.support.gates import (
    GATE,
    GATE_CONFIG,
    ONE,
    Held,
    add_ping,
    batch_of,
    failure,
    unique,
    wait_for_line,
    wait_until_accepted,
)
from tests.support.models import X_TO_Y, inp, out, step

OPTIONAL = "optional: true"

# Y is A + 100 * B. The request's id says how to go wrong.
JOIN = """
class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        name = request.request_id()
        if name == "raise":
            raise ValueError("no good")
        if name.endswith("refuse"):
            error = pb_utils.TritonError("no such row", pb_utils.TritonError.NOT_FOUND)
            return [pb_utils.InferenceResponse(error=error)]
        seen = {
            "id": name,
            "parameters": json.loads(request.parameters()),
            "sequence": [request.correlation_id(), request.flags()],
            "outputs": sorted(request.requested_output_names()),
        }
        b = pb_utils.get_input_tensor_by_name(request, "B")
        y = get(request, "A") + (100 * b.as_numpy() if b else 0)
        outputs = {"omit": {}, "doubles": {"Y": y.astype(np.float64)}}.get(name, {"Y": y})
        return [reply(SEEN=np.array([json.dumps(seen)], object), **outputs)]
"""
ADD_TEN = """
class TritonPythonModel:
    def execute(self, requests):
        return [reply(Y=get(request, "X") + 10) for request in requests]
"""


def link(model, source, target, **options):
    return step(model, {"X": source}, {"Y": target}, **options)


def build(repository):
    add, ensemble = repository.add, repository.add_ensemble
    add_ping(repository)
    add("left", GATE, GATE_CONFIG)
    add("right", GATE, GATE_CONFIG)
    seen = out("SEEN", "BYTES")
    add("join", JOIN, inp("A") + inp("B", extra=OPTIONAL) + out("Y") + seen + out("UNMAPPED"))
    add("versioned", config=X_TO_Y + "version_policy { all {} }")
    add("versioned", ADD_TEN, None, version=2)
    batching = "dynamic_batching { max_queue_delay_microseconds: 3600000000 }"
    add("pairs", GATE, "max_batch_size: 2 " + GATE_CONFIG + batching)

    join = step("join", {"A": "a", "B": "b"}, {"Y": "Y"})
    ensemble("diamond", X_TO_Y, join, link("left", "X", "a"), link("right", "X", "b"))
    chain = [link("left", "t", "u"), link("left", "u", "Y"), link("left", "X", "t")]
    ensemble("chain", X_TO_Y, *chain)
    ensemble("nested", X_TO_Y, link("chain", "X", "t"), link("diamond", "t", "Y"))
    fork = [link("left", "X", "Y"), link("right", "Y", "Z")]
    ensemble("taps", X_TO_Y + out("Z"), *fork)
    ensemble("nested_taps", X_TO_Y + out("Z"), step("taps", {"X": "X"}, {"Y": "Y", "Z": "Z"}))
    ensemble("echoes", X_TO_Y + out("X"), link("left", "X", "Y"))
    ensemble("nested_echo", X_TO_Y, step("echoes", {"X": "X"}, {"X": "t"}), link("left", "t", "Y"))
    ensemble("twice", X_TO_Y, step("join", {"A": "X", "B": "X"}, {"Y": "Y"}))
    ensemble(
        "optional",
        inp("A", extra=OPTIONAL) + inp("B", extra=OPTIONAL) + out("Y") + seen,
        step("join", {"A": "A", "B": "B"}, {"Y": "Y", "SEEN": "SEEN"}),
    )
    ensemble("after_join", X_TO_Y, step("join", {"A": "X"}, {"Y": "t"}), link("left", "t", "Y"))
    beside = [link("left", "X", "t"), link("right", "t", "Y"), step("join", {"A": "Z"}, {"Y": "W"})]
    ensemble("beside_join", X_TO_Y + out("W"), *beside, link("right", "X", "Z"))
    for version in (1, -1):
        ensemble(f"version{version}", X_TO_Y, link("versioned", "X", "Y", version=version))
    pairs = step("pairs", {"X": "X"}, {"Y": "Y", "BATCH": "BATCH"})
    ensemble("batched", "max_batch_size: 2 " + X_TO_Y + out("BATCH", "BYTES"), pairs)
    ensemble("implicit_batch", X_TO_Y, link("pairs", "X", "t"), link("left", "t", "Y"))
    matrices = inp("X", dims=(-1, 3)) + out("Y", dims=(-1, 3))
    ensemble("explicit_batch", matrices, link("pairs", "X", "Y"))
    ensemble("unbatched_member", "max_batch_size: 4 " + X_TO_Y, link("left", "X", "Y"))
    flat = {"dims": (2, 2), "extra": "reshape { shape: 4 }"}
    reshaped = "max_batch_size: 4 " + inp("X", **flat) + out("Y", **flat)
    ensemble("reshaped", reshaped, link("left", "X", "Y"))


def lists(outputs):
    return {name: array.tolist() for name, array in outputs.items()}


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("chain", {"Y": [4, 5]}),
        ("diamond", {"Y": [202, 303]}),
        ("nested", {"Y": [505, 606]}),
        ("taps", {"Y": [2, 3], "Z": [3, 4]}),
        ("twice", {"Y": [101, 202]}),
        ("echoes", {"X": [1, 2], "Y": [2, 3]}),
        ("nested_echo", {"Y": [2, 3]}),
        ("version1", {"Y": [2, 3]}),
        ("version-1", {"Y": [11, 12]}),
    ],
)
def test_tensors_follow_the_wiring_whatever_the_order_of_the_steps(client, model, expected):
    assert lists(infer(client, model, {"X": floats(1, 2)})) == expected


def test_concurrent_requests_do_not_mix(client):
    futures = [infer_later(client, "nested", {"X": floats(n)}) for n in range(100)]
    assert [future.result()["Y"][0] for future in futures] == [101 * n for n in range(4, 104)]


def test_branches_run_at_the_same_time(server, client):
    name = unique("hold")
    future = infer_later(client, "diamond", ONE, request_id=name)
    for model in ("left", "right"):
        wait_for_line(server, f"{model} began {name}.")
    for model in ("left", "right"):
        server.repository.touch(model, name)
    assert future.result()["Y"] == 202


@pytest.mark.parametrize("model", ["taps", "nested_taps"])
def test_a_step_that_no_requested_output_needs_is_not_run(server, client, model):
    held = Held(server, server.repository, "right")
    assert lists(infer(client, model, ONE, ["Y"])) == {"Y": [2]}
    held.release()
    assert lists(infer(client, model, ONE, ["Z"])) == {"Z": [3]}


def test_an_input_may_be_the_only_requested_output(client):
    with Stream(client) as stream:
        stream.send("echoes", ONE, ["X"])
        assert list(map(lists, stream.collect())) == [{"X": [1]}]


def test_a_member_sees_the_request_and_is_asked_only_for_what_is_needed(client):
    options = {"request_id": "r", "parameters": {"k": 3}, "sequence_id": 7, "sequence_start": True}
    result = client.infer("optional", to_inputs({"A": floats(1)}), **options)
    seen = {"id": "r", "parameters": {"k": 3}, "sequence": [7, 1], "outputs": ["SEEN", "Y"]}
    assert json.loads(result.as_numpy("SEEN")[0]) == seen
    response = result.get_response()
    assert (response.model_name, response.model_version, response.id) == ("optional", "1", "r")
    assert response.parameters["sequence_id"].int64_param == 7
    assert response.parameters["sequence_start"].bool_param
    only = infer(client, "optional", {"A": floats(1)}, ["SEEN"])
    assert json.loads(only["SEEN"][0])["outputs"] == ["SEEN"]


def test_a_step_runs_without_an_optional_input(client):
    assert infer(client, "optional", {"A": floats(1)})["Y"] == 1
    assert infer(client, "optional", {"A": floats(1), "B": floats(2)})["Y"] == 201


def test_a_final_output_that_is_omitted_is_absent(client):
    assert list(infer(client, "optional", {"A": floats(1)}, request_id="omit")) == ["SEEN"]


@pytest.mark.parametrize(
    ("model", "arrays", "name", "status", "text"),
    [
        ("optional", {"B": floats(1)}, "", "INVALID_ARGUMENT", "missing required input(s) ['A']"),
        ("after_join", ONE, "omit", "INVALID_ARGUMENT", "missing required input(s) ['X']"),
        ("after_join", ONE, "doubles", "INVALID_ARGUMENT", "data-type is 'FP64'"),
        ("after_join", ONE, "refuse", "NOT_FOUND", "no such row"),
        ("after_join", ONE, "raise", "INTERNAL", "ValueError: no good"),
        ("nested", ONE, "refuse", "NOT_FOUND", "in ensemble 'diamond', no such row"),
    ],
)
def test_a_failed_step_keeps_its_code_and_names_the_ensemble(
    client, model, arrays, name, status, text
):
    got, message = failure(infer, client, model, arrays, request_id=name)
    assert got == status
    assert message.startswith(f"in ensemble '{model}', ")
    assert text in message
    assert infer(client, "after_join", ONE)["Y"] == 2


def test_a_bad_request_is_checked_against_the_ensemble_itself(client):
    status, message = failure(infer, client, "chain", ONE, ["t"])
    assert status == "INVALID_ARGUMENT"
    assert "unexpected inference output 't' for model 'chain'" in message


def test_a_failed_branch_cancels_the_others_without_waiting_for_them(server, client):
    name = unique("hold") + "refuse"
    future = infer_later(client, "beside_join", ONE, request_id=name)
    wait_for_line(server, f"left began {name}.")
    server.repository.touch("right", name)
    assert failure(future.result)[0] == "NOT_FOUND"
    wait_for_line(server, f"left saw {name} cancelled.")
    server.repository.touch("left", name)


def test_cancelling_reaches_the_running_step_and_the_later_ones_never_run(server, client):
    name, later = unique("hold"), unique("later")
    future = infer_later(client, "nested", ONE, request_id=name)
    wait_for_line(server, f"left began {name}.")
    future.call.cancel()
    wait_for_line(server, f"left saw {name} cancelled.")
    server.repository.touch("left", name)
    infer(client, "nested", ONE, request_id=later)
    wait_for_line(server, f"left began {later}.", 4)
    assert server.log.count(f"began {name}.") == 1


def test_a_step_shares_a_batch_with_a_direct_request(client):
    row = {"X": floats([1, 2])}
    with Stream(client) as stream:
        stream.send("pairs", row, request_id="direct")
        wait_until_accepted(stream)
        outputs = infer(client, "batched", row, request_id="step")
    assert outputs["Y"].tolist() == [[2, 3]]
    assert batch_of(outputs) == ["direct", "step"]


def test_a_batch_of_one_comes_and_goes_around_a_member_that_batches(client):
    futures = [infer_later(client, "implicit_batch", {"X": floats(n, n, n)}) for n in (1, 2)]
    assert [future.result()["Y"].tolist() for future in futures] == [[3, 3, 3], [4, 4, 4]]


def test_an_unbatched_ensemble_may_spell_out_the_batch_dimension(client):
    outputs = infer(client, "explicit_batch", {"X": np.zeros((2, 3), np.float32)})
    assert outputs["Y"].tolist() == [[1, 1, 1]] * 2
    _, message = failure(infer, client, "explicit_batch", {"X": np.zeros((3, 3), np.float32)})
    assert "batch-size must be <= 2 for 'pairs'" in message


def test_an_unbatched_member_takes_one_row_but_not_two(client):
    assert infer(client, "unbatched_member", {"X": floats([1, 2])})["Y"].tolist() == [[2, 3]]
    status, message = failure(infer, client, "unbatched_member", {"X": floats([1], [2])})
    assert status == "INVALID_ARGUMENT"
    assert "unexpected shape for input 'X' for model 'left'" in message


def test_an_ensemble_reshapes_its_input_and_output_around_an_unbatched_member(client):
    outputs = infer(client, "reshaped", {"X": floats([[1, 2], [3, 4]])})
    assert outputs["Y"].tolist() == [[[2, 3], [4, 5]]]
