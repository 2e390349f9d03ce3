"""A v2 request reaches a KServe model in a form that it can read, however it is written."""

import pytest

from tests.support.clients import floats, infer, to_inputs
from tests.support.models import parameter
from tests.worker.runtimes.hosted.calling import lists
from tests.worker.runtimes.hosted.scripts import add_script

pytestmark = pytest.mark.slow

HELPERS = """
import kserve

def double(request):
    assert isinstance(request, kserve.InferRequest) and request.from_grpc is True
    values = 2 * request.get_input_by_name("x").as_numpy()
    output = kserve.InferOutput("y", list(values.shape), "FP32", data=values.tolist())
    return kserve.InferResponse("id", request.model_name, [output])
"""
SCRIPT = """
import copy, enum, json, pickle, types
import kserve
import numpy as np
from kserve import InferOutput, InferRequest, InferResponse
from kserve.utils.utils import get_predict_input, get_predict_response
from helpers import double

def doubled(instances):
    return {"predictions": [2 * x for x in instances]}

class Helper(kserve.Model):
    def predict(self, payload, headers=None):
        return double(payload)

class Comment(kserve.Model):
    '''It does not take an InferRequest.'''
    def predict(self, payload, headers=None):
        assert isinstance(payload, dict)  # so no payload.inputs[0].as_numpy()
        return doubled(json.loads(json.dumps(payload))["instances"])

class OtherInputs(kserve.Model):
    def predict(self, payload, headers=None):
        graph = types.SimpleNamespace(inputs=["instances"])
        assert isinstance(payload, dict)
        return doubled(payload[graph.inputs[0]])

class DictToResponse(kserve.Model):
    def predict(self, payload, headers=None):
        assert "instances" in payload and payload.get("absent") is None
        output = InferOutput("y", [1], "FP32", [2 * payload["instances"][0]])
        label = enum.Enum("Label", {"CAT": "cat", "PAIR": (1, 2)})
        given = {"f": np.float32(0.5), "i": np.int64(3), "b": np.True_, "e": label.CAT}
        left_out = {"list": [1], "array": np.ones(2), "none": None, "pair": label.PAIR}
        return InferResponse("id", "m", [output], parameters=given | left_out)

class DictFirst(kserve.Model):
    def predict(self, payload, headers=None):
        if isinstance(payload, dict):
            return doubled(payload["instances"][0]["image"])
        return {"y": [2 * x for x in payload.inputs[0].data]}

class RequestFirst(kserve.Model):
    def predict(self, payload, headers=None):
        if isinstance(payload, InferRequest):
            return double(copy.deepcopy(payload))
        return doubled(payload["instances"])

class Utilities(kserve.Model):
    def predict(self, payload, headers=None):
        return get_predict_response(payload, 2 * get_predict_input(payload), self.name)

class ExactType(kserve.Model):
    def predict(self, payload, headers=None):
        assert type(payload) is dict
        return doubled(payload["instances"])

class Echo(kserve.Model):
    def predict(self, payload, headers=None):
        assert pickle.loads(pickle.dumps(payload)) == copy.deepcopy(payload) == payload
        payload["predictions"] = [2 * x for x in payload.pop("instances")]
        return payload

STYLES = [Helper, Comment, OtherInputs, DictToResponse, DictFirst, RequestFirst, Utilities,
          ExactType, Echo]
kserve.ModelServer().start([kind(kind.__name__) for kind in STYLES])
"""
TYPE_NAME = """
import kserve

class Named(kserve.Model):
    def predict(self, payload, headers=None):
        return {"type": type(payload).__name__}
"""


def build(repository):
    (add_script(repository, "styles", SCRIPT) / "helpers.py").write_text(HELPERS)
    for kind in ("dict", "InferRequest"):
        add_script(repository, kind, TYPE_NAME, parameter("inferlane.kserve_payload", kind))


@pytest.mark.parametrize(
    ("style", "output"),
    [
        ("Helper", "y"),
        ("Comment", "predictions"),
        ("OtherInputs", "predictions"),
        ("DictToResponse", "y"),
        ("DictFirst", "y"),
        ("RequestFirst", "y"),
        ("Utilities", "output-0"),
        ("ExactType", "predictions"),
        ("Echo", "predictions"),
    ],
)
def test_each_way_of_reading_the_payload(client, style, output):
    assert lists(infer(client, style, {"x": floats(3)})) == {output: [6]}


@pytest.mark.parametrize("kind", ["dict", "InferRequest"])
def test_the_config_chooses_the_exact_type(client, kind):
    assert lists(infer(client, kind, {"x": floats(3)})) == {"type": [kind.encode()]}


def test_scalar_parameters_are_sent_and_the_others_left_out(client):
    result = client.infer("DictToResponse", to_inputs({"x": floats(3)}))
    parameters = result.get_response().parameters
    values = {key: parameters[key].ListFields()[0][1] for key in parameters}
    assert values == {"f": 0.5, "i": 3, "b": True, "e": "cat"}
