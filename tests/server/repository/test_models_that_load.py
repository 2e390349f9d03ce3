"""`pb_utils.load_model`, `unload_model` and `is_model_ready`."""

import json

import pytest

import triton_python_backend_utils as pb_utils
from tests.support.clients import infer_later
from tests.support.control import BROKEN, EXPLICIT, answer, constant, upload, write
from tests.support.gates import ONE, failure
from tests.support.inside import call, raised, summary
from tests.support.models import X_TO_Y
from tests.support.scripted import add_scripted, evaluate

FLAGS = (EXPLICIT, "--load-model=scripted", "--allow-model-upload")
OWNS = """
class TritonPythonModel:
    def initialize(self, args):
        pb_utils.load_model("{0}")

    def execute(self, requests):
        options = {{"model_name": "{0}", "requested_output_names": ["Y"]}}
        return [pb_utils.InferenceRequest(inputs=r.inputs(), **options).exec() for r in requests]

    def finalize(self):
        pb_utils.unload_model("{0}")
        print("tidied")
"""
LOADS_LATE = """
class TritonPythonModel:
    def execute(self, requests):
        print("began")
        wait_for_file(".go")
        pb_utils.load_model("child")
        return [reply(Y=np.float32([pb_utils.is_model_ready("child")]))]
"""


def build(repository):
    add_scripted(repository)
    write(repository, "child", constant(1))
    write(repository, "broken", BROKEN)


def test_a_model_loads_calls_and_unloads_another(client):
    def use(request):
        seen = [pb_utils.is_model_ready("child")]
        pb_utils.load_model("child")
        seen += [pb_utils.is_model_ready("child", version) for version in ("", "1", "2", "x")]
        seen.append(summary(call("child").exec()))
        pb_utils.unload_model("child")
        return [*seen, pb_utils.is_model_ready("child"), call("child").exec().has_error()]

    assert evaluate(client, use) == [False, True, True, False, False, [1], False, True]


def test_a_model_supplies_a_config_and_files(client):
    def use(request, config, files):
        pb_utils.load_model("made", config=config, files=files)
        return summary(call("made").exec())

    tensor = {"data_type": "TYPE_FP32", "dims": [-1]}
    config = {"input": [{"name": "X", **tensor}], "output": [{"name": "Y", **tensor}]}
    assert evaluate(client, use, json.dumps(config), upload(constant(5))) == [5]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent"], "no folder has that name"),
        (["broken"], "the weights are bad"),
        (["child", "{"], "not a config in JSON"),
        (["child", "{}", {"file:../x": b""}], "inside the model's folder"),
    ],
)
def test_a_refused_load_raises(client, arguments, cause):
    def use(request, arguments):
        return raised(pb_utils.load_model, *arguments)

    text = evaluate(client, use, arguments)
    assert text.startswith("TritonModelException: ")
    assert cause in text


@pytest.mark.slow
def test_a_chain_of_models_load_each_other_as_they_start(server, client):
    """It is longer than the number of loads that a small machine runs at once."""
    names = [f"link{number}" for number in range(5)]
    write(server.repository, "end", constant(4))
    for name, following in zip(names, [*names[1:], "end"], strict=True):
        write(server.repository, name, OWNS.format(following), X_TO_Y)
    client.load_model("link0")
    assert answer(client, "link0") == 4
    client.unload_model("link0")
    server.wait_for_log(r"\[end\] finalized 4")


@pytest.mark.parametrize("names", [["itself"], ["hen", "egg"]])
def test_loads_that_would_wait_for_each_other_fail(server, client, names):
    for name, other in zip(names, reversed(names), strict=True):
        write(server.repository, name, OWNS.format(other), X_TO_Y)
    assert "is loading, and cannot wait for" in failure(client.load_model, names[0])[1]


def test_a_model_can_unload_itself_and_still_answer(server, client):
    def use(request):
        pb_utils.unload_model("leaver")
        return pb_utils.is_model_ready("leaver")

    add_scripted(server.repository, "leaver")
    client.load_model("leaver")
    assert evaluate(client, use, model="leaver") is False


def test_they_work_while_the_server_stops(repository, serve):
    for name in ("child", "owned"):
        write(repository, name, constant(1))
    write(repository, "owner", OWNS.format("owned"), X_TO_Y)
    write(repository, "late", LOADS_LATE, X_TO_Y)
    server = serve(EXPLICIT, "--load-model=owner", "--load-model=late")
    future = infer_later(server.client(), "late", ONE)
    server.wait_for_log(r"\[late\] began")
    server.process.terminate()
    server.wait_for_log("stopping")
    repository.touch("late", ".go")
    assert future.result()["Y"].item() == 1
    assert server.wait() == 0
    assert "[owner] tidied" in server.log


def test_without_explicit_mode_a_model_can_only_ask(repository, serve):
    def use(request):
        refusals = [raised(f, "scripted") for f in (pb_utils.load_model, pb_utils.unload_model)]
        return pb_utils.is_model_ready("scripted"), refusals

    add_scripted(repository)
    ready, refusals = evaluate(serve().client(), use)
    assert ready
    assert all("--model-control-mode=explicit" in text for text in refusals)
