"""`--model-control-mode=on-demand`: loading at the first request, and eviction."""

import functools
import re
import shutil
import time

import numpy as np
import pytest

from tests.support import text_models
from tests.support.clients import Stream, infer, infer_later, to_arrays
from tests.support.commands import run
from tests.support.control import BROKEN, PASS_ON, Traffic, answer, reason, states, write
from tests.support.gates import (
    GATE,
    GATE_CONFIG,
    ONE,
    Held,
    add_ping,
    failure,
    wait_for_line,
    wait_until_accepted,
)
from tests.support.metrics import metric, statistics
from tests.support.models import ADD_ONE, X_TO_Y, step
from tests.support.sequences import SUMMER, SUMMER_TENSORS, Sequence, number, sequence_batching
from tests.support.server import eventually
from tests.support.web import Web, tensor
from tests.worker.runtimes.hosted.scripts import add_script, script

SLOW_LOAD = ADD_ONE + '\n    def initialize(self, args):\n        wait_for_file("go")\n'
CALLER = """
class TritonPythonModel:
    def execute(self, requests):
        if requests[0].request_id().startswith("hold"):
            print("holding", requests[0].request_id())
            wait_for_file("go")
        call = pb_utils.InferenceRequest(
            model_name={callee}, inputs=requests[0].inputs(), requested_output_names=["Y"]
        )
        return [call.exec()]
"""
HEAVY = (
    ADD_ONE + "\n    def initialize(self, args):\n        self.weights = np.ones({}, np.uint8)\n"
)
SUMMER_CONFIG = "max_batch_size: 4\n" + SUMMER_TENSORS + sequence_batching()


@pytest.fixture
def serve(serve, repository):
    for name in "abc":
        repository.add(name, GATE, GATE_CONFIG)

    def start(*flags, room=None):
        limit = [f"--max-loaded-models={room}"] if room else []
        server = serve("--model-control-mode=on-demand", *limit, *flags)
        server.repository = repository
        return server

    return start


def loaded(client):
    index = client.get_model_repository_index().models
    return "".join(sorted(model.name for model in index if model.state == "READY"))


def loads(server, outcome="succeeded"):
    return metric(server, "inferlane_model_loads_total", outcome=outcome)


def wait_for_line_of(server, length):
    eventually(lambda: metric(server, "inferlane_model_waiting_requests") == length)


def calling(callee):
    return CALLER.format(callee=repr(callee))


def chain(repository, name, first, second):
    steps = step(first, {"X": "X"}, {"Y": "T"}), step(second, {"X": "T"}, {"Y": "Y"})
    repository.add_ensemble(name, X_TO_Y, *steps)


def test_the_server_is_ready_at_once_and_a_request_loads_its_model(repository, serve):
    repository.add("broken", BROKEN)
    server = serve()
    client = server.client()
    assert client.is_server_ready()
    assert not client.is_model_ready("a")
    assert (states(client, "a"), server.workers()) == ({"": ("", "")}, [])
    assert answer(client, "a") == 2
    assert (loaded(client), client.is_model_ready("a"), loads(server)) == ("a", True, 1)
    assert metric(server, "inferlane_model_wait_seconds_count") == 1


def test_every_kind_of_call_that_needs_a_model_loads_it(serve):
    server = serve(room=1)
    client, web = server.client(), Web(server.http_address)
    body = {"inputs": [tensor("X", "FP32", [1], [1])]}
    assert client.get_model_metadata("a").name == "a"
    assert client.get_model_config("b").config.name == "b"
    assert web.get("/v2/models/c").json()["name"] == "c"
    assert web.get("/v2/models/a/config").json()["name"] == "a"
    assert web.infer("b", body).data()["Y"] == [2]
    assert web.post("/v2/models/c/generate", {"X": 1}).json()["Y"] == 2
    assert web.post("/v2/models/a/generate_stream", {"X": 1}).events()[0]["Y"] == 2
    large = {"inputs": [tensor("X", "FP32", [100_000], [1.5] * 100_000)]}
    assert web.infer("b", large).data()["Y"][-1] == 2.5
    assert loads(server) == 8


def test_a_text_model_loads_for_an_openai_call(repository, serve):
    text_models.write_embedder(repository.path / "embed")
    text_models.write_generator(repository.path / "chat")
    web = Web(serve(room=1).http_address)
    assert (
        len(web.post("/v1/embeddings", {"model": "embed", "input": ["a", "b"]}).json()["data"]) == 2
    )
    body = {"model": "chat", "prompt": "a", "max_tokens": 2}
    assert web.post("/v1/completions", body).json()["usage"]["prompt_tokens"] == 1
    assert web.post("/v1/completions", {**body, "model": "absent"}).status == 404


def test_a_script_loads_for_a_route_that_names_it(repository, serve):
    api = "class Api(ls.LitAPI):\n    def predict(self, x): return {'y': x['x'] + 1}"
    add_script(repository, "lit", script(api))
    web = Web(serve(room=1).http_address)
    assert web.post("/predict", {"x": 1}).status == 404
    assert web.post("/models/lit/predict", {"x": 1}).json() == {"y": 2}
    assert web.post("/models/a/predict", {"x": 1}).status == 404
    assert web.post("/models/lit/predict", {"x": 2}).json() == {"y": 3}


def test_callers_share_one_load_and_one_that_is_late_leaves_alone(repository, serve):
    repository.add("slow", SLOW_LOAD)
    server = serve()
    client = server.client()
    futures = [infer_later(client, "slow", ONE) for _ in range(5)]
    assert failure(infer, client, "slow", ONE, client_timeout=0.05)[0] == "DEADLINE_EXCEEDED"
    assert "Request timeout expired" in failure(infer, client, "slow", ONE, timeout=1000)[1]
    wait_for_line_of(server, 5)
    assert answer(client, "a") == 2
    repository.touch("slow", "go")
    assert [future.result()["Y"] for future in futures] == [2] * 5
    assert loads(server) == 2


def test_a_timeout_counts_from_the_arrival_over_http_and_in_a_stream(repository, serve):
    add_ping(repository)
    repository.add("slow", SLOW_LOAD)
    server = serve()
    body = {"inputs": [tensor("X", "FP32", [1], [1])], "parameters": {"timeout": 1000}}
    assert "Request timeout expired" in Web(server.http_address).infer("slow", body).refusal()[1]
    with Stream(server.client()) as stream:
        start = time.monotonic()
        for _ in range(50):
            stream.send("slow", ONE, timeout=200_000)
        for timeout in (None, 1):
            stream.send("slow", ONE, timeout=timeout)
        for _ in range(50):
            assert "Request timeout expired" in failure(stream.receive)[1]
        assert time.monotonic() - start < 5
        wait_until_accepted(stream)  # or the last could find its model loaded
        repository.touch("slow", "go")
        assert to_arrays(stream.receive())["Y"] == 2
        assert "Request timeout expired" in failure(stream.receive)[1]


def test_the_least_recently_used_is_evicted_and_its_counts_run_on(serve):
    server = serve(room=2)
    client = server.client()
    for name in "abac":
        answer(client, name)
    assert loaded(client) == "ac"
    assert states(client, "b") == {"1": ("UNAVAILABLE", "unloaded")}
    wait_for_line(server, "[c] loading")
    assert server.log.index("b finalized") < server.log.index("[c] loading")
    answer(client, "b")
    assert (loaded(client), statistics(client, "b").inference_count) == ("bc", 2)
    assert metric(server, "inferlane_model_evictions_total", reason="room") == 2


def test_a_model_with_a_request_stays_and_callers_take_turns(repository, serve):
    server = serve(room=1)
    client, held = server.client(), Held(server, repository, "a")
    first = infer_later(client, "b", ONE)
    wait_for_line_of(server, 1)
    second = infer_later(client, "c", ONE)
    wait_for_line_of(server, 2)
    assert loaded(client) == "a"
    assert [held.release()["Y"], first.result()["Y"], second.result()["Y"]] == [2, 2, 2]
    server.wait_for_log("c began")
    assert re.findall(r"(\w) began", server.log) == ["a", "b", "c"]


@pytest.mark.parametrize("sequence_id", [0, 7])
def test_a_model_that_is_never_idle_does_not_starve_another(repository, serve, sequence_id):
    repository.add(
        "busy", ADD_ONE.replace("        return", "        time.sleep(0.02)\n        return")
    )
    server = serve(room=1)

    def ask(client):
        return infer(client, "busy", ONE, sequence_id=sequence_id)["Y"].item()

    with Traffic(server, *[ask] * 6) as traffic:
        traffic.wait_for(2)
        assert [answer(server.client(), name) for name in "ab"] == [2, 2]
    assert set(traffic.outcomes) == {2}


def test_an_open_sequence_keeps_its_model_and_goes_on_while_others_wait(repository, serve):
    repository.add("summer", SUMMER, SUMMER_CONFIG)
    server = serve(room=1)
    sequence = Sequence(server, "summer")
    sequence.step(1)
    waiting = infer_later(server.client(), "a", ONE)
    wait_for_line_of(server, 1)  # the pause begins a quarter of a second after it arrives
    assert failure(infer, server.client(), "b", ONE, client_timeout=0.6)[0] == "DEADLINE_EXCEEDED"
    later = Sequence(server, "summer").send(5, end=True)
    wait_for_line_of(server, 2)
    body = {
        "inputs": [tensor("X", "INT32", [1, 1], [2])],
        "parameters": {"sequence_id": sequence.id},
    }
    assert Web(server.http_address).infer("summer", body).status == 200
    assert sequence.end(3)["sum"] == 6
    assert waiting.result()["Y"] == 2
    assert later.result()


def test_a_stream_reads_on_past_a_request_that_waits_and_keeps_its_order(repository, serve):
    repository.add("summer", SUMMER, SUMMER_CONFIG)
    add_ping(repository)
    with Stream(serve(room=1).client()) as stream:
        stream.send("summer", number(1), sequence_id=1, sequence_start=True, request_id="1")
        stream.send("summer", number(1), sequence_id=1, request_id="2")
        assert [stream.receive().get_response().id for _ in "12"] == ["1", "2"]
        stream.send("a", ONE, request_id="3")
        stream.send("absent", ONE)
        stream.send("summer", number(1), sequence_id=1, sequence_end=True, request_id="4")
        assert stream.receive().get_response().id == "3"
        assert "'absent' is not found" in failure(stream.receive)[1]
        assert b'"sum": 3' in to_arrays(stream.receive())["SEEN"].item()
        stream.send("ping", ONE)
        stream.send("b", ONE)
        assert {stream.receive().get_response().model_name for _ in "12"} == {"ping", "b"}


def test_a_stream_that_is_cut_off_gives_up_its_place(repository, serve):
    server = serve(room=1)
    held = Held(server, repository, "a")
    with Stream(server.client()) as stream:
        stream.send("b", ONE)
        wait_for_line_of(server, 1)
    wait_for_line_of(server, 0)
    held.release()
    assert (answer(server.client(), "a"), loads(server)) == (2, 1)


def test_an_ensemble_brings_in_its_members_and_leaves_with_one(repository, serve):
    chain(repository, "AB", "a", "b")
    chain(repository, "ABC", "AB", "c")
    server = serve(room=2)
    client = server.client()
    assert (answer(client, "AB"), loaded(client)) == (3, "ABab")
    assert (answer(client, "c"), len(loaded(client))) == (2, 2)
    assert answer(client, "AB") == 3
    assert failure(answer, client, "ABC") == (
        "INVALID_ARGUMENT",
        "ensemble 'ABC' can never be loaded: it needs 3 models at once (a, b, c), and "
        "--max-loaded-models is 2",
    )


def test_a_member_stays_while_its_ensemble_is_at_another_step(repository, serve):
    chain(repository, "AB", "a", "b")
    server = serve(room=2)
    client = server.client()
    running = infer_later(client, "AB", ONE, request_id="hold")
    wait_for_line(server, "a began hold")
    assert failure(infer, client, "c", ONE, client_timeout=0.4)[0] == "DEADLINE_EXCEEDED"
    for name in "ab":
        repository.touch(name, "hold")
    assert (running.result()["Y"], loads(server)) == (3, 1)


def test_a_call_from_a_model_brings_in_its_callee_or_says_that_it_cannot(repository, serve):
    repository.add("inner", calling("a"))
    repository.add("outer", calling("inner"))
    client = serve(room=2).client()
    assert [answer(client, name) for name in ("b", "c", "inner")] == [2, 2, 2]
    assert failure(answer, client, "outer")[1].endswith(
        "there is no room to load 'a': --max-loaded-models is 2, and the models that must stay "
        "loaded until their own calls are answered are inner, outer"
    )
    assert answer(client, "inner") == 2


def test_many_callers_of_one_model_leave_it_a_place(repository, serve):
    for number_ in range(8):
        repository.add(f"tenant{number_}", calling("a"))
    client = serve(room=3).client()
    futures = [infer_later(client, f"tenant{n % 8}", ONE) for n in range(32)]
    assert [future.result()["Y"] for future in futures] == [2] * 32


def test_of_callers_that_fill_the_server_unforeseen_one_is_refused(repository, serve):
    for name in "xy":
        repository.add(name, CALLER.format(callee="chr(97)"))
    server = serve(room=2)
    futures = [infer_later(server.client(), name, ONE, request_id="hold") for name in "xy"]
    server.wait_for_log("holding", 2)
    for name in "xy":
        repository.touch(name, "go")
    [error] = [str(error) for future in futures if (error := future.exception())]
    assert "there is no room to load 'a'" in error
    futures = [infer_later(server.client(), name, ONE) for name in "xyxy"]
    assert [future.result()["Y"] for future in futures] == [2] * 4


def test_a_call_from_a_model_that_is_leaving_does_not_wait_for_its_callers_place(repository, serve):
    code = """
    def finalize(self):
        x = [pb_utils.Tensor("X", np.float32([1]))]
        call = pb_utils.InferenceRequest(model_name="b", inputs=x, requested_output_names=[])
        print(call.exec().error().message())
    """
    repository.add("parting", ADD_ONE + code)
    server = serve(room=1)
    assert [answer(server.client(), name) for name in ("parting", "a")] == [2, 2]
    server.wait_for_log("there is no room to load 'b'")


def test_a_cancelled_caller_gives_up_its_calls_place(repository, serve):
    repository.add("slow", SLOW_LOAD)
    repository.add("caller", calling("slow"))
    server = serve()
    server.client().load_model("caller")
    future = infer_later(server.client(), "caller", ONE)
    wait_for_line_of(server, 1)
    future.call.cancel()
    wait_for_line_of(server, 0)
    repository.touch("slow", "go")
    assert answer(server.client(), "caller") == 2


def test_a_model_may_call_another_while_it_loads_but_not_itself(repository, serve):
    code = """
    def initialize(self, args):
        x = [pb_utils.Tensor("X", np.float32([1]))]
        for name in ("a", "eager"):
            call = pb_utils.InferenceRequest(model_name=name, inputs=x, requested_output_names=[])
            print(name + (" failed" if call.exec().has_error() else " answered"))
    """
    repository.add("eager", ADD_ONE + code)
    server = serve(room=2)
    assert answer(server.client(), "eager") == 2
    server.wait_for_log("a answered")
    server.wait_for_log("eager failed")


def test_a_failed_load_backs_off_until_the_files_change(repository, serve):
    repository.add("broken", BROKEN)
    server = serve(room=1)
    client = server.client()
    status, message = failure(answer, client, "broken")
    assert (status, "the weights are bad" in message) == ("UNAVAILABLE", True)
    eventually(lambda: "it is tried again in 2 s" in failure(answer, client, "broken")[1])
    assert "the weights are bad" in reason(client, "broken")
    assert client.is_server_ready()
    assert answer(client, "a") == 2
    write(repository, "broken", ADD_ONE, X_TO_Y)
    assert answer(client, "broken") == 2


def test_an_ensemble_is_tried_again_once_a_members_files_change(repository, serve):
    repository.add("broken", BROKEN)
    chain(repository, "E", "a", "broken")
    client = serve().client()
    eventually(lambda: "it is tried again in 2 s" in failure(answer, client, "E")[1])
    write(repository, "broken", ADD_ONE, X_TO_Y)
    assert answer(client, "E") == 3


def test_the_memory_budget_evicts_and_refuses_what_is_larger_by_itself(repository, serve):
    for name, megabytes in (("x", 100), ("y", 100), ("z", 100), ("huge", 400)):
        repository.add(name, HEAVY.format(megabytes * 10**6))
    server = serve("--max-loaded-bytes=300 MB")
    client = server.client()
    for name in "xyxz":
        answer(client, name)
    assert loaded(client) == "xz"
    assert 200e6 < metric(server, "inferlane_loaded_bytes") < 300e6
    for _ in range(2):
        status, message = failure(answer, client, "huge")
        assert status == "INVALID_ARGUMENT"
        assert re.search(
            r"it takes 4\d{8} bytes of memory, and --max-loaded-bytes is 3000", message
        )
    assert (loads(server, "failed"), answer(client, "x")) == (1, 2)


def test_a_large_caller_is_not_refused_a_small_model_that_was_never_measured(repository, serve):
    weights = "\n    def initialize(self, args):\n        self.w = np.ones(180_000_000, np.uint8)\n"
    repository.add("caller", calling("a") + weights)
    assert answer(serve("--max-loaded-bytes=300 MB").client(), "caller") == 2


def test_an_idle_model_is_unloaded_but_not_a_busy_one(repository, serve):
    server = serve("--model-idle-secs=0.2")
    client, held = server.client(), Held(server, repository, "a")
    answer(client, "b")
    wait_for_line(server, "b finalized")
    assert loaded(client) == "a"
    held.release()
    wait_for_line(server, "a finalized")
    assert metric(server, "inferlane_model_evictions_total", reason="idle") == 2


def test_models_may_come_and_go_in_the_repository(repository, serve):
    client = serve().client()
    assert failure(answer, client, "new")[0] == "NOT_FOUND"
    repository.add("new")
    repository.add_ensemble("around", X_TO_Y, step("new", *PASS_ON))
    assert answer(client, "around") == 2
    shutil.rmtree(repository.path / "b")
    for name in ("b", "..", "a/1", "", "\0"):
        assert failure(answer, client, name)[0] == "NOT_FOUND"


def test_a_client_may_load_and_unload_within_the_limit(repository, serve):
    client = serve(room=1).client()
    for name in "ab":
        client.load_model(name)
    assert loaded(client) == "b"
    write(repository, "b", ADD_ONE.replace("+ 1", "+ 5"), X_TO_Y)
    client.load_model("b")
    assert answer(client, "b") == 6
    client.unload_model("b")
    assert (loaded(client), answer(client, "c")) == ("", 2)
    assert "an override would be lost" in failure(client.load_model, "a", config="{}")[1]
    assert failure(client.load_model, "absent")[0] == "NOT_FOUND"


def test_requests_that_wait_are_bounded_in_bytes(repository, serve):
    repository.add("slow", SLOW_LOAD)
    server = serve()
    client, large = server.client(), {"X": np.zeros(26_000_000, np.float32)}
    futures = [infer_later(client, "slow", large) for _ in range(2)]
    wait_for_line_of(server, 2)
    assert failure(answer, client, "a")[1].startswith("Exceeds maximum queue size")
    for future in futures:
        future.call.cancel()
    wait_for_line_of(server, 0)
    assert answer(client, "a") == 2


def test_a_request_that_waits_is_answered_before_the_server_stops(repository, serve):
    repository.add("slow", SLOW_LOAD)
    server = serve()
    future = infer_later(server.client(), "slow", ONE)
    wait_for_line_of(server, 1)
    server.process.terminate()
    server.wait_for_log("stopping")
    repository.touch("slow", "go")
    assert (future.result()["Y"], server.wait()) == (2, 0)


def test_under_contention_every_caller_is_answered_within_the_limit(repository, serve):
    chain(repository, "AB", "a", "b")
    repository.add("caller", calling("c"))
    server = serve(room=2)
    asks = [functools.partial(answer, model=name) for name in ("a", "b", "c", "AB", "caller")]
    with Traffic(server, *asks) as traffic:
        while loads(server) < 30:
            assert metric(server, "inferlane_loaded_models") <= 2
    assert set(traffic.outcomes) == {2, 3}


@pytest.mark.parametrize(
    ("flag", "problem"),
    [
        ("--max-loaded-models=2", "needs --model-control-mode=on-demand"),
        ("--max-loaded-bytes=lots", "such as 500MB or 4GiB, got 'lots'"),
    ],
)
def test_a_limit_that_cannot_apply_is_refused(tmp_path, flag, problem):
    assert problem in run("serve", tmp_path, flag, status=2).stderr
