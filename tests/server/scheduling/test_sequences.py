"""Sequence batching: slots, order, controls, and every way in which a sequence ends."""

import json
import random

import numpy as np
import pytest
import tritonclient.http as http

from tests.support.clients import Stream, infer
from tests.support.gates import failure, receive_arrays, wait_for_line
from tests.support.metrics import counts, metric, pending, wait_for_pending
from tests.support.models import step
from tests.support.scripted import add_scripted, evaluate
from tests.support.sequences import (
    HOUR,
    SUMMER,
    SUMMER_TENSORS,
    Sequence,
    control,
    number,
    seen,
    sequence_batching,
)

FLAGS = ("--model-control-mode=explicit", "--load-model=*")
NEEDS_START = "must specify the START flag on the first request of the sequence"
CONTROLS = (
    control("START", "int32_false_true: [5, 7]")
    + control("END", "fp32_false_true: [0, 0.5]")
    + control("READY", "bool_false_true: [false, true]")
    + control("CORRID", "data_type: TYPE_INT32")
)
TWO_INSTANCES = "instance_group { count: 2 }"


def add(repository, name, rows, batching, extra=""):
    repository.add(name, SUMMER, f"max_batch_size: {rows} {SUMMER_TENSORS} {batching} {extra}")


def build(repository):
    delay = f"max_queue_delay_microseconds: {HOUR}"
    for name, rows, batching, *extra in (
        ("direct", 3, sequence_batching(CONTROLS)),
        ("thrifty", 4, sequence_batching(f"direct {{ minimum_slot_utilization: 0.5 {delay} }}")),
        ("oldest", 2, sequence_batching("oldest { max_candidate_sequences: 3 }")),
        ("patient", 2, sequence_batching(f"oldest {{ max_candidate_sequences: 3 {delay} }}")),
        ("single", 1, sequence_batching(control("CORRID", "data_type: TYPE_STRING"))),
        ("pair", 1, sequence_batching(), TWO_INSTANCES),
        ("forgetful", 1, sequence_batching(idle=300_000)),
        ("unbatched", 0, sequence_batching(CONTROLS)),
    ):
        add(repository, name, rows, batching, *extra)
    add_scripted(repository)
    through = step("oldest", {"X": "X"}, {"SEEN": "SEEN"})
    repository.add_ensemble("ensemble", f"max_batch_size: 1 {SUMMER_TENSORS}", through)


@pytest.mark.parametrize("model", ["direct", "oldest", "single", "pair", "ensemble"])
def test_interleaved_sequences_keep_their_own_order(server, client, model):
    """Eight at once, which is more than any of these has slots for."""
    turns = [sequence_id for sequence_id in range(1, 9) for _ in range(6)]
    random.Random(0).shuffle(turns)
    sums, expected = {}, []
    with Stream(client) as stream:
        for position, key in enumerate(turns):
            flags = {
                "sequence_start": key not in sums,
                "sequence_end": key not in turns[position + 1 :],
            }
            stream.send(model, number(position), sequence_id=key, **flags)
            sums[key] = sums.get(key, 0) + position
            expected.append(f'{{"sum": {sums[key]}, "id": {key}'.encode())
        answers = receive_arrays(stream, len(turns))
    assert [answer["SEEN"].item().split(b', "flags"')[0] for answer in answers] == expected


def test_controls_have_the_configured_values(server):
    sequence = Sequence(server, "direct", 41)
    views = [sequence.step(1), sequence.step(2), sequence.end(3)]
    assert [view["flags"] for view in views] == [1, 0, 2]
    assert [view["batch"] for view in views] == [
        [{"X": [[x]], "START": [[start]], "END": [[end]], "READY": [[True]], "CORRID": [[41]]}]
        for x, start, end in [(1, 7, 0), (2, 5, 0), (3, 5, 0.5)]
    ]


def test_controls_of_an_unbatched_model_have_no_batch_dimension(client):
    flags = {"sequence_id": 2, "sequence_start": True, "sequence_end": True}
    answer = infer(client, "unbatched", {"X": np.array([1], np.int32)}, **flags)["SEEN"].item()
    assert b'"START": [7], "END": [0.5], "READY": [true], "CORRID": [2]' in answer


def test_a_string_id_reaches_the_model(server):
    view = Sequence(server, "single", "user/1").end()
    assert (view["id"], view["batch"][0]["CORRID"]) == ("user/1", [["user/1"]])


def test_a_sequence_may_move_between_grpc_http_and_bls(server, client):
    def call(request):
        import triton_python_backend_utils as pb_utils

        inputs = [pb_utils.Tensor("X", np.array([[10]], np.int32))]
        response = pb_utils.InferenceRequest(
            model_name="single", inputs=inputs, requested_output_names=[], correlation_id="roving"
        ).exec()
        return json.loads(response.output_tensors()[0].as_numpy().item())["sum"]

    Sequence(server, "single", "roving").step(1)
    assert evaluate(client, call) == 11
    x = http.InferInput("X", [1, 1], "INT32").set_data_from_numpy(number(100)["X"])
    with http.InferenceServerClient(server.http_address) as other:
        result = other.infer("single", [x], sequence_id="roving", sequence_end=True)
    assert json.loads(result.as_numpy("SEEN").item())["sum"] == 111


def test_a_number_and_its_spelling_are_two_sequences(server):
    as_number, as_text = Sequence(server, "oldest", 7), Sequence(server, "oldest", "7")
    as_number.step(1)
    as_text.step(10)
    assert (as_number.end(1)["sum"], as_text.end(10)["sum"]) == (2, 20)


@pytest.mark.parametrize(
    ("rows", "options", "text"),
    [
        (1, {}, "must specify a non-zero or non-empty correlation ID"),
        (1, {"sequence_id": 9}, f"for sequence 9 to model 'direct' {NEEDS_START}"),
        (2, {"sequence_id": 9, "sequence_start": True}, "must specify batch-size 1"),
        (1, {"sequence_id": "nine", "sequence_start": True}, "'CORRID', which cannot hold 'nine'"),
        (1, {"sequence_id": 1 << 31, "sequence_start": True}, "which cannot hold 2147483648"),
        (1, {"sequence_id": "x" * 1025, "sequence_start": True}, "at most 1024 characters"),
    ],
)
def test_refusals(client, rows, options, text):
    status, message = failure(
        infer, client, "direct", {"X": np.ones((rows, 1), np.int32)}, **options
    )
    assert status == "INVALID_ARGUMENT"
    assert text in message
    assert "fail" not in counts(client, "direct")


def test_a_client_cannot_send_a_control(client):
    arrays = {**number(1), "READY": np.array([[True]])}
    message = failure(infer, client, "direct", arrays, sequence_id=9, sequence_start=True)[1]
    assert "expected 1 inputs but got 2" in message


def test_start_restarts_a_live_sequence_and_follows_an_ended_one(server):
    sequence = Sequence(server, "single")
    sequence.step(5)
    assert sequence.step(1, start=True)["sum"] == 1
    assert sequence.end(1)["sum"] == 2
    assert NEEDS_START in failure(sequence.step)[1]
    assert sequence.step(3, start=True, end=True)["sum"] == 3


def test_an_error_of_the_model_leaves_the_sequence_open(server):
    sequence = Sequence(server, "single")
    sequence.step(1)
    assert failure(sequence.step, 10, request_id="fail") == ("INTERNAL", "as told")
    assert sequence.end(1)["sum"] == 2


def test_direct_keeps_a_sequence_in_its_place_and_fills_the_gaps(server):
    first, second, third, fourth = (Sequence(server, "direct") for _ in range(4))
    assert [sequence.step()["slot"] for sequence in (first, second, third)] == [0, 1, 2]
    second.end()
    view = third.end(4)
    idle = {"X": [[0]], "START": [[5]], "END": [[0]], "READY": [[False]], "CORRID": [[0]]}
    assert (view["slot"], view["batch"][:2]) == (2, [idle, idle])
    assert fourth.end()["slot"] == 1
    first.end()


def test_direct_waits_for_its_minimum_slot_utilization(server):
    first = Sequence(server, "thrifty").enqueue(1, end=True)
    assert Sequence(server, "thrifty").end(2)["batch"] == [{"X": [[1]]}, {"X": [[2]]}]
    assert seen(first)["slot"] == 0


def test_oldest_batches_one_request_of_each_sequence_without_gaps(server):
    a, b, c = (Sequence(server, "oldest") for _ in range(3))
    a.hold(1)
    futures = [c.enqueue(2), c.enqueue(3, end=True), b.enqueue(4, end=True)]
    a.release()
    batches = [[row["X"][0][0] for row in seen(future)["batch"]] for future in futures]
    assert batches == [[2, 4], [3], [2, 4]]
    a.end()


def test_oldest_waits_for_a_preferred_size(server):
    first = Sequence(server, "patient").enqueue(1, end=True)
    assert len(Sequence(server, "patient").end(2)["batch"]) == len(seen(first)["batch"]) == 2


@pytest.mark.parametrize(("model", "slots"), [("direct", 3), ("oldest", 3), ("pair", 2)])
def test_the_backlog_gets_slots_in_order_of_arrival(server, model, slots):
    seated = [Sequence(server, model) for _ in range(slots)]
    for sequence in seated:
        sequence.step()
    early, late = Sequence(server, model), Sequence(server, model)
    first, last = early.enqueue(1), late.enqueue(10, end=True)
    second = early.enqueue(2)
    seated.pop().end()
    assert (seen(first)["sum"], seen(second)["sum"], pending(server, model)) == (1, 3, 1)
    early.end()
    assert seen(last)["sum"] == 10
    for sequence in seated:
        sequence.end()


def test_sequences_spread_over_instances_and_stay_there(server):
    a, b = Sequence(server, "pair"), Sequence(server, "pair")
    pids = [a.step()["pid"], b.step()["pid"]]
    assert pids[0] != pids[1]
    held = a.hold()
    behind = a.enqueue(end=True)
    assert b.end()["pid"] == pids[1]
    a.release()
    assert seen(held)["pid"] == seen(behind)["pid"] == pids[0]


def test_an_idle_sequence_gives_up_its_slot(server):
    idle = Sequence(server, "forgetful")
    idle.step()
    assert Sequence(server, "forgetful").end(2)["sum"] == 2
    status, message = failure(idle.step)
    assert status == "INVALID_ARGUMENT"
    assert f"{NEEDS_START}; it was ended because it was idle for 0.3 s" in message


def test_a_sequence_that_runs_or_waits_is_not_idle(server):
    running, waiting = Sequence(server, "forgetful"), Sequence(server, "forgetful")
    running.hold(1)
    waiting.enqueue(10)
    # This takes longer than the idle time.
    assert failure(Sequence(server, "forgetful").step, timeout=400_000)[0] == "UNAVAILABLE"
    ends = [running.enqueue(1, end=True), waiting.enqueue(10, end=True)]
    running.release()
    assert [seen(future)["sum"] for future in ends] == [2, 20]


def test_a_timeout_in_the_backlog_fails_the_whole_sequence(server):
    seated, late, patient = (Sequence(server, "single") for _ in range(3))
    seated.step()
    first, other = late.enqueue(), patient.enqueue(4, end=True, timeout=(1 << 63) - 1)
    for future in (late.send(timeout=1000), first):
        status, message = failure(future.result)
        assert status == "UNAVAILABLE"
        assert message.startswith("timeout of the corresponding sequence has been expired")
    assert "no slot came free" in failure(late.step)[1]
    assert metric(server, "nv_inference_request_failure", model="single", reason="REJECTED") == 2
    seated.end()
    assert seen(other)["sum"] == 4


def test_a_timeout_spares_a_sequence_that_has_a_slot(server):
    sequence = Sequence(server, "single")
    sequence.hold(1)
    behind = sequence.enqueue(1, end=True, timeout=1)
    sequence.release()
    assert seen(behind)["sum"] == 2


def test_cancelling_a_queued_request_ends_the_sequence_there(server):
    sequence = Sequence(server, "single")
    sequence.hold(1)
    before, cancelled, after = (sequence.enqueue(1) for _ in range(3))
    cancelled.call.cancel()
    status, message = failure(after.result)
    assert (status, "one of its requests was cancelled" in message) == ("CANCELLED", True)
    sequence.release()
    assert seen(before)["sum"] == 2
    assert "was cancelled" in failure(sequence.step)[1]
    assert Sequence(server, "single").end(5)["sum"] == 5


def test_cancelling_a_running_request_ends_the_sequence(server):
    sequence = Sequence(server, "single")
    running, after = sequence.hold(), sequence.enqueue()
    afresh = sequence.enqueue(3, start=True, end=True)
    running.call.cancel()
    assert failure(after.result)[0] == "CANCELLED"
    assert seen(afresh)["sum"] == 3


def test_a_cancelled_sequence_leaves_the_backlog(server):
    seated = Sequence(server, "single")
    seated.step()
    Sequence(server, "single").enqueue().call.cancel()
    wait_for_pending(server, "single", 0)
    seated.end()
    assert Sequence(server, "single").end(5)["sum"] == 5


def test_a_death_fails_the_sequences_of_that_instance_alone(server):
    doomed, spared, waiting = (Sequence(server, "pair") for _ in range(3))
    spared.step(1)
    doomed.hold(1)
    fatal, behind = doomed.enqueue(request_id="die"), doomed.enqueue()
    backlogged = waiting.enqueue(7, end=True)
    doomed.release()
    assert "is not healthy" in failure(fatal.result)[1]
    status, message = failure(behind.result)
    assert (status, "its instance died" in message) == ("INTERNAL", True)
    assert "its instance died" in failure(doomed.step)[1]
    assert seen(backlogged)["sum"] == 7
    assert spared.end(1)["sum"] == 2


def test_an_idle_sequence_does_not_outlive_its_instance(server):
    bystander = Sequence(server, "oldest")
    bystander.step(1)
    failure(Sequence(server, "oldest").step, request_id="die")
    assert Sequence(server, "oldest").end(2)["sum"] == 2
    status, message = failure(bystander.step, 1)
    assert (status, "its instance died" in message) == ("INVALID_ARGUMENT", True)
    assert bystander.step(3, start=True, end=True)["sum"] == 3


def test_a_sequence_finishes_on_the_instance_that_a_reload_replaces(server, client):
    add(server.repository, "reloaded", 1, sequence_batching())
    client.load_model("reloaded")
    old = Sequence(server, "reloaded")
    pid = old.step(1)["pid"]
    with (server.repository.path / "reloaded/1/model.py").open("a") as file:
        file.write("# changed\n")
    client.load_model("reloaded")
    assert Sequence(server, "reloaded").end()["pid"] != pid
    view = old.end(1)
    assert (view["pid"], view["sum"]) == (pid, 2)
    wait_for_line(server, "reloaded finalized.")


def test_an_unload_does_not_wait_for_open_sequences(server, client):
    add(server.repository, "unloaded", 1, sequence_batching())
    client.load_model("unloaded")
    Sequence(server, "unloaded").step()
    backlogged = Sequence(server, "unloaded").enqueue(3)
    client.unload_model("unloaded")
    assert seen(backlogged)["sum"] == 3
    wait_for_line(server, "unloaded finalized.")


def test_stopping_answers_the_backlog(repository, serve):
    add(repository, "single", 1, sequence_batching())
    server = serve()
    Sequence(server, "single").step()
    backlogged = Sequence(server, "single").enqueue(3)
    assert server.stop() == 0
    assert seen(backlogged)["sum"] == 3
