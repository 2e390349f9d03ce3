"""Dynamic batching. Where the delay is an hour, a batch that comes back did not wait for it."""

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
    receive_arrays,
    unique,
    wait_for_line,
    wait_until_accepted,
)
from tests.support.models import inp

HOUR = "max_queue_delay_microseconds: 3600000000"


def build(repository):
    def add(name, batching):
        extras = inp("RAGGED", extra="optional: true allow_ragged_batch: true")
        extras += inp("OPTIONAL", extra="optional: true")
        repository.add(name, GATE, f"max_batch_size: 8 {GATE_CONFIG} {extras} {batching}")

    add_ping(repository)
    add("unbatched", "")
    add("patient", f"dynamic_batching {{ preferred_batch_size: 4 {HOUR} }}")
    add("brief", "dynamic_batching { max_queue_delay_microseconds: 20000 }")
    add(
        "eager",
        "dynamic_batching { preferred_batch_size: [2, 4, 8] "
        "default_queue_policy { max_queue_size: 12 allow_timeout_override: true } }",
    )
    add(
        "expiring",
        f"dynamic_batching {{ {HOUR} "
        "default_queue_policy { default_timeout_microseconds: 100000 } }",
    )


def rows(count, width=1, **widths):
    return {name: np.ones((count, w), np.float32) for name, w in {"X": width, **widths}.items()}


def batches(server, model, requests, busy=False):
    """The batches, as positions in `requests`. If `busy`, all are queued before any runs."""
    held = busy and Held(server, server.repository, model, rows(1))
    with Stream(server.client()) as stream:
        for number, arrays in enumerate(requests):
            stream.send(model, {**arrays, "X": arrays["X"] * number}, request_id=str(number))
        if held:
            wait_until_accepted(stream)
            held.release()
        answers = receive_arrays(stream, len(requests))
    for number, (arrays, answer) in enumerate(zip(requests, answers, strict=True)):
        np.testing.assert_array_equal(answer["Y"], arrays["X"] * number + 1, strict=True)
    return list(dict.fromkeys("".join(batch_of(answer)) for answer in answers))


@pytest.mark.parametrize(
    ("requests", "expected"),
    [
        pytest.param([rows(1)] * 8, ["0123", "4567"], id="a preferred size"),
        pytest.param([rows(3), rows(1)], ["01"], id="sizes count rows"),
        pytest.param([rows(3), rows(2), rows(2)], ["0", "12"], id="never split"),
        pytest.param([rows(1), rows(7)], ["0", "1"], id="above the preferred size"),
        pytest.param([rows(1), rows(2, 5), rows(2, 5)], ["0", "12"], id="another shape"),
        pytest.param([rows(2, RAGGED=1), rows(2, RAGGED=9)], ["01"], id="ragged"),
        pytest.param(
            [rows(2, 1, RAGGED=1), rows(2, 3, RAGGED=1), rows(2, 3, RAGGED=2)],
            ["0", "12"],
            id="ragged excuses only its own input",
        ),
        pytest.param(
            [rows(2), rows(2, OPTIONAL=1), rows(2, OPTIONAL=1)], ["0", "12"], id="optional inputs"
        ),
        pytest.param(
            [rows(2, OPTIONAL=1), dict(reversed(rows(2, OPTIONAL=1).items()))],
            ["01"],
            id="inputs in another order",
        ),
    ],
)
def test_what_closes_a_batch(server, requests, expected):
    assert batches(server, "patient", requests) == expected


def test_requests_of_different_clients_share_a_batch(server):
    futures = [infer_later(server.client(), "patient", rows(1), request_id=n) for n in "abcd"]
    assert [sorted(batch_of(future.result())) for future in futures] == [list("abcd")] * 4


def test_a_short_batch_leaves_after_the_delay_every_time(client):
    for name in "abc":
        assert batch_of(infer(client, "brief", rows(1), request_id=name)) == [name]


def test_a_backlog_leaves_in_the_largest_preferred_sizes(server):
    assert batches(server, "eager", [rows(1)] * 7, busy=True) == ["0123", "45", "6"]


def test_a_batch_never_passes_max_batch_size(server):
    assert batches(server, "brief", [rows(3)] * 5, busy=True) == ["01", "23", "4"]


def test_without_dynamic_batching_requests_run_alone(server):
    assert batches(server, "unbatched", [rows(1)] * 3, busy=True) == ["0", "1", "2"]


def test_a_bad_request_does_not_join_or_spoil_a_batch(client):
    with Stream(client) as stream:
        for name, arrays in {"a": rows(2), "bad": rows(9), "b": rows(2)}.items():
            stream.send("patient", arrays, request_id=name)
        assert batch_of(receive_arrays(stream, 1)[0]) == ["a", "b"]
        assert "batch-size must be <= 8" in failure(stream.receive)[1]


def test_a_cancelled_request_leaves_the_batch_that_was_forming(client):
    with Stream(client) as stream:
        stream.send("patient", rows(2), request_id="cancelled")
        wait_until_accepted(stream)
    with Stream(client) as stream:
        wait_until_accepted(stream)
        stream.send("patient", rows(2), request_id="a")
        stream.send("patient", rows(2), request_id="b")
        assert batch_of(receive_arrays(stream, 1)[0]) == ["a", "b"]


def test_max_queue_size_counts_waiting_requests(server, client):
    held = Held(server, server.repository, "eager", rows(1))
    with Stream(client) as stream:
        for _ in range(12):
            stream.send("eager", rows(2))
        wait_until_accepted(stream)
        status, message = failure(infer, client, "eager", rows(1))
        held.release()
        assert all(answer["Y"].shape == (2, 1) for answer in receive_arrays(stream, 12))
    assert status == "UNAVAILABLE"
    assert message.startswith("Exceeds maximum queue size")
    assert infer(client, "eager", rows(1))["Y"] == 2


def test_a_request_that_times_out_in_the_queue_never_runs(server, client):
    # Its own, longer timeout does not count, because the policy allows no override.
    outcome = failure(infer, client, "expiring", rows(1), request_id="expired", timeout=10**10)
    assert outcome == ("UNAVAILABLE", "Request timeout expired")
    infer(client, "expiring", rows(8), request_id="full")
    wait_for_line(server, "expiring began full.")
    assert "expired" not in server.log


def test_a_timeout_covers_the_wait_but_not_the_run(server, client):
    name = unique("hold")
    running = infer_later(client, "eager", rows(1), request_id=name, timeout=50_000)
    wait_for_line(server, f"began {name}.")
    outcome = failure(infer, client, "eager", rows(1), timeout=100_000)
    server.repository.touch("eager", name)
    assert outcome == ("UNAVAILABLE", "Request timeout expired")
    assert running.result()["Y"] == 2


def test_a_timeout_is_ignored_unless_the_policy_allows_it(client):
    assert infer(client, "brief", rows(1), timeout=1)["Y"] == 2
