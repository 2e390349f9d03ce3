"""Priority levels, their queue policies, and `preserve_ordering`."""

import re

import numpy as np
import pytest

from tests.support.clients import Stream, infer, infer_later
from tests.support.gates import (
    GATE,
    GATE_CONFIG,
    Held,
    add_ping,
    batch_of,
    failure,
    unique,
    wait_for_line,
    wait_until_accepted,
)
from tests.support.metrics import counts, enqueue, metric
from tests.support.models import ADD_ONE, DECOUPLED, X_TO_Y, step

FLAGS = ("--exit-on-error=false",)
ROW = {"X": np.ones((1, 1), np.float32)}
LEVELS = "priority_levels: 3 default_priority_level: 2 "
EXPIRED = ("UNAVAILABLE", "Request timeout expired")
BAD_CONFIGS = {
    "default priority level must be in range [1, 2], got 0": "priority_levels: 2",
    "must have priority level in range [1, 3], got 4": LEVELS + "priority_queue_policy { key: 4 }",
}

# Sends two responses, the second once a file named by the request's id exists.
TWICE = """
class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            sender.send(reply(Y=get(request, "X")))
            wait_for_file(request.request_id())
            sender.send(reply(Y=get(request, "X")), FINAL)
            print(f"sent all of {request.request_id()}")
"""


def level(number, policy):
    return f"priority_queue_policy {{ key: {number} value {{ {policy} }} }} "


def build(repository):
    def add(name, batching, rows=1, instances=1):
        config = f"max_batch_size: {rows} {GATE_CONFIG} instance_group {{ count: {instances} }}"
        repository.add(name, GATE, f"{config} dynamic_batching {{ {batching} }}")

    add_ping(repository)
    add("ranked", LEVELS, rows=8)
    add("flat", "", rows=8)
    add(
        "policed",
        LEVELS
        + "default_queue_policy { max_queue_size: 1 allow_timeout_override: true }"
        + level(1, "timeout_action: DELAY allow_timeout_override: true")
        + level(3, "default_timeout_microseconds: 20000 allow_timeout_override: true"),
    )
    add("ordered", "preserve_ordering: true", instances=2)
    add("unordered", "", instances=2)
    ordered = "dynamic_batching { preserve_ordering: true } instance_group { count: 2 }"
    repository.add("twice", TWICE, f"max_batch_size: 1 {X_TO_Y} {DECOUPLED} {ordered}")
    through = step("ranked", {"X": "X"}, {name: name for name in ("Y", "BATCH", "PID")})
    repository.add_ensemble("ensemble", f"max_batch_size: 8 {GATE_CONFIG}", through)
    for index, text in enumerate(BAD_CONFIGS.values()):
        repository.add(f"bad{index}", ADD_ONE, f"{X_TO_Y} dynamic_batching {{ {text} }}")


@pytest.fixture
def hold(server):
    return lambda model: Held(server, server.repository, model, ROW)


@pytest.mark.parametrize(
    ("model", "called", "expected"),
    [
        ("ranked", "ranked", "dfbceag"),
        ("ranked", "ensemble", "dfbceag"),
        ("flat", "flat", "abcdefg"),
    ],
)
def test_a_batch_is_filled_by_level_and_then_by_arrival(client, hold, model, called, expected):
    """No priority, or one that the model does not have, is the default level."""
    held = hold(model)
    with Stream(client) as stream:
        for name, priority in zip("abcdefg", [3, 0, 2, 1, (1 << 64) - 1, 1, 3], strict=True):
            stream.send(called, ROW, request_id=name, priority=priority)
        wait_until_accepted(stream)
        held.release()
        assert stream.receive().as_numpy("BATCH")[0].decode().split() == list(expected)


def test_each_level_has_its_own_queue_size(server, client, hold):
    held = hold("policed")
    futures = [enqueue(server, "policed", ROW, priority=priority) for priority in (2, 1, 1)]
    status, message = failure(infer, client, "policed", ROW)
    held.release()
    assert (status, message.split(":")[0]) == ("UNAVAILABLE", "Exceeds maximum queue size")
    assert [future.result()["Y"] for future in futures] == [2, 2, 2]


def test_a_request_can_shorten_the_timeout_of_its_level_but_not_lengthen_it(server, client, hold):
    def rejected():
        return metric(server, "nv_inference_request_failure", model="policed", reason="REJECTED")

    before, held = rejected(), hold("policed")
    patient = enqueue(server, "policed", ROW, priority=1, timeout=(1 << 63) - 1)
    for options in ({"priority": 3}, {"priority": 3, "timeout": 10**10}, {"timeout": 1000}):
        assert failure(infer, client, "policed", ROW, **options) == EXPIRED
    held.release()
    assert patient.result()["Y"] == 2
    assert rejected() == before + 3


def test_a_delayed_request_runs_after_the_timely_ones_of_its_level(server, client, hold):
    held = hold("policed")
    futures = [
        enqueue(server, "policed", ROW, request_id="order-low"),
        enqueue(server, "policed", ROW, request_id="order-late", priority=1, timeout=1000),
        enqueue(server, "policed", ROW, request_id="order-timely", priority=1),
    ]
    assert failure(infer, client, "policed", ROW, priority=3) == EXPIRED  # so time has passed
    held.release()
    assert [future.result()["Y"] for future in futures] == [2, 2, 2]
    server.wait_for_log("began order-", 3)
    assert re.findall(r"began order-(\w+)", server.log) == ["timely", "late", "low"]


def test_without_preserve_ordering_an_answer_overtakes(client, hold):
    held = hold("unordered")
    assert infer(client, "unordered", ROW)["Y"] == 2
    assert not held.future.done()
    held.release()


def overtakers(server, count):
    """Requests that have been run by the second instance, one after another."""
    futures = []
    for name in (unique("quick") for _ in range(count)):
        futures.append(infer_later(server.client(), "ordered", ROW, request_id=name))
        wait_for_line(server, f"ordered began {name}.")
    return futures


def test_preserve_ordering_holds_answers_but_not_instances(server, client, hold):
    before, held = counts(client, "ordered"), hold("ordered")
    futures = overtakers(server, 3)
    assert counts(client, "ordered") == before
    assert not any(future.done() for future in futures)
    assert batch_of(held.release()) == [held.id]
    assert [future.result()["Y"] for future in futures] == [2, 2, 2]


def test_a_cancelled_request_holds_no_answer_back(server, hold):
    held = hold("ordered")
    futures = overtakers(server, 2)
    held.future.call.cancel()
    assert [future.result()["Y"] for future in futures] == [2, 2]
    server.repository.touch("ordered", held.id)


def test_a_request_whose_worker_dies_holds_no_answer_back(server, hold):
    first, second = hold("ordered"), hold("ordered")
    pids = {held.release()["PID"].item() for held in (first, second)}
    held = hold("ordered")
    futures = overtakers(server, 2)
    for worker in server.workers():
        if worker.pid in pids:
            worker.kill()
    assert failure(held.future.result)[0] == "INTERNAL"
    assert futures[0].result()["Y"] == 2


def test_preserve_ordering_keeps_each_stream_of_responses_whole(server, client):
    server.repository.touch("twice", "second")
    with Stream(client) as stream:
        stream.send("twice", ROW, request_id="first")
        stream.send("twice", ROW, request_id="second")
        wait_for_line(server, "sent all of second")
        server.repository.touch("twice", "first")
        order = [stream.receive().get_response().id for _ in range(4)]
    assert order == ["first", "first", "second", "second"]


@pytest.mark.parametrize(("index", "text"), list(enumerate(BAD_CONFIGS)))
def test_a_level_out_of_range_fails_the_load(client, index, text):
    reasons = {entry.name: entry.reason for entry in client.get_model_repository_index().models}
    assert text in reasons[f"bad{index}"]
