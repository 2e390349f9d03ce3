"""`inferlane.testing.LocalModel`."""

import os
import sys

import numpy as np
import pytest

import inferlane.testing
import triton_python_backend_utils as pb_utils
from inferlane.testing import LocalModel
from inferlane_client import (
    Cancelled,
    DeadlineExceeded,
    InvalidRequest,
    ModelError,
    NotFound,
    Unsupported,
)
from tests.support.models import DECOUPLED, X_TO_Y, inp, out, step

ONES = np.ones(2, np.float32)


def executing(body, is_async=False):
    """A model whose `body` returns the response to `request`."""
    wait = "await " * is_async
    kind = "async def" if is_async else "def"
    return (
        f"class TritonPythonModel:\n    {kind} execute(self, requests):\n"
        f"        return [{wait}self.answer(request) for request in requests]\n"
        f"    {kind} answer(self, request):\n"
    ) + "".join(f"        {line}\n" for line in body.strip().splitlines())


@pytest.fixture
def local(repository):
    models = []

    def load(*model, callees=None, **options):
        folder = repository.add(
            f"model{len(os.listdir(repository.path))}", *model, **options
        ).parent
        models.append(LocalModel(folder, callees=callees, timeout=30))
        return models[-1]

    yield load
    for model in models:
        model.close()


def test_the_public_surface():
    public = [name for name in vars(inferlane.testing) if not name.startswith("_")]
    assert public == inferlane.testing.__all__ == ["LocalModel", "LocalServer", "server_fixture"]


def test_every_hook_runs_in_this_process(repository, capsys):
    code = """
    class TritonPythonModel:
        @staticmethod
        def auto_complete_config(config):
            config.add_input({"name": "X", "data_type": "TYPE_FP32", "dims": [np.int64(-1)]})
            config.add_output({"name": "PID", "data_type": "TYPE_INT64", "dims": [1]})
            return config

        def initialize(self, args):
            print(args["model_name"], Path(pb_utils.get_model_dir()).name)

        def execute(self, requests):
            return [reply(PID=np.array([os.getpid()])) for request in requests]

        def finalize(self):
            print("finalized")
    """
    stdout = sys.stdout
    with LocalModel(repository.add("hooks", code, None, version=3).parent) as model:
        assert model(ONES).tolist() == [os.getpid()]
        assert sys.stdout is stdout
        with pytest.raises(pb_utils.TritonModelException):
            pb_utils.get_model_dir()  # the test is no model
    assert capsys.readouterr().out == "hooks 3\nfinalized\n"
    with pytest.raises(Cancelled):
        model(ONES)


def test_a_version_can_be_chosen(repository):
    repository.add("two")
    folder = repository.add("two", executing("return reply(Y=get(request, 'X') * 9)"), version=2)
    with LocalModel(folder.parent) as newest, LocalModel(folder.parent, version=1) as first:
        assert (newest(ONES)[0], first(ONES)[0]) == (9, 2)


def test_models_keep_their_own_modules(local):
    code = executing("import helper\nreturn reply(Y=get(request, 'X') * helper.FACTOR)")
    models = [local(code, files={"helper.py": f"FACTOR = {n}"}) for n in (2, 3)]
    assert [model(ONES)[0] for model in models] == [2, 3]
    assert "helper" not in sys.modules


def test_a_batch_is_one_call_of_execute(local):
    code = """
    class TritonPythonModel:
        def execute(self, requests):
            return [reply(Y=get(request, "X") * len(requests)) for request in requests]
    """
    answers = local(code).batch([{"X": [1]}, {"X": [2, 3]}])
    assert [answer["Y"].tolist() for answer in answers] == [[2], [4, 6]]


def test_parameters_go_both_ways(local):
    body = "return pb_utils.InferenceResponse([], parameters=json.loads(request.parameters()))"
    model = local(executing(body)).options(parameters={"k": 5})
    assert model.infer({"X": ONES}).parameters == {"k": 5}


def test_inputs_and_outputs_are_held_to_the_config(local):
    model = local(executing("return reply(Y=np.ones(2))"), inp("X", dims=[2]) + out("Y"))
    with pytest.raises(InvalidRequest, match=r"Expected \[2\], got \[3\]"):
        model(np.ones(3, np.float32))
    with pytest.raises(ModelError, match=r"as FP64 .* says FP32"):
        model(ONES)


def test_an_exception_in_the_model_is_the_cause(local):
    with pytest.raises(ModelError, match="ZeroDivisionError") as raised:
        local(executing("1 / 0"))(ONES)
    assert isinstance(raised.value.__cause__, ZeroDivisionError)
    with pytest.raises(ModelError, match="failed to load: KeyError") as raised:
        local("{}['weights']")
    assert isinstance(raised.value.__cause__, KeyError)
    with pytest.raises(KeyboardInterrupt):
        local(executing("raise KeyboardInterrupt"))(ONES)


def test_an_error_response_keeps_its_code(local):
    error = "pb_utils.TritonError('no', pb_utils.TritonError.NOT_FOUND)"
    with pytest.raises(NotFound, match="no"):
        local(executing(f"return pb_utils.InferenceResponse(error={error})"))(ONES)


def test_what_cannot_be_loaded_says_why(repository, local):
    folder = repository.add("a")
    ensemble = repository.add_ensemble("e", X_TO_Y, step("a", {"X": "X"}, {"Y": "Y"}))
    for path, reason in (
        (ensemble, "an ensemble, so it needs a LocalServer"),
        (repository.path, "not one model's folder"),
        (folder / "model.py", "give the model's folder"),
        (folder / "absent", "No such file"),
    ):
        with pytest.raises(ModelError, match=reason):
            LocalModel(path)
    with pytest.raises(ModelError, match=r"config.pbtxt:2: unknown field 'inputs'"):
        local("", "inputs {}")


def test_an_endless_stream_is_read_as_it_runs_and_then_cancelled(local):
    code = """
    class TritonPythonModel:
        def execute(self, requests):
            sender, x = requests[0].get_response_sender(), get(requests[0], "X")
            while not sender.is_cancelled():
                sender.send(reply(Y=x))
                x += 1
            sender.send(flags=FINAL)
    """
    model = local(code, X_TO_Y + DECOUPLED)
    for start in (0, 500):  # the second can run only once the first has stopped
        with model.stream([start]) as stream:
            assert [next(stream)[0] for _ in range(200)] == list(range(start, start + 200))
    with pytest.raises(Unsupported, match="call `stream`"):
        model([1])


def test_a_stream_that_never_ends_is_an_error(local):
    code = """
    class TritonPythonModel:
        def execute(self, requests):
            if get(requests[0], "X")[0]:
                self.kept = requests[0].get_response_sender()
    """
    model = local(code, X_TO_Y + DECOUPLED)
    with pytest.raises(ModelError, match="without sending the FINAL flag"):
        list(model.stream([0]))
    with pytest.raises(DeadlineExceeded):
        list(model.options(timeout=0.05).stream([1]))


CALL = """
call = pb_utils.InferenceRequest(
    model_name="callee", inputs=request.inputs(), requested_output_names=["Y"]
)
"""


@pytest.mark.parametrize("call", ["call.exec()", "await call.async_exec()"])
def test_a_function_or_another_model_stands_in_for_a_callee(local, call):
    code = executing(f"{CALL}return {call}", is_async="await" in call)
    doubled = local(code, callees={"callee": lambda inputs: {"Y": inputs["X"] * 2}})
    assert doubled([4]).tolist() == [8]
    assert local(code, callees={"callee": local().infer})([4]).tolist() == [5]


def test_a_generator_stands_in_for_a_decoupled_callee(local):
    def count(inputs):
        yield from ({"Y": inputs["X"] + n} for n in range(3))

    body = "parts = [t.as_numpy() for r in call.exec(decoupled=True) for t in r.output_tensors()]"
    code = executing(f"{CALL}{body}\nreturn reply(Y=np.concatenate(parts))")
    assert local(code, callees={"callee": count})([1]).tolist() == [1, 2, 3]
    with pytest.raises(Unsupported, match=r"exec\(decoupled=True\)"):
        local(executing(f"{CALL}return call.exec()"), callees={"callee": count})([1])


def test_a_stand_in_that_fails_or_is_missing(local):
    def refuse(inputs):
        raise InvalidRequest("too long")

    code = executing(f"{CALL}return call.exec()")
    with pytest.raises(InvalidRequest, match="too long"):
        local(code, callees={"callee": refuse})([1])
    with pytest.raises(NotFound, match="'callee' has no stand-in"):
        local(code)([1])
    with pytest.raises(ModelError, match="must give a dict of arrays, got ndarray"):
        local(code, callees={"callee": lambda inputs: inputs["X"]})([1])


def test_a_sequence_gets_its_controls_and_state(local):
    config = """
    sequence_batching {
      control_input {
        name: "START" control { kind: CONTROL_SEQUENCE_START fp32_false_true: [0, 1] }
      }
      state { input_name: "IN" output_name: "OUT" data_type: TYPE_FP32 dims: [1] }
    }
    """
    body = """
total = get(request, "X") + (0 if get(request, "START")[0] else get(request, "IN"))
return reply(Y=total, OUT=total)
"""
    model = local(executing(body), X_TO_Y + config)
    steps = model.sequence()
    assert [steps([1])[0], steps([2])[0], steps.end([3])[0], steps([7])[0]] == [1, 3, 6, 7]
    with pytest.raises(InvalidRequest, match="takes sequences"):
        model([1])


def test_an_onnx_model(tmp_path):
    from onnx import TensorProto, helper, save

    x, y = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, [2])] for name in "XY")
    graph = helper.make_graph([helper.make_node("Neg", ["X"], ["Y"])], "negate", x, y)
    (tmp_path / "1").mkdir()
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    save(model, tmp_path / "1/model.onnx")
    with LocalModel(tmp_path) as negate:
        assert negate(ONES).tolist() == [-1, -1]
