"""A tensor's parameters stay with it through transports, ensembles, the cache and BLS."""

from ast import literal_eval

import pytest

from tests.support.models import inp, out, step
from tests.support.web import tensor
from tests.worker.runtimes.hosted.calling import http
from tests.worker.runtimes.hosted.scripts import add_script, script

JSON = "application/json"
SEES = """
class Api(ls.LitAPI):
    def predict(self, request):
        return {"seen": repr(request["x"]), "json": {"a": 1}}
"""
ECHO = """
class TritonPythonModel:
    def execute(self, requests):
        return [
            pb_utils.InferenceResponse(request.inputs(), parameters=request.parameters())
            for request in requests
        ]
"""
CALLER = """
class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        parameters = {"inferlane.list.x": True}
        call = pb_utils.InferenceRequest(
            model_name="sees", inputs=request.inputs(), requested_output_names=["seen", "json"],
            parameters=parameters,
        )
        answer = call.exec()
        return [pb_utils.InferenceResponse(answer.output_tensors(), parameters=answer.parameters())]
"""
X = inp("x", "BYTES", [1])
BOTH = out("seen", "BYTES", [1]) + out("json", "BYTES", [1])


def build(repository):
    add_script(repository, "sees", script(SEES), "response_cache { enable: true }")
    repository.add("echo", ECHO, X + out("x", "BYTES", [1]))
    repository.add("caller", CALLER, X + BOTH)
    repository.add_ensemble(
        "twice",
        X + BOTH,
        step("sees", {"x": "x"}, {"json": "json"}),
        step("sees", {"x": "json"}, {"seen": "seen"}),
    )
    repository.add_ensemble(
        "renamed",
        inp("outer", "BYTES", [1]) + out("seen", "BYTES", [1]),
        step("sees", {"x": "outer"}, {"seen": "seen"}),
    )


@pytest.fixture
def post(server):
    with http(server.http_address) as web:
        yield lambda path, body: web.post(f"/v2/models/{path}", json=body).json()


def text(name="x", **parameters):
    return tensor(name, "BYTES", [1], **parameters) | {"data": ["1"]}


def seen(answer):
    return literal_eval(answer["outputs"][0]["data"][0])


def test_the_cache_tells_inputs_apart_by_their_parameters_and_keeps_the_outputs(post):
    for _ in range(2):
        for given, value in (({}, "1"), ({"list": True}, ["1"]), ({"content_type": JSON}, 1)):
            answer = post("sees/infer", {"inputs": [text(**given)]})
            assert seen(answer) == value
            assert answer["outputs"][1]["parameters"] == {"content_type": JSON}
            assert "parameters" not in answer


@pytest.mark.parametrize(("model", "name"), [("sees", "x"), ("renamed", "outer")])
def test_they_may_come_among_the_requests_parameters(post, model, name):
    parameters = {f"inferlane.list.{name}": True}
    answer = post(f"{model}/infer", {"inputs": [text(name)], "parameters": parameters})
    assert seen(answer) == ["1"]
    answer = post(f"{model}/generate", {name: "1", "parameters": parameters})
    assert literal_eval(answer["seen"]) == ["1"]


def test_an_ensemble_passes_them_between_steps_but_not_to_its_client(post):
    for _ in range(2):  # the second time from the cache
        answer = post("twice/infer", {"inputs": [text()]})
        assert seen(answer) == {"a": 1}
        assert "parameters" not in answer["outputs"][1]


def test_a_python_model_does_not_echo_them_and_sees_its_requests_parameters(post):
    parameters = {"inferlane.list.x": True}
    answer = post("echo/infer", {"inputs": [text(content_type=JSON)], "parameters": parameters})
    assert "parameters" not in answer["outputs"][0]
    assert answer["parameters"] == parameters


def test_a_bls_caller_gives_and_gets_them_among_the_parameters(post):
    answer = post("caller/infer", {"inputs": [text()]})
    assert seen(answer) == ["1"]
    assert answer["parameters"] == {"inferlane.content_type.json": JSON}
