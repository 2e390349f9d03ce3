"""A value that cannot be sent is converted or fails its own request, and never the worker."""

import enum
import json
import marshal
import math

import numpy as np
import pytest

from inferlane.core.values import as_parameter
from tests.support.clients import Stream, floats, infer, infer_later, to_inputs
from tests.support.control import reason
from tests.support.gates import ONE, failure
from tests.support.models import ADD_ONE, DECOUPLED, X_TO_Y, inp, out, parameter
from tests.support.web import Web, tensor

FLAGS = ["--model-control-mode=explicit", "--load-model=*", "--exit-on-error=false"]

VALUES = """
import enum
import numpy as np

class Label(str, enum.Enum):
    CAT = "cat"

GOOD = {
    "mean": np.float64(0.5),
    Label.CAT: Label.CAT,
    "level": enum.IntEnum("Level", "LOW").LOW,
    "file": "\\udc80",
    "nan": float("nan"),
}
"""
PYTHON = f"""{VALUES}
class OwnError(pb_utils.TritonError):
    def code(self):
        return 99

class TritonPythonModel:
    def execute(self, requests):
        how = get(requests[0], "X")[0]
        pb_utils.Logger.log_info("\\udc80")
        if how == 2:
            response = pb_utils.InferenceResponse(parameters={{"size": 1 << 70}})
        elif how == 3:
            response = pb_utils.InferenceResponse(error=OwnError("no such code"))
        elif how == 4:
            response = pb_utils.InferenceRequest(
                model_name="sequence",
                inputs=requests[0].inputs(),
                requested_output_names=["Y"],
                request_id="\\udc80",
                correlation_id="\\udc80",
                flags=3,
            ).exec()
        else:
            response = pb_utils.InferenceResponse(parameters=GOOD)
        requests[0].get_response_sender().send(response, FINAL)

    def is_ready(self):
        return np.True_
"""
KSERVE = f"""{VALUES}
import kserve

class Model(kserve.Model):
    async def predict(self, payload, headers=None):
        how = payload.inputs[0].as_numpy()[0]
        parameters = {{"size": 1 << 70}} if how == 2 else {{**GOOD, "dropped": [1]}}
        parameters = {{getattr(k, "value", k): v for k, v in parameters.items()}}
        names = [Label.CAT, np.str_("numpy"), "\\udc80"]
        outputs = [kserve.InferOutput(name, [1], "FP32", [1.0]) for name in names]
        return kserve.InferResponse("1", self.name, outputs, parameters=parameters)

if __name__ == "__main__":
    model = Model("kserve")
    model.ready = True
    kserve.ModelServer().start([model])
"""
MERGED = """
class TritonPythonModel:
    def execute(self, requests):
        rows = get(requests[0], "X")
        first = [["\\udc80"]] + [["fine"]] * (len(rows) - 1)
        return [reply(Y=np.array(first, object))]
"""
MERGING = "max_batch_size: 3 dynamic_batching { max_queue_delay_microseconds: 60000000 }\n"
SEQUENCES = """sequence_batching { control_input {
  name: "ID" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_STRING }
} }"""
UNLOADABLE = {
    "raises": "raise ValueError('no file \\udc80')",
    "odd_name": "config.add_output({'name': '\\udc80', 'data_type': 'TYPE_FP32', 'dims': [1]})",
    "odd_size": "config.set_max_batch_size(1 << 70)",
    "odd_number": "config.set_max_batch_size(float('nan'))",
}
CONVERTED = {"mean": 0.5, "cat": "cat", "level": 1, "file": "\\udc80"}


def build(repository):
    repository.add("python", PYTHON)
    repository.add("decoupled", PYTHON, X_TO_Y + DECOUPLED)
    repository.add("sequence", config=X_TO_Y + SEQUENCES)
    repository.add("kserve", config=None).joinpath("model.py").write_text(KSERVE)
    merging = MERGING + parameter("inferlane.merge_requests", "true")
    repository.add("merged", MERGED, inp("X") + out("Y", "BYTES") + merging)


@pytest.fixture(autouse=True)
def no_worker_is_lost(request):
    if "client" not in request.fixturenames:
        yield
        return
    server = request.getfixturevalue("server")
    before = set(server.workers())
    yield
    assert before <= set(server.workers())


def check_converted(parameters):
    assert math.isnan(parameters["nan"])
    assert {key: parameters[key] for key in CONVERTED} == CONVERTED


def parameters_of(result):
    items = result.get_response().parameters.items()
    return {key: getattr(value, value.WhichOneof("parameter_choice")) for key, value in items}


@pytest.mark.parametrize("model", ["python", "kserve"])
def test_parameters_are_converted_on_both_transports(server, client, model):
    check_converted(parameters_of(client.infer(model, to_inputs(ONE))))
    reply = Web(server.http_address).infer(model, {"inputs": [tensor("X", "FP32", [1], [1])]})
    check_converted(json.loads(reply.body)["parameters"])


@pytest.mark.parametrize("model", ["decoupled", "kserve"])
def test_on_a_stream_a_bad_parameter_fails_only_its_request(client, model):
    with Stream(client) as stream:
        stream.send(model, {"X": floats(2)})
        assert "'size' is int" in failure(stream.receive)[1]
        stream.send(model, ONE)
        check_converted(parameters_of(stream.receive()))


@pytest.mark.parametrize("model", ["python", "kserve"])
def test_a_bad_parameter_is_named(client, model):
    status, message = failure(infer, client, model, {"X": floats(2)})
    assert status == "INTERNAL"
    assert "'size' is int" in message


def test_output_names_are_converted(client):
    assert {"numpy", "\\udc80"} < infer(client, "kserve", ONE).keys()


def test_an_unknown_error_code_fails_its_request(client):
    assert "99" in failure(infer, client, "python", {"X": floats(3)})[1]


def test_a_call_to_another_model_may_have_ids_that_are_not_unicode(client):
    assert infer(client, "python", {"X": floats(4)})["Y"] == 5


def test_is_ready_may_return_a_numpy_bool(client):
    assert client.is_model_ready("python")


def test_a_row_that_cannot_be_sent_spares_the_rest_of_a_merged_batch(client):
    calls = [infer_later(client, "merged", {"X": floats([1])}) for _ in range(3)]
    [error] = filter(None, [call.exception(60) for call in calls])
    assert "tensor 'Y' cannot be sent" in error.message()


@pytest.mark.parametrize("name", UNLOADABLE)
def test_a_load_that_fails_on_an_odd_value_can_be_reported(server, client, name):
    hook = (
        f"    def auto_complete_config(config):\n        {UNLOADABLE[name]}\n        return config"
    )
    server.repository.add(name, ADD_ONE + hook)
    assert failure(client.load_model, name)[0] != "UNKNOWN"
    assert reason(client, name)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.float32(0.5), 0.5),
        (np.longdouble(0.5), 0.5),
        (np.uint64(2**64 - 1), 2**64 - 1),
        (np.True_, True),
        (np.str_("a"), "a"),
        (np.array(3), 3),
        (np.array("a", object), "a"),
        (enum.Enum("Plain", {"A": 1.5}).A, 1.5),
        (-(2**63) - 1, None),
        (np.array([3]), None),
        (np.datetime64(1, "ns"), None),
        (b"a", None),
        (1j, None),
    ],
)
def test_the_reading_of_a_value_survives_marshal(value, expected):
    received = marshal.loads(marshal.dumps(as_parameter(value)))
    assert (type(received), received) == (type(expected), expected)
