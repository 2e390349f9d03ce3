"""ModelStatistics. Each test has a model of its own, or reads differences."""

import json
import time
import urllib.request

import numpy as np
import pytest

from tests.support.clients import Stream, floats, infer
from tests.support.gates import GATE, GATE_CONFIG, Held, failure
from tests.support.metrics import counts, enqueue, statistics, wait_for_pending
from tests.support.models import ADD_ONE, DECOUPLED, X_TO_Y, step
from tests.support.server import eventually

FLAGS = ("--model-control-mode=explicit", "--load-model=*")
PHASES = ("compute_input", "compute_infer", "compute_output")
NAP = 0.05

NAPPER = f"""
class TritonPythonModel:
    def execute(self, requests):
        if get(requests[0], "X").min() < 0:
            raise ValueError("negative")
        time.sleep({NAP})
        return [reply(Y=get(request, "X")) for request in requests]
"""
THRICE = """
class TritonPythonModel:
    def execute(self, requests):
        sender = requests[0].get_response_sender()
        for flags in (0, 0, FINAL):
            sender.send(reply(Y=get(requests[0], "X")), flags)
"""
WARMUP = (
    'model_warmup { inputs { key: "X" value { data_type: TYPE_FP32 dims: 1 zero_data: true } } }'
)


def build(repository):
    repository.add("batched", GATE, f"max_batch_size: 8 {GATE_CONFIG} dynamic_batching {{}}")
    for name in ("napper", "member", "failing"):
        repository.add(name, NAPPER)
    repository.add("thrice", THRICE, X_TO_Y + DECOUPLED)
    repository.add("unused", config=X_TO_Y + WARMUP)
    repository.add("reloaded")
    repository.add("versioned", config=X_TO_Y + "version_policy { all {} }")
    repository.add("versioned", ADD_ONE, None, version=2)
    steps = step("member", {"X": "X"}, {"Y": "T"}), step("member", {"X": "T"}, {"Y": "Y"})
    repository.add_ensemble("ensemble", X_TO_Y, *steps)


def successes(count):
    return dict.fromkeys(("success", "queue", *PHASES), count)


def rows(count):
    return {"X": np.ones((count, 1), np.float32)}


def test_a_model_starts_at_zero_whatever_its_warm_up_ran(client):
    entry = statistics(client, "unused")
    assert (entry.name, entry.version, entry.last_inference) == ("unused", "1", 0)
    assert (entry.inference_count, entry.execution_count, len(entry.batch_stats)) == (0, 0, 0)
    assert counts(client, "unused") == {}


def test_requests_rows_and_batches_are_counted_apart(server, client):
    held = Held(server, server.repository, "batched", rows(1))
    futures = [enqueue(server, "batched", rows(count)) for count in (2, 3)]
    enqueue(server, "batched", rows(1)).call.cancel()
    wait_for_pending(server, "batched", 2)
    began = time.monotonic_ns()
    futures.append(enqueue(server, "batched", rows(1)))
    waited = time.monotonic_ns() - began
    held.release()
    for future in futures:
        future.result()
    infer(client, "batched", rows(1))
    entry = statistics(client, "batched")
    assert (entry.inference_count, entry.execution_count) == (8, 3)
    assert counts(client, "batched") == {**successes(5), "fail": 1}
    assert [(b.batch_size, b.compute_infer.count) for b in entry.batch_stats] == [(1, 2), (6, 1)]
    assert entry.inference_stats.queue.ns >= 2 * waited


def test_times_are_cumulative_and_fit_inside_what_the_client_saw(client):
    began, epoch = time.monotonic_ns(), time.time()
    for _ in range(2):
        infer(client, "napper", {"X": floats(1)})
    elapsed, entry = time.monotonic_ns() - began, statistics(client, "napper")
    times = entry.inference_stats
    parts = [getattr(times, name).ns for name in ("queue", *PHASES)]
    assert min(parts) > 0
    assert 2 * NAP * 1e9 <= times.compute_infer.ns < sum(parts) <= times.success.ns <= elapsed
    assert 2 * NAP * 1e9 <= entry.batch_stats[0].compute_infer.ns <= elapsed
    assert epoch * 1e3 <= entry.last_inference <= time.time() * 1e3 + 1


def test_a_batch_that_fails_is_an_execution_and_a_malformed_request_is_nothing(client):
    assert failure(infer, client, "failing", {"X": floats(-1)})[0] == "INTERNAL"
    assert failure(infer, client, "failing", {"Z": floats(1)})[0] == "INVALID_ARGUMENT"
    entry = eventually(lambda: (e := statistics(client, "failing")).execution_count and e)
    assert (entry.inference_count, entry.execution_count) == (0, 1)
    assert counts(client, "failing") == {"fail": 1}
    assert entry.inference_stats.fail.ns > 0


def test_a_decoupled_request_counts_once(client):
    with Stream(client) as stream:
        stream.send("thrice", {"X": floats(1)})
        assert len(stream.collect()) == 3
    assert counts(client, "thrice") == successes(1)


def test_an_ensemble_has_the_compute_time_of_its_steps(client):
    infer(client, "ensemble", {"X": floats(1)})
    failure(infer, client, "ensemble", {"X": floats(-1)})
    assert counts(client, "ensemble") == {**successes(1), "fail": 1}
    assert counts(client, "member") == {**successes(2), "fail": 1}
    whole, part = (statistics(client, name).inference_stats for name in ("ensemble", "member"))
    assert whole.success.ns > whole.compute_infer.ns == part.compute_infer.ns


def test_versions_are_counted_apart(client):
    for version in ("1", "2", ""):
        infer(client, "versioned", {"X": floats(1)}, model_version=version)
    entries = client.get_inference_statistics("versioned").model_stats
    assert [(entry.version, entry.inference_count) for entry in entries] == [("1", 1), ("2", 2)]
    assert statistics(client, "versioned", "1") == entries[0]


def test_no_name_gives_every_model(server, client):
    names = [entry.name for entry in client.get_inference_statistics().model_stats]
    assert sorted(names) == sorted(
        ["versioned", *(p.name for p in server.repository.path.iterdir())]
    )


@pytest.mark.parametrize(("model", "version"), [("absent", ""), ("unused", "9")])
def test_an_unknown_model_is_an_invalid_argument(client, model, version):
    status, message = failure(client.get_inference_statistics, model, version)
    assert (status, f"'{model}'" in message) == ("INVALID_ARGUMENT", True)


def test_http_gives_the_same_as_numbers(server, client):
    infer(client, "reloaded", {"X": floats(1)})
    with urllib.request.urlopen(f"http://{server.http_address}/v2/models/reloaded/stats") as page:
        [entry] = json.load(page)["model_stats"]
    success = statistics(client, "reloaded").inference_stats.success
    assert entry["inference_stats"]["success"] == {"count": success.count, "ns": success.ns}


def test_counts_run_on_through_a_reload_and_begin_again_after_an_unload(server, client):
    infer(client, "reloaded", {"X": floats(1)})
    before = statistics(client, "reloaded").inference_count
    with (server.repository.path / "reloaded/1/model.py").open("a") as file:
        file.write("# changed\n")
    client.load_model("reloaded")
    infer(client, "reloaded", {"X": floats(1)})
    assert statistics(client, "reloaded").inference_count == before + 1
    client.unload_model("reloaded")
    assert failure(statistics, client, "reloaded")[0] == "INVALID_ARGUMENT"
    client.load_model("reloaded")
    assert counts(client, "reloaded") == {}
