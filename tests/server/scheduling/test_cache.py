"""The response cache. The model numbers its runs, so an old number is a hit."""

import numpy as np
import pytest
import tritonclient.grpc as triton

from tests.support.clients import Stream, floats, infer, to_inputs
from tests.support.gates import failure
from tests.support.metrics import counts, metric, statistics
from tests.support.models import DECOUPLED, X_TO_Y, inp, out, step

CAPACITY = 1 << 20
FLAGS = (
    *(f"--cache-config=local,size={CAPACITY}", "--exit-on-error=false"),
    *("--model-control-mode=explicit", "--load-model=*"),
)
CACHED = "response_cache { enable: true }\n"
TENSORS = inp("X", dims=[-1, -1]) + out("Y", dims=[-1, -1]) + out("RUN", "BYTES")

NUMBERING = """
class TritonPythonModel:
    runs = 0

    def execute(self, requests):
        [request] = requests
        self.runs += 1
        run = f"{os.getpid()} {self.runs}"
        if request.request_id() == "fail":
            return [pb_utils.InferenceResponse(error=pb_utils.TritonError("as told"))]
        arrays = {"Y": get(request, "X") + 1, "RUN": np.array([run], object)}
        tensors = [pb_utils.Tensor(*item) for item in arrays.items()]
        return [pb_utils.InferenceResponse(tensors, parameters={"run": run})]
"""
# Calls the cached model, and overwrites the answer.
VANDAL = """
class TritonPythonModel:
    def execute(self, requests):
        call = pb_utils.InferenceRequest(
            model_name="cached", inputs=requests[0].inputs(), requested_output_names=[]
        )
        response = call.exec()
        pb_utils.get_output_tensor_by_name(response, "Y").as_numpy()[:] = -1
        return [pb_utils.InferenceResponse(response.output_tensors())]
"""


def build(repository):
    for name in ("cached", "counted", "reloaded"):
        repository.add(name, NUMBERING, TENSORS + CACHED + "version_policy { all {} }")
    repository.add("cached", NUMBERING, None, version=2)
    repository.add("plain", NUMBERING, TENSORS)
    repository.add("vandal", VANDAL, TENSORS)
    for name, member, config in (("outer", "plain", CACHED), ("inner", "cached", "")):
        through = step(member, {"X": "X"}, {"Y": "Y", "RUN": "RUN"})
        repository.add_ensemble(name, TENSORS + config, through)
    repository.add("decoupled", config=X_TO_Y + CACHED + DECOUPLED)
    repository.add("sequence", config=X_TO_Y + CACHED + "sequence_batching {}")


def run(client, value, model="cached", shape=(1, 2), **options):
    x = np.full(shape, value, np.float32)
    outputs = infer(client, model, {"X": x}, **options)
    np.testing.assert_array_equal(outputs.get("Y", x + 1), x + 1, strict=True)
    return outputs["RUN"].item()


@pytest.mark.parametrize("shape", [(1, 2), (100, 100), (0, 1)])
@pytest.mark.parametrize("model", ["cached", "outer", "inner"])
def test_the_same_request_is_answered_without_a_run(client, model, shape):
    assert run(client, 1, model, shape) == run(client, 1, model, shape, request_id="x", priority=1)


def test_a_model_that_does_not_ask_for_it_runs_each_time(client):
    assert run(client, 1, "plain") != run(client, 1, "plain")


@pytest.mark.parametrize(
    "change",
    [
        {"value": 3},
        {"shape": (2, 1)},
        {"model": "reloaded"},
        {"model_version": "1"},
        {"outputs": ["RUN"]},
        {"parameters": {"temperature": 2}},
        {"parameters": {"temperature": "1"}},
        {"parameters": {"temperature": True}},
    ],
    ids=str,
)
def test_what_makes_a_request_another(client, change):
    options = {"value": 2, "parameters": {"temperature": 1}}
    first, other = run(client, **options), run(client, **options | change)
    assert first != other
    assert (run(client, **options), run(client, **options | change)) == (first, other)


def test_a_request_of_a_sequence_is_never_cached(client):
    assert run(client, 4, "outer", sequence_id=1) != run(client, 4, "outer", sequence_id=1)


def test_a_hit_has_the_id_of_its_request_and_the_parameters_of_the_response(client):
    first = run(client, 5, shape=(1, 1), request_id="first")
    with Stream(client) as stream:
        stream.send("cached", {"X": floats([5])}, request_id="second")
        response = stream.receive().get_response()
    assert (response.id, response.model_version) == ("second", "2")
    assert response.parameters["run"].string_param == first.decode()
    assert response.parameters["triton_final_response"].bool_param


def test_classification_does_not_change_what_is_cached(client):
    asked = [triton.InferRequestedOutput("Y", class_count=1), triton.InferRequestedOutput("RUN")]
    for _ in range(2):
        result = client.infer("cached", to_inputs({"X": floats([6, 6])}), outputs=asked)
        assert result.as_numpy("Y").item().startswith(b"7.0")
        assert run(client, 6, outputs=["Y", "RUN"]) == result.as_numpy("RUN").item()


@pytest.mark.parametrize("shape", [(1, 2), (100, 100)])
def test_a_caller_cannot_overwrite_what_is_cached(client, shape):
    runs = [infer(client, "vandal", {"X": np.full(shape, 7, np.float32)})["RUN"] for _ in range(2)]
    assert runs[0] == runs[1] == run(client, 7, shape=shape)


def test_an_error_is_not_cached(client):
    assert failure(run, client, 8, request_id="fail") == ("INTERNAL", "as told")
    assert run(client, 8)


def test_a_hit_is_a_success_but_no_inference(server, client):
    for value in (1, 1, 1, 2):
        run(client, value, "counted")
    entry = statistics(client, "counted")
    assert (entry.inference_count, entry.execution_count) == (2, 2)
    computed = dict.fromkeys(("compute_input", "compute_infer", "compute_output"), 2)
    expected = {"success": 4, "queue": 4, "cache_hit": 2, "cache_miss": 2, **computed}
    assert counts(client, "counted") == expected
    for name in ("nv_cache_num_hits_per_model", "nv_cache_num_misses_per_model"):
        assert metric(server, name, model="counted") == 2


def test_the_least_recently_used_makes_room(server, client):
    def big(value):
        return run(client, value, shape=(1, CAPACITY // 10))  # two fit

    a, b = big(1), big(2)
    assert big(1) == a
    evictions = metric(server, "nv_cache_num_evictions")
    big(3)
    assert big(1) == a
    assert metric(server, "nv_cache_num_evictions") > evictions
    assert big(2) != b
    assert 0.8 < metric(server, "nv_cache_util") <= 1
    assert metric(server, "nv_cache_num_entries") == 2


def test_a_response_that_cannot_fit_evicts_nothing(client):
    small, shape = run(client, 9), (1, CAPACITY // 4)
    assert run(client, 9, shape=shape) != run(client, 9, shape=shape)
    assert run(client, 9) == small


@pytest.mark.parametrize(
    ("called", "loaded", "changed"),
    [("reloaded", "reloaded", False), ("reloaded", "reloaded", True), ("outer", "plain", True)],
)
def test_a_load_clears_the_model_s_responses_alone(server, client, called, loaded, changed):
    before, other = run(client, 10, called), run(client, 10)
    if changed:
        with (server.repository.path / loaded / "1/model.py").open("a") as file:
            file.write("# changed\n")
    client.load_model(loaded)
    assert run(client, 10, called) != before
    assert run(client, 10) == other


@pytest.mark.parametrize("model", ["decoupled", "sequence"])
def test_models_that_cannot_be_cached_fail_to_load(client, model):
    reasons = {entry.name: entry.reason for entry in client.get_model_repository_index().models}
    assert f"Response cache does not currently support a {model} model" in reasons[model]


def test_the_config_alone_turns_the_cache_on(repository, serve):
    repository.add("cached", NUMBERING, TENSORS + CACHED)
    client = serve().client()
    assert run(client, 1) == run(client, 1)
