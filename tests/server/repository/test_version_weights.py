"""`inferlane.version_weights`: canary versions."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from inferlane.server.scheduling.split import choose
from tests.support import text_models
from tests.support.clients import Stream, floats, infer, to_inputs
from tests.support.commands import run
from tests.support.control import (
    BROKEN,
    CONSTANT_CONFIG,
    EXPLICIT,
    PASS_ON,
    Traffic,
    answer,
    constant,
    reason,
    states,
    write,
)
from tests.support.gates import ONE, failure
from tests.support.metrics import metric
from tests.support.models import X_TO_Y, parameter, step
from tests.support.sequences import SUMMER, SUMMER_TENSORS, Sequence, number, sequence_batching
from tests.support.server import eventually
from tests.support.web import Web, tensor

ALL = "version_policy { all { } }\n"
STATEFUL = "max_batch_size: 1\n" + SUMMER_TENSORS + sequence_batching()
CALLER = """
class TritonPythonModel:
    def execute(self, requests):
        call = pb_utils.InferenceRequest(
            model_name="m", inputs=requests[0].inputs(), requested_output_names=["Y"]
        )
        return [call.exec()]
"""
SWITCHED = """
    def initialize(self, args):
        if not (HERE / "download").exists():
            (HERE / "download").write_text("a model may write into its folder")
        while (HERE.parent.parent / ".hang").exists():
            time.sleep(0.01)

    def is_ready(self):
        return not (HERE.parent.parent / ".down").exists()
"""


def weigh(repository, weights, config=CONSTANT_CONFIG, name="m"):
    setting = "" if weights is None else parameter("inferlane.version_weights", weights)
    (staged := repository.path / ".config").write_text(config + ALL + setting)
    staged.replace(repository.path / name / "config.pbtxt")


def add_versions(repository, weights, second=None):
    repository.add("m", constant(1))
    repository.add("m", second or constant(2), version=2)
    weigh(repository, weights)


def shares(ask, count=100):
    return Counter(ask() for _ in range(count))


def assert_near(counts, expected):
    assert counts.keys() == expected.keys()
    assert all(abs(counts[key] - expected[key]) <= 2 for key in expected), counts


def pids(client):
    return [answer(client, "m", version, "PID") for version in "12"]


def test_a_point_falls_in_a_versions_share():
    weights = {"1": 9.0, "2": 1.0}
    assert [choose(weights, point) for point in (0, 0.89, 0.9, 1)] == ["1", "1", "2", "2"]


def test_every_kind_of_call_is_split_and_its_response_names_the_version(repository, serve):
    add_versions(repository, " 1 = 70, 2=30 ")
    repository.add("caller", CALLER)
    repository.add_ensemble("around", X_TO_Y, step("m", *PASS_ON))
    repository.add_ensemble("pinned", X_TO_Y, step("m", *PASS_ON, version=1))
    server = serve()
    client, web = server.client(), Web(server.http_address)

    def named(result):
        return result.get_response().model_version, result.as_numpy("Y").item()

    def on_a_stream():
        stream.send("m", ONE)
        return named(stream.receive())

    def over_http():
        reply = web.infer("m", {"inputs": [tensor("X", "FP32", [1], [1])]})
        return reply.json()["model_version"], *reply.data()["Y"]

    def generated():
        [event] = web.post("/v2/models/m/generate_stream", {"X": 1}).events()
        return event["model_version"], event["Y"]

    with Stream(client) as stream:
        for ask in (
            lambda: named(client.infer("m", to_inputs(ONE))),
            on_a_stream,
            over_http,
            generated,
        ):
            assert_near(shares(ask), {("1", 1): 70, ("2", 2): 30})
    for model in ("around", "caller"):
        counts = shares(lambda model=model: named(client.infer(model, to_inputs(ONE))))
        assert_near(counts, {("1", 1): 70, ("1", 2): 30})
    counted = {
        v: metric(server, "nv_inference_request_success", model="m", version=v) for v in "12"
    }
    assert_near(counted, {"1": 420, "2": 180})
    assert shares(lambda: (answer(client, "m", "2"), answer(client, "pinned")), 10) == {(2, 1): 10}


@pytest.mark.parametrize("how", ["load", "poll", "override"])
def test_weights_move_under_load_with_no_reload_and_no_error(repository, serve, how):
    add_versions(repository, None, constant(2) + (SWITCHED if how != "poll" else ""))
    repository.add("caller", CALLER)
    repository.add_ensemble("around", X_TO_Y, step("m", *PASS_ON))
    polled = ["--model-control-mode=poll", "--repository-poll-secs=0.05"]
    server = serve(*(polled if how == "poll" else [EXPLICIT, "--load-model=*"]))
    client = server.client()
    before = pids(client)
    asks = [lambda c, model=model: answer(c, model) for model in ("m", "m", "around", "caller")]

    def move(weights):
        if how == "override":
            config = client.get_model_config("m", as_json=True)["config"]
            config["parameters"] = {"inferlane.version_weights": {"string_value": weights}}
            client.load_model("m", config=json.dumps(config))
        else:
            weigh(repository, weights)
            if how == "load":
                client.load_model("m")
        server.wait_for_log(f"its version weights are now {weights}$")

    with Traffic(server, *asks) as traffic:
        traffic.wait_for(2)
        move("1=100,2=0")
        traffic.wait_for(1)
        assert shares(lambda: answer(client, "m"), 50) == {1: 50}
        move("1=90,2=10")
        first = traffic.outcomes
        eventually(lambda: (traffic.outcomes - first).total() >= 600)
        counts = traffic.outcomes - first
        assert 0.07 < counts[2] / counts.total() < 0.13
        move("1=0,2=100")
        traffic.wait_for(2)
        assert shares(lambda: answer(client, "around"), 50) == {2: 50}
    assert (set(traffic.outcomes), pids(client)) == ({1, 2}, before)
    assert "reloading" not in server.log
    setting = client.get_model_config("m", "1").config.parameters["inferlane.version_weights"]
    assert setting.string_value == "1=0,2=100"


def test_a_sequence_stays_on_its_version_whatever_the_weights_become(repository, serve):
    config = "max_batch_size: 8\n" + SUMMER_TENSORS + sequence_batching()
    for version in (1, 2):
        repository.add("m", SUMMER, config + ALL, version=version)
    weigh(repository, None, config)
    server = serve(EXPLICIT, "--load-model=m")
    sequences, homes = [], []
    for weights, count in ((None, 1), ("1=1", 1), ("1=1,2=1", 4), ("2=1", 1), (None, 1)):
        if sequences:
            weigh(repository, weights, config)
            server.client().load_model("m")
        for _ in range(count):
            sequences.append(Sequence(server, "m"))
            homes.append(sequences[-1].step(1)["pid"])
        assert [sequence.step()["pid"] for sequence in sequences] == homes
    assert homes[0] == homes[-1] != homes[1]
    assert len(set(homes[2:6])) == 2
    assert [sequence.end(1)["sum"] for sequence in sequences] == [2] * 8


def version_and_sum(client, sequence):
    result = client.infer("m", to_inputs(number(1)), sequence_id=sequence.id, client_timeout=10)
    return result.get_response().model_version, json.loads(result.as_numpy("SEEN").item())["sum"]


def test_a_sequence_keeps_its_version_when_a_canary_arrives(repository, serve):
    repository.add("m", SUMMER, STATEFUL)
    repository.add("other", constant(3), CONSTANT_CONFIG)
    server = serve("--model-control-mode=on-demand", "--max-loaded-models=1")
    client, sequence = server.client(), Sequence(server, "m")
    sequence.step(1)
    repository.add("m", SUMMER, None, version=2)
    weigh(repository, "1=90,2=10", STATEFUL)
    client.load_model("m")
    assert version_and_sum(client, sequence) == ("1", 2)
    sequence.end()
    # Both versions have let go of the first load, so the model is idle and makes room.
    assert client.infer("other", to_inputs(ONE), client_timeout=10).as_numpy("Y") == 3


def test_a_sequence_outlives_a_reload_that_takes_the_weights_out(repository, serve):
    for version in (1, 2):
        repository.add("m", SUMMER, None, version=version)
    weigh(repository, "1=1", STATEFUL)
    server = serve(EXPLICIT, "--load-model=m")
    client, sequence = server.client(), Sequence(server, "m")
    sequence.step(1)
    (repository.path / "m/2/weights.bin").write_text("new")
    weigh(repository, None, STATEFUL)
    client.load_model("m")
    assert version_and_sum(client, sequence) == ("1", 2)


def test_a_sequence_that_starts_again_on_another_version_frees_its_slot(repository, serve):
    hook = "    def on_sequence_abort(self, key, reason):\n        say(f'lost {key}: {reason}')\n"
    for version in (1, 2):
        repository.add("m", SUMMER + hook, None, version=version)
    weigh(repository, "1=1,2=1", STATEFUL)
    server = serve()
    client, sequence = server.client(), Sequence(server, "m")
    assert sequence.step(1)["pid"] != sequence.step(1, start=True)["pid"]
    sequence.end()
    for version in "12":
        flags = {"sequence_id": 1, "sequence_start": True, "client_timeout": 5}
        client.infer("m", to_inputs(number(1)), version, **flags)
    server.wait_for_log(f"lost {sequence.id}: restart")


def test_an_id_that_was_never_started_does_not_tie_a_stateless_call(repository, serve):
    add_versions(repository, "1=1,2=1")
    client = serve().client()
    counts = shares(lambda: infer(client, "m", ONE, sequence_id=7)["Y"].item(), 20)
    assert_near(counts, {1: 10, 2: 10})


def test_code_that_was_edited_during_a_load_is_loaded_with_the_next_weights(repository, serve):
    add_versions(repository, "1=1", constant(2) + SWITCHED)
    (repository.path / ".hang").touch()
    server = serve(EXPLICIT)
    client = server.client()
    with ThreadPoolExecutor() as pool:
        load = pool.submit(server.client().load_model, "m", client_timeout=30)
        eventually((repository.path / "m/2/download").exists)
        write(repository, "m", constant(3), None)
        (repository.path / ".hang").unlink()
        load.result()
    weigh(repository, "1=100")
    client.load_model("m")
    assert answer(client, "m") == 3


def test_new_weights_of_an_ensemble_bring_its_members_up_to_date_too(repository, serve):
    repository.add("m", constant(1), CONSTANT_CONFIG)
    config = repository.add_ensemble("around", X_TO_Y, step("m", *PASS_ON)) / "config.pbtxt"
    text = config.read_text()
    for version in "12":
        (config.parent / version).mkdir()
    weigh(repository, "1=1", text, "around")
    client = serve(EXPLICIT, "--load-model=around").client()
    write(repository, "m", constant(2))
    weigh(repository, "2=1", text, "around")
    client.load_model("around")
    result = client.infer("around", to_inputs(ONE), client_timeout=10)
    assert (result.get_response().model_version, result.as_numpy("Y")) == ("2", 2)


def test_a_version_that_is_not_ready_gets_no_share_until_it_is(repository, serve):
    add_versions(repository, "1=50,2=50", constant(2) + SWITCHED)
    server = serve(EXPLICIT, "--load-model=m")
    client = server.client()
    (repository.path / ".down").touch()
    server.wait_for_log("version 2 is not ready, so it gets no share")
    assert shares(lambda: answer(client, "m"), 20) == {1: 20}
    assert (
        client.is_server_ready(),
        client.is_model_ready("m"),
        client.is_model_ready("m", "2"),
    ) == (True, True, False)
    (repository.path / ".down").unlink()
    server.wait_for_log("version 2 is ready")
    assert_near(shares(lambda: answer(client, "m"), 20), {1: 10, 2: 10})

    first, second = pids(client)
    (repository.path / ".hang").touch()
    psutil.Process(second).kill()
    server.wait_for_log("the worker of 'm_0' was killed")
    assert shares(lambda: answer(client, "m"), 20) == {1: 20}
    weigh(repository, "1=100,2=0")
    client.load_model("m")
    assert answer(client, "m", output="PID") == first
    (repository.path / ".hang").unlink()


def test_a_version_that_fails_to_load_leaves_its_share_to_the_others(repository, serve):
    add_versions(repository, "1=10,2=90", BROKEN)
    server = serve(EXPLICIT, "--load-model=m")
    client = server.client()
    server.wait_for_log(
        "version 2 is not ready, so it gets no share of the calls: .*weights are bad"
    )
    assert shares(lambda: answer(client, "m"), 10) == {1: 10}
    assert "the weights are bad" in reason(client, "m", "2")
    assert (client.is_server_ready(), len(server.workers())) == (True, 1)
    weigh(repository, "1=0,2=100")
    assert "only to versions that have failed to load" in failure(client.load_model, "m")[1]
    assert answer(client, "m") == 1


def test_an_edit_beside_the_weights_reloads_and_bad_weights_change_nothing(repository, serve):
    add_versions(repository, "1=100")
    client = serve(EXPLICIT, "--load-model=m").client()
    before = pids(client)
    weigh(repository, "1=ninety")
    assert failure(client.load_model, "m")[0] == "INVALID_ARGUMENT"
    assert answer(client, "m") == 1
    weigh(repository, "1=100")
    client.load_model("m")
    assert (pids(client), states(client, "m")["1"]) == (before, ("READY", ""))
    (repository.path / "m/2/weights.bin").write_text("new")
    weigh(repository, "2=100")
    client.load_model("m")
    assert answer(client, "m") == 2
    assert not set(pids(client)) & set(before)


def test_versions_with_other_tensors_cannot_share_calls(repository, serve):
    extra = """
    @staticmethod
    def auto_complete_config(config):
        config.add_input({"name": "MORE", "data_type": "TYPE_FP32", "dims": [1]})
        return config
    """
    add_versions(repository, "1=1,2=1", constant(2) + extra)
    client = serve("--exit-on-error=false").client()
    assert "whose inputs, outputs or batching differ" in reason(client, "m")


def test_weights_work_on_demand(repository, serve):
    add_versions(repository, "1=1,2=1")
    client = serve("--model-control-mode=on-demand", "--max-loaded-models=1").client()
    assert {infer(client, "m", {"X": floats(1)})["Y"].item() for _ in range(4)} == {1, 2}


def test_one_version_answers_a_whole_openai_call_and_a_header_names_it(repository, serve):
    for version, size in ((1, 0.3), (2, 0.1)):
        folder, tokenizer = repository.path / "m" / str(version), text_models.byte_tokenizer()
        text_models.write_model(folder, "AutoModel", "bert", tokenizer, initializer_range=size)
    weigh(repository, "1=1,2=1", 'backend: "transformers" max_batch_size: 2\n')
    web, vectors = Web(serve().http_address), {}
    for _ in range(6):
        reply = web.post("/v1/embeddings", {"model": "m", "input": ["same"] * 8})
        firsts = {round(row["embedding"][0], 3) for row in reply.json()["data"]}
        vectors.setdefault(reply.headers["Inferlane-Model-Version"], set()).update(firsts)
    assert (len(vectors["1"]), len(vectors["2"])) == (1, 1)
    assert vectors["1"] != vectors["2"]


@pytest.mark.parametrize(
    ("weights", "problem"),
    [
        ("", 'must read like "1=90,2=10"'),
        ("1:90,2:10", "but has '1:90'"),
        ("1=90,2=-10", "but has '2=-10'"),
        ("1=nan", "but has '1=nan'"),
        ("1=90,3=10", "names version 3, but the model serves 1, 2"),
        ("1=90,01=10", "names version 1 twice"),
        ("1=0,2=0", "needs a weight above 0"),
    ],
)
def test_check_shows_a_mistake_at_its_line(repository, weights, problem):
    add_versions(repository, weights)
    [line] = [
        x for x in run("check", repository.path, status=1).stdout.splitlines() if ": error" in x
    ]
    assert "config.pbtxt:5: error: inferlane.version_weights " in line
    assert problem in line


def test_the_default_policy_serves_one_version_and_the_error_says_so(repository):
    add_versions(repository, "1=90,2=10")
    config = repository.path / "m" / "config.pbtxt"
    config.write_text(config.read_text().replace(ALL, ""))
    assert "version_policy { all { } }" in run("check", repository.path, status=1).stdout
