"""Model control, and the schedulers of models that a test loads for itself."""

import functools
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.differential.models import CACHED, COUNTING, add_ensemble, hold
from tests.differential.peer import reported, status
from tests.server.transports.grpc.models import X, add_puppet, returning, running
from tests.support.clients import floats
from tests.support.gates import unique
from tests.support.models import DECOUPLED, X_TO_Y, inp, out, step
from tests.support.sequences import SUMMER, SUMMER_TENSORS, control, number, sequence_batching
from tests.support.server import PATIENCE, eventually
from tests.support.web import JSON_SIZE
from tests.support.wire import OpenStream, request

pytestmark = pytest.mark.external


@pytest.fixture
def peers(explicit):
    return explicit


def entries(peer, via, *names):
    found = peer.http("/v2/repository/index", b"")
    if via == "grpc":
        found = peer.call("RepositoryIndex")["models"]
    return [entry for entry in found if entry["name"] in names]


def test_loading_and_unloading(agree, shelf, via):
    member, whole = unique("member"), unique("whole")
    shelf.add(member)
    add_ensemble(shelf, whole, X_TO_Y, step(member, {"X": "X"}, {"Y": "Y"}))

    def index():
        return agree(lambda peer: entries(peer, via, member, whole))

    def settled(peer):  # Triton answers an unload before it has ended
        return all(each["state"] == "UNAVAILABLE" for each in entries(peer, via, member, whole))

    assert index() == [{"name": member}, {"name": whole}]
    assert agree(lambda peer: peer.load(whole, via)) is None
    assert [each["state"] for each in index()] == ["READY", "READY"]
    agree(lambda peer: peer.infer(request(whole, X), via))
    assert agree(lambda peer: peer.unload(member, via)) is None
    agree(lambda peer: eventually(lambda: settled(peer)))
    assert index()[0]["reason"] == "unloaded"
    phrase = f"Request for unknown model: '{whole}' has no available versions"
    assert agree(lambda peer: peer.infer(request(whole, X), via), phrase).text == phrase
    assert agree(lambda peer: peer.unload("nobody", via)) is None


def test_a_config_override_and_version_policies(agree, shelf, via):
    name = unique("overridden")
    for version in (0, 2, "draft"):
        shelf.add(name, version=version)
    config = {
        "backend": "python",
        "version_policy": {"specific": {"versions": [0, 7]}},
        "input": [{"name": "X", "data_type": "TYPE_FP32", "dims": [2]}],
        "output": [{"name": "Y", "data_type": "TYPE_FP32", "dims": [2]}],
    }
    assert agree(lambda peer: peer.load(name, via, config=json.dumps(config))) is None
    assert agree(lambda peer: peer.http(f"/v2/models/{name}"))["versions"] == ["0"]
    agree(lambda peer: peer.call("ModelConfig", name=name))
    agree(lambda peer: peer.unload(name, via))


def test_a_failed_initialize(agree, shelf, via):
    name = unique("failing")
    shelf.add(name, "class TritonPythonModel:\n  def initialize(self, args): raise OSError('no')")
    assert agree(lambda peer: peer.load(name, via), "OSError: no").text == "OSError: no"
    assert agree(lambda peer: "OSError: no" in entries(peer, via, name)[0]["reason"])


def test_a_failed_reload_leaves_the_model_serving(agree, shelf, load):
    folder = shelf.add("reloaded")
    load("reloaded")
    (folder / "model.py").write_text("raise OSError('no')")
    assert agree(lambda peer: bool(peer.load("reloaded", "grpc")))
    assert status(agree(lambda peer: peer.infer(request("reloaded", X)))) == "OK"


def link(source, target, model="part"):
    return step(model, {"X": source}, {"Y": target})


def test_ensembles_that_are_refused(agree, shelf, load):
    sound = "max_batch_size: 1\n" + X_TO_Y
    shelf.add("part", config=sound + inp("N", "INT32", extra="optional: true"))
    add_puppet(shelf, "source", sound + DECOUPLED)
    add_ensemble(shelf, "sound", sound, link("X", "a", "source"), link("a", "Y"))
    load("sound")

    refused = {
        "unused_input": (sound + inp("Z"), link("X", "Y")),
        "unused_output": (sound, link("X", "Y"), link("X", "Z")),
        "cycle": (sound, link("X", "Y"), link("a", "b"), link("b", "a")),
        "missing_member": (sound, link("X", "Y", "nobody")),
        "clashing_types": (sound, step("part", {"X": "X", "N": "X"}, {"Y": "Y"})),
        "larger_batch": ("max_batch_size: 2\n" + X_TO_Y, link("X", "Y")),
        "mixed_branches": (sound + out("Z"), link("X", "Y"), link("X", "Z", "source")),
    }
    for name, (config, *steps) in refused.items():
        add_ensemble(shelf, name, config, *steps)
        assert agree(lambda peer, name=name: bool(peer.load(name, "http"))), name


HOOKS = """
import asyncio

class TritonPythonModel:
    def initialize(self, args):
        self.instance, self.calls = args["model_instance_name"], 0

    async def execute(self, requests):
        await asyncio.sleep(0)
        self.calls += 1
        seen = [self.instance, self.calls, [list(get(r, "X").shape) for r in requests]]
        return [reply(SEEN=np.array([[json.dumps(seen)]], object)) for _ in requests]
"""


def test_warm_up_async_execute_and_a_ragged_batch(agree, shelf, load):
    config = inp("X", extra="allow_ragged_batch: true") + out("SEEN", "BYTES", [1])
    config += """
    max_batch_size: 2
    dynamic_batching { max_queue_delay_microseconds: 60000000 }
    instance_group { name: "group" kind: KIND_CPU }
    model_warmup {
      name: "zeros" batch_size: 1
      inputs { key: "X" value { data_type: TYPE_FP32 dims: [1] zero_data: true } }
    }
    """
    shelf.add("ragged", HOOKS, config)
    load("ragged")
    messages = [request("ragged", {"X": floats([1] * size)}) for size in (1, 3)]
    seen = agree(lambda peer: reported(peer.stream(*messages)[0]))
    assert seen == ["group_0", 2, [[1, 1], [1, 3]]]


def test_raw_bodies_that_depend_on_the_config(agree, shelf, load):
    cases = {
        "file": (inp("X", "BYTES", [1]), None),
        "files": (inp("X", "BYTES", [2]), "the model must have input shape [1]"),
        "matrix": (inp("X", dims=[-1, -1]), "more than one variable-sized dimension"),
    }
    code = "class TritonPythonModel:\n  def execute(self, r): return [reply(Y=get(r[0], 'X'))]"
    for name, (config, phrase) in cases.items():
        shelf.add(name, code, config + out("Y", "BYTES", [1]))
        load(name)
        path = f"/v2/models/{name}/infer"
        agree(lambda peer, path=path: peer.http(path, b"abcd", {JSON_SIZE: 0}), phrase)


def test_queue_policies_priorities_and_cancelling(agree, shelf, load, via):
    name = unique("queued")
    config = """
    max_batch_size: 1
    dynamic_batching {
      priority_levels: 2 default_priority_level: 2
      default_queue_policy {
        max_queue_size: 1 allow_timeout_override: true
        default_timeout_microseconds: 60000000
      }
    }
    """
    add_puppet(shelf, name, config + X_TO_Y)
    load(name)

    def send(peer, **parameters):
        return peer.infer(running(COUNTING, name, {"X": floats([1])}, parameters), via)

    def ask(peer):
        with OpenStream(peer.stub) as stream, ThreadPoolExecutor() as pool:
            hold(shelf, name, stream)
            low = pool.submit(send, peer)
            eventually(lambda: peer.pending(name) == 1)
            full = send(peer)
            high = pool.submit(send, peer, priority=1)
            eventually(lambda: peer.pending(name) == 2)
            stream.call.cancel()
            return [full, high.result(PATIENCE)["contents"], low.result(PATIENCE)["contents"]]

    full, *turns = agree(ask, "Exceeds maximum queue size")
    assert status(full) in ("UNAVAILABLE", 503)
    assert turns == [[floats(turn).tobytes()] for turn in (1, 2)]

    def expire(peer):
        with OpenStream(peer.stub) as stream, ThreadPoolExecutor() as pool:
            release = hold(shelf, name, stream)
            late = pool.submit(send, peer, timeout=1000)
            eventually(lambda: late.done() or peer.pending(name))
            time.sleep(0.01)  # longer than the timeout
            release()
            return late.result(PATIENCE)

    assert agree(expire, "Request timeout expired").text == "Request timeout expired"


def test_rescheduling(agree, shelf, load):
    script = """
sys.turn = getattr(sys, "turn", 0) % 3 + 1
if sys.turn < 3:
    request.set_release_flags(pb_utils.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
send(reply(Y=X * sys.turn), FINAL if sys.turn == 3 else 0)
"""
    add_puppet(shelf, "looping", X_TO_Y + DECOUPLED + sequence_batching("iterative_sequence: true"))
    load("looping")
    assert len(agree(lambda peer: peer.stream(running(script, "looping")))) == 3
    path, body = "/v2/models/looping/generate_stream", {"X": 1, "script": script}
    assert len(agree(lambda peer: peer.web.post(path, body).events())) == 3


CONTROLS = (
    control("START", "int32_false_true: [0, 1]")
    + control("END", "fp32_false_true: [0, 2]")
    + control("READY", "bool_false_true: [false, true]")
)


@pytest.mark.parametrize(
    ("strategy", "ids"),
    [
        ("direct {}" + control("CORRID", "data_type: TYPE_UINT64"), (7, 8)),
        ("oldest { max_candidate_sequences: 1 }", ("a", "b")),
    ],
    ids=["direct", "oldest"],
)
def test_sequences(agree, shelf, load, strategy, ids):
    name = unique("summer")
    batching = sequence_batching(strategy + CONTROLS)
    shelf.add(name, SUMMER, "max_batch_size: 1\n" + SUMMER_TENSORS + batching)
    load(name)
    agree(lambda peer: peer.http(f"/v2/models/{name}/config"))

    def send(peer, via, key, value, start=False, end=False):
        parameters = {"sequence_id": key, "sequence_start": start, "sequence_end": end}
        answer = peer.infer(request(name, number(value), parameters=parameters), via)
        return {**reported(answer), "pid": None} if status(answer) == "OK" else answer

    def interleave(peer, via):
        first, second = (functools.partial(send, peer, via, key) for key in ids)
        seen = [first(1, start=True), first(2)]
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(second, 100, start=True, end=True)
            eventually(lambda: peer.pending(name))
            seen += [first(4, start=True), first(8, end=True)]
            return [*seen, waiting.result(PATIENCE)]

    for via in ("grpc", "http"):
        seen = agree(functools.partial(interleave, via=via))
        assert [each["sum"] for each in seen] == [1, 3, 4, 12, 100]
        for key, phrase in (
            (ids[0], "must specify the START flag on the first request of the sequence"),
            (0, "must specify a non-zero or non-empty correlation ID"),
        ):
            assert agree(functools.partial(send, via=via, key=key, value=1), phrase).text == phrase


def without_times(value):
    """A time counts only as zero or not."""
    if isinstance(value, dict):
        timed = ("ns", "last_inference")
        return {k: bool(v) if k in timed else without_times(v) for k, v in value.items()}
    return list(map(without_times, value)) if isinstance(value, list) else value


def settle(peers, ask):
    """Triton counts a request just after it answers, so the two may need a moment to agree."""
    deadline = time.monotonic() + 5
    while len({json.dumps(ask(peer), sort_keys=True) for peer in peers}) > 1:
        if time.monotonic() > deadline:
            return
        time.sleep(0.01)


@pytest.mark.parametrize(("via", "cached"), [("grpc", False), ("http", True)])
def test_statistics_metrics_and_the_cache(peers, agree, shelf, load, via, cached):
    name, whole = unique("counted"), unique("whole")
    config = "max_batch_size: 4\n" + X_TO_Y
    add_puppet(shelf, name, config + CACHED * cached)
    add_ensemble(shelf, whole, config, link("X", "Y", name))
    load(whole)

    def statistics(peer, model):
        if via == "grpc":
            return without_times(peer.call("ModelStatistics", name=model))
        return without_times(peer.http(f"/v2/models/{model}/stats"))

    def counts(peer):
        found = {model: statistics(peer, model)["model_stats"][0] for model in (name, whole)}
        found[whole]["inference_stats"]["queue"].pop("ns", None)  # a listed difference
        for key, value in peer.metrics().items():
            if re.match(f'nv_inference.*"({name}|{whole})"', key):
                found[key] = value.isdigit() if "duration" in key else value
        return found

    def compare():
        settle(peers, counts)
        return agree(counts)

    compare()
    for model, rows in ((name, 1), (name, 3), (name, 3), (whole, 2)):
        message = returning("reply(Y=X)", model, {"X": floats(*[[1]] * rows)})
        agree(lambda peer, message=message: peer.infer(message, via))
    assert compare()[f'nv_inference_request_success{{model="{name}",version="1"}}'] == "4"
    agree(lambda peer: peer.infer(request(name, X), via), "unexpected shape")
    if not cached:  # a listed difference
        agree(lambda peer: peer.infer(returning("1 / 0", name, {"X": floats([2])}), via), "Zero")
    compare()
    agree(lambda peer: statistics(peer, "nobody"), "requested model 'nobody' is not available")
