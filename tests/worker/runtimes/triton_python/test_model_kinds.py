"""The kinds of model that Triton repositories hold, each as a whole `model.py`."""

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.clients import Stream, floats, infer, infer_later
from tests.support.models import DECOUPLED, X_TO_Y, inp, out
from tests.support.server import PATIENCE

SUM_AND_GAP = """
class TritonPythonModel:
    def initialize(self, args):
        config = json.loads(args["model_config"])
        self.types = {
            name: pb_utils.triton_string_to_numpy(
                pb_utils.get_output_config_by_name(config, name)["data_type"]
            )
            for name in ("SUM", "GAP", "FAR")
        }

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        a = get(request, "A").astype(np.int32)
        b = pb_utils.get_input_tensor_by_name(request, "B")
        b = 10 if b is None else b.as_numpy()
        results = {"SUM": a + b, "GAP": a - b, "FAR": abs(a - b) > 5}
        return reply(**{name: value.astype(self.types[name]) for name, value in results.items()})
"""
SENSORS = [f"SENSOR_{number}" for number in range(10)]
SCALER = """
class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        columns = np.array([get(request, f"SENSOR_{number}") for number in range(10)])
        return [reply(TABLE=(columns.T / 2).astype(np.float32))]
"""
FIRST_FAILS = """
class TritonPythonModel:
    def execute(self, requests):
        if any(get(request, "X") < 0 for request in requests):
            never_defined
        responses = [reply(Y=get(request, "X")) for request in requests]
        error = pb_utils.TritonError("the first of the batch")
        responses[0] = pb_utils.InferenceResponse(responses[0].output_tensors(), error)
        return responses
"""
TRIPLES = """
max_batch_size: 3
dynamic_batching { preferred_batch_size: 3 max_queue_delay_microseconds: 60000000 }
"""
SELF_TESTING = """
import unittest

class Arguments(unittest.TestCase):
    def test_none_is_no_tensor(self):
        with self.assertRaises(pb_utils.TritonModelException):
            pb_utils.InferenceResponse(output_tensors=[None])

    def test_calls_a_neighbour(self):
        text = pb_utils.Tensor("A", np.array([b"1"], np.object_))
        call = pb_utils.InferenceRequest(
            model_name="sum_and_gap", inputs=[text], requested_output_names=["GAP"]
        )
        self.assertEqual(call.exec().output_tensors()[0].as_numpy(), -9)

class TritonPythonModel:
    def execute(self, requests):
        result = unittest.main("model", exit=False).result
        return [reply(Y=np.array([result.wasSuccessful(), result.testsRun], np.float32))]
"""
THREADED_CALLER = """
class TritonPythonModel:
    def initialize(self, args):
        self.threads = []

    def execute(self, requests):
        for request in requests:
            arguments = (request.get_response_sender(), get(request, "X"))
            self.threads.append(threading.Thread(target=self.work, args=arguments))
            self.threads[-1].start()

    def work(self, sender, values):
        call = pb_utils.InferenceRequest(
            model_name="identity" if len(values) else "absent",
            inputs=[pb_utils.Tensor("X", values)],
            requested_output_names=["Y"],
        )
        answer = call.exec()
        if answer.has_error():  # the common slip of passing the text
            answer = pb_utils.InferenceResponse(error=answer.error().message())
        sender.send(answer, flags=FINAL)

    def finalize(self):
        for thread in self.threads:
            thread.join()
"""
IDENTITY = """
class TritonPythonModel:
    def execute(self, requests):
        return [reply(Y=get(request, "X")) for request in requests]
"""
CHANGES_TYPE = """
class TritonPythonModel:
    def initialize(self, args):
        self.types = iter([np.object_, np.bytes_, np.int8, np.float64, np.bool_])

    def execute(self, requests):
        return [reply(Y=np.array(["1"]).astype(next(self.types))) for _ in requests]
"""
OLD_NUMPY = """
class TritonPythonModel:
    def execute(self, requests):
        print("looking up " + get(requests[0], "X")[0].decode())
        return [reply(Y=np.array(["a", "b"]).astype(np.object))]
"""


def build(repository):
    inputs = inp("A", "BYTES") + inp("B", "INT32", extra="optional: true")
    outputs = out("SUM", "BYTES") + out("GAP", "FP16") + out("FAR", "BOOL")
    repository.add("sum_and_gap", SUM_AND_GAP, inputs + outputs)
    repository.add("scaler", SCALER, "".join(map(inp, SENSORS)) + out("TABLE", dims=[-1, 10]))
    repository.add("first_fails", FIRST_FAILS, X_TO_Y + TRIPLES)
    repository.add("self_testing", SELF_TESTING)
    repository.add("threaded_caller", THREADED_CALLER, X_TO_Y + DECOUPLED)
    repository.add("identity", IDENTITY)
    repository.add("changes_type", CHANGES_TYPE, inp("X") + out("Y", "BYTES"))
    repository.add("old_numpy", OLD_NUMPY, inp("X", "BYTES") + out("Y", "BYTES"))


def test_identity(client):
    assert infer(client, "identity", {"X": floats(1, 2.5)})["Y"].tolist() == [1, 2.5]


def test_arithmetic_on_text_with_output_types_from_the_config(client):
    arrays = {"A": np.array([b"1", b"20"], np.object_), "B": np.array([2, 3], np.int32)}
    outputs = infer(client, "sum_and_gap", arrays)
    assert outputs["SUM"].tolist() == [b"3", b"23"]
    assert (outputs["GAP"].dtype, outputs["GAP"].tolist()) == (np.float16, [-1, 17])
    assert (outputs["FAR"].dtype, outputs["FAR"].tolist()) == (np.bool_, [False, True])


def test_a_default_for_an_optional_input(client):
    assert infer(client, "sum_and_gap", {"A": np.array([b"1"], np.object_)})["SUM"] == b"11"


def test_many_inputs_make_one_transposed_output(client):
    table = np.arange(30, dtype=np.float32).reshape(3, 10)
    outputs = infer(client, "scaler", dict(zip(SENSORS, table.T, strict=True)))
    assert outputs["TABLE"].tolist() == (table / 2).tolist()


def batch_of(client, *values):
    answers = [infer_later(client, "first_fails", {"X": floats([value])}) for value in values]
    return [answer.exception(PATIENCE) or answer.result()["Y"].item() for answer in answers]


def test_an_error_in_a_response_fails_that_request_alone(client):
    results = batch_of(client, 0, 1, 2)
    (failed,) = [index for index, result in enumerate(results) if result != index]
    assert results[failed].message() == "the first of the batch"
    assert results[failed].status() == "StatusCode.INTERNAL"


def test_an_undefined_name_fails_the_whole_batch(client):
    for error in batch_of(client, 1, -1, 1):
        assert error.status() == "StatusCode.INTERNAL"
        assert "NameError: name 'never_defined' is not defined" in error.message()


def test_a_model_runs_its_own_unit_tests(client):
    assert infer(client, "self_testing", {"X": floats(0)})["Y"].tolist() == [1, 2]


def test_a_thread_calls_another_model_and_a_slip_in_it_fails_one_request(client):
    with Stream(client) as stream:
        stream.send("threaded_caller", {"X": floats()})
        with pytest.raises(
            InferenceServerException, match="raised without sending the FINAL flag: TypeError"
        ):
            stream.receive()
        stream.send("threaded_caller", {"X": floats(3)})
        assert stream.collect() == [{"Y": 3}]


def test_an_output_has_the_type_that_the_model_gave_it(client):
    outputs = [infer(client, "changes_type", {"X": floats(0)})["Y"] for _ in range(5)]
    assert [y.dtype for y in outputs] == [object, object, np.int8, np.float64, np.bool_]
    assert [y.item() for y in outputs] == [b"1", b"1", 1, 1, True]


def test_an_alias_that_numpy_removed_is_an_ordinary_exception(server, client):
    with pytest.raises(InferenceServerException, match=r"AttributeError: .*no attribute 'object'"):
        infer(client, "old_numpy", {"X": np.array(["naïve"], np.object_)})
    server.wait_for_log(r"\[old_numpy\] looking up naïve$")
