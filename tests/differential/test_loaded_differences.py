"""Each row under "Loading and scheduling that differ" on the compatibility page."""

import json

import numpy as np
import pytest

from tests.differential import page
from tests.differential.models import CACHED, COUNTING, add_ensemble, hold
from tests.differential.peer import reported, status
from tests.server.transports.grpc.models import add_puppet, returning, running
from tests.support.clients import floats
from tests.support.gates import unique
from tests.support.models import ADD_ONE, PRELUDE, X_TO_Y, inp, out, parameter, step
from tests.support.sequences import SUMMER, SUMMER_TENSORS, control, number, sequence_batching
from tests.support.server import eventually
from tests.support.transports import shared_memory
from tests.support.wire import OpenStream, request

INVALID = "INVALID_ARGUMENT"
FAILING = "class TritonPythonModel:\n  def initialize(self, args): raise OSError('no')"
ONE_ROW = {"X": floats([1])}

# The row's first cell: (a question about a model of a new name, inferlane's answer, Triton's).
DIFFERENCES = {}


def differs(row, ours, theirs):
    return lambda ask: DIFFERENCES.setdefault(row, (ask, ours, theirs))[0]


def loaded(peer, name):
    assert peer.load(name, "grpc") is None


@differs("Loading an unknown model", ["NOT_FOUND", 404], ["INTERNAL", 500])
def unknown_model(peer, shelf, name):
    return [status(peer.load(name, via)) for via in ("grpc", "http")]


@differs("Loading with a config or override that cannot be read", [INVALID, 400], ["INTERNAL", 500])
def bad_override(peer, shelf, name):
    shelf.add(name)
    return [status(peer.load(name, via, config="{")) for via in ("grpc", "http")]


@differs("The server after a load request fails", True, False)
def failed_load(peer, shelf, name):
    shelf.add(name, FAILING)
    assert peer.load(name, "grpc")
    return peer.call("ServerReady").get("ready", False)


@differs("Uploading a model's files", INVALID, "OK")
def upload(peer, shelf, name):
    files = {"file:1/model.py": (PRELUDE + ADD_ONE).encode()}
    return status(peer.load(name, "grpc", config=json.dumps({"backend": "python"}), **files))


@differs("Registering system or CUDA shared memory", INVALID, "OK")
def registration(peer, shelf, name):
    with shared_memory(8) as memory:
        answer = peer.register(name, "grpc", key=memory.name, byte_size=8)
        peer.call("SystemSharedMemoryUnregister")
    return status(answer)


@differs("The escape `\\?` in a config's string", "\\?", "?")
def escape(peer, shelf, name):
    shelf.add(name, config=X_TO_Y + parameter("p", "\\?"))
    loaded(peer, name)
    return peer.http(f"/v2/models/{name}/config")["parameters"]["p"]["string_value"]


@differs("A space after a minus sign in a config", INVALID, "OK")
def spaced_minus(peer, shelf, name):
    shelf.add(name, config=X_TO_Y.replace("-1", "- 1"))
    return status(peer.load(name, "grpc"))


def load_ensemble(peer, shelf, name, config, *steps):
    if not (shelf.path / "optional").exists():
        shelf.add("optional", config=inp("X", extra="optional: true") + out("Y"))
    add_ensemble(shelf, name, config, *steps)
    return status(peer.load(name, "grpc")) == "OK"


STEP = step("optional", {"X": "X"}, {"Y": "Y"})


@differs("A step without `model_version`", True, False)
def versionless_step(peer, shelf, name):
    return load_ensemble(peer, shelf, name, X_TO_Y, STEP.replace("model_version: -1", ""))


@differs("A step without inputs", True, False)
def inputless_step(peer, shelf, name):
    source = step("optional", {}, {"Y": "Z"})
    return load_ensemble(peer, shelf, name, X_TO_Y + out("Z"), STEP, source)


@differs("An ensemble's config names a `backend`", True, False)
def ensemble_with_backend(peer, shelf, name):
    return load_ensemble(peer, shelf, name, 'backend: "python"\n' + X_TO_Y, STEP)


@differs("Requests that differ only in a parameter, with `response_cache`", 2, 1)
def cache_key(peer, shelf, name):
    add_puppet(shelf, name, X_TO_Y + CACHED)
    loaded(peer, name)
    messages = [running(COUNTING, name, parameters={"seed": seed}) for seed in (1, 2)]
    return len({peer.infer(message)["contents"][0] for message in messages})


@differs("A failed request in the cache's statistics", 0, 1)
def failed_miss(peer, shelf, name):
    def counted():
        stats = peer.http(f"/v2/models/{name}/stats")["model_stats"][0]["inference_stats"]
        return stats["fail"]["count"] and stats

    add_puppet(shelf, name, X_TO_Y + CACHED)
    loaded(peer, name)
    peer.infer(returning("1 / 0", name))
    return eventually(counted)["cache_miss"]["count"]


@differs("A request's `timeout`, where the queue policy has no default", "UNAVAILABLE", "OK")
def timeout_without_default(peer, shelf, name):
    policy = "dynamic_batching { default_queue_policy { allow_timeout_override: true } }"
    add_puppet(shelf, name, "max_batch_size: 1\n" + X_TO_Y + policy)
    loaded(peer, name)
    with OpenStream(peer.stub) as stream:
        release = hold(shelf, name, stream)
        message = returning("reply()", name, ONE_ROW, {"timeout": 1})
        late = peer.stub.ModelInfer.future(message)
        eventually(lambda: late.done() or peer.pending(name))
        release()
        return late.code().name


def in_sequence(key=1, start=False):
    return {"sequence_id": key, "sequence_start": start}


@differs("A sequence's running request is cancelled", INVALID, "OK")
def cancelled_sequence(peer, shelf, name):
    add_puppet(shelf, name, "max_batch_size: 1\n" + X_TO_Y + sequence_batching(idle=5_000_000))
    loaded(peer, name)
    with OpenStream(peer.stub) as stream:
        hold(shelf, name, stream, parameters=in_sequence(start=True))
    eventually((shelf.path / name / "1" / "ended").exists)
    last = in_sequence() | {"sequence_end": True}
    return status(peer.infer(returning("reply()", name, ONE_ROW, last)))


@differs("A Python model's implicit `state`", 2, 1)
def implicit_state(peer, shelf, name):
    state = """state {
      input_name: "S" output_name: "T" data_type: TYPE_FP32 dims: [1]
      initial_state { name: "zero" data_type: TYPE_FP32 dims: [1] zero_data: true }
    }"""
    add_puppet(shelf, name, "max_batch_size: 1\n" + X_TO_Y + sequence_batching(state))
    loaded(peer, name)
    for flags in (in_sequence(start=True), in_sequence() | {"sequence_end": True}):
        expression = "reply(Y=get(request, 'S') + 1, T=get(request, 'S') + 1)"
        answer = peer.infer(returning(expression, name, ONE_ROW, flags))
    return np.frombuffer(answer["contents"][0], "f").item()


@differs("A CORRID control of `TYPE_STRING`", [["a"]], INVALID)
def string_control(peer, shelf, name):
    batching = sequence_batching(control("CORRID", "data_type: TYPE_STRING"))
    shelf.add(name, SUMMER, "max_batch_size: 1\n" + SUMMER_TENSORS + batching)
    loaded(peer, name)
    flags = in_sequence("a", start=True) | {"sequence_end": True}
    answer = peer.infer(request(name, number(1), parameters=flags))
    return reported(answer)["batch"][0]["CORRID"] if status(answer) == "OK" else answer.code


def test_the_page_lists_exactly_these():
    assert sorted(page.first_cells("Loading and scheduling that differ")) == sorted(DIFFERENCES)


@pytest.mark.external
@pytest.mark.parametrize("row", DIFFERENCES)
def test_it_still_differs(explicit, shelf, row):
    ask, ours, theirs = DIFFERENCES[row]
    assert ours != theirs
    answers = []
    for peer in explicit:
        name = unique(ask.__name__)
        try:
            answers.append(ask(peer, shelf, name))
        finally:
            peer.unload(name, "grpc")
    assert answers == [ours, theirs]
