"""The onnxruntime backend on the CPU."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from tritonclient.utils import InferenceServerException

from tests.support.clients import floats, infer, infer_later
from tests.support.models import inp, out, parameter

FLAGS = ["--exit-on-error=false"]
GROUPED = parameter("inferlane.worker_group", "onnx")


def graph(nodes, inputs, outputs, element=TensorProto.FLOAT, shape=("n", 2)):
    inputs, outputs = (
        [helper.make_tensor_value_info(name, element, shape) for name in names]
        for names in (inputs, outputs)
    )
    body = helper.make_graph([helper.make_node(*node) for node in nodes], "g", inputs, outputs)
    return helper.make_model(body, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)


ARITHMETIC = graph([("Add", "ab", "s"), ("Sub", "ab", "d")], "ab", "sd")


def identity(element, shape=("n",)):
    return graph([("Identity", "x", "y")], "x", "y", element, shape)


def pick(index_shape):
    """Softmax(Gather(x, i)), which runs along the row only if `i` has no dimensions."""
    nodes = [("Gather", "xi", "r"), ("Softmax", "r", "y"), ("ReduceMax", "r", "m")]
    model = graph(nodes, "xi", "ym", shape=None)
    model.graph.node[1].attribute.append(helper.make_attribute("axis", 0))
    model.graph.node[2].attribute.append(helper.make_attribute("keepdims", 0))
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", TensorProto.FLOAT, (2, 3)))
    model.graph.input[1].CopyFrom(
        helper.make_tensor_value_info("i", TensorProto.INT64, index_shape)
    )
    return model


def add(repository, name, model, config="", file="model.onnx"):
    path = repository.path / name / "1" / file
    path.parent.mkdir(parents=True)
    path.write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
    if config is not None:
        (repository.path / name / "config.pbtxt").write_text(config + GROUPED)


def build(repository):
    a_and_b = inp("a", dims=[-1, 2]) + inp("b", dims=[-1, 2])
    batched = (
        'platform: "onnxruntime_onnx" max_batch_size: 4\n'
        "dynamic_batching { max_queue_delay_microseconds: 60000000 }\n"
    )
    add(repository, "bare", ARITHMETIC, None)
    add(repository, "batched", ARITHMETIC, batched)
    add(repository, "one_output", ARITHMETIC, a_and_b + out("d", dims=[-1, 2]))
    add(repository, "in_folder", ARITHMETIC, file="model.onnx/model.onnx")
    add(repository, "tuned", ARITHMETIC, parameter("intra_op_thread_count", 1) + parameter("x", 1))
    add(repository, "text", identity(TensorProto.STRING))
    add(repository, "through", graph([("Neg", "x", "y")], "x", "xy", shape=("n",)))
    add(repository, "scalar", identity(TensorProto.INT64, ()))
    one, no_dims = [1], "reshape { shape: [] }"
    picked = out("y", dims=[3]) + out("m", dims=one)
    add(repository, "pick", pick(()), inp("i", "INT64", one) + picked)
    add(repository, "pick_any", pick(()), inp("i", "INT64") + picked)
    add(repository, "pick_reshaped", pick(()), inp("i", "INT64", one, no_dims) + picked)
    add(repository, "pick_completed", pick(()))
    add(repository, "no_rank", pick(None), inp("i", "INT64", one) + out("y", dims=[1, 3]))
    text = inp("x", "BYTES", one) + out("y", "BYTES", one)
    add(repository, "scalar_text", identity(TensorProto.STRING, ()), text)
    add(repository, "rows", identity(TensorProto.INT64), "max_batch_size: 4\n")
    ones = "max_batch_size: 4\n" + inp("x", dims=one) + out("y", dims=one)
    add(repository, "scalar_batch", identity(TensorProto.FLOAT, ()), ones)
    for name in ("BOOL", "FLOAT16", "BFLOAT16", "UINT8"):
        add(repository, name, identity(getattr(TensorProto, name)))
    add(repository, "misnamed", ARITHMETIC, inp("aa", dims=[-1, 2]))
    add(repository, "wrong_shape", ARITHMETIC, inp("a", dims=[-1, 3]))
    add(repository, "broken", b"not a model")
    add(repository, "decoupled", ARITHMETIC, "model_transaction_policy { decoupled: true }")
    onnx.checker.check_model(ARITHMETIC)


INPUTS = {"a": floats([5, 6]), "b": floats([1, 1])}


def listed(answer):
    return {name: array.tolist() for name, array in answer.items()}


@pytest.mark.parametrize("model", ["bare", "in_folder", "tuned"])
def test_the_file_describes_the_model(client, model):
    metadata = client.get_model_metadata(model)
    assert metadata.platform == "onnxruntime_onnx"
    assert [(t.name, t.datatype, t.shape[:]) for t in (*metadata.inputs, *metadata.outputs)] == [
        (name, "FP32", [-1, 2]) for name in "absd"
    ]
    assert listed(infer(client, model, INPUTS)) == {"s": [[6, 7]], "d": [[4, 5]]}


def test_a_config_may_offer_some_of_the_outputs(client):
    assert listed(infer(client, "one_output", INPUTS)) == {"d": [[4, 5]]}


def test_a_batch_is_split_by_each_requests_rows(client):
    inputs = [floats([1, 2]), floats([3, 4], [5, 6], [7, 8])]
    futures = [infer_later(client, "batched", {"a": x, "b": x}, outputs=["s"]) for x in inputs]
    assert [listed(future.result(60)) for future in futures] == [
        {"s": (x * 2).tolist()} for x in inputs
    ]


@pytest.mark.parametrize(
    ("model", "x"),
    [
        ("text", np.array(["añ".encode(), b""], object)),
        ("scalar", np.array(7)),
        ("scalar", np.array([7])),
        ("scalar_text", np.array([b"a"], object)),
        ("rows", np.array([7, 8])),
        ("rows", np.array([[7], [8]])),
        ("BOOL", np.array([True, False])),
        ("FLOAT16", np.array([1.5], np.float16)),
        ("BFLOAT16", np.array([1.5], ml_dtypes.bfloat16)),
        ("UINT8", np.arange(100_000).astype(np.uint8)),
        ("UINT8", np.array([], np.uint8)),
    ],
)
def test_datatypes_and_shapes_cross(client, model, x):
    y = infer(client, model, {"x": x})["y"]
    assert (y.dtype, y.shape, y.tolist()) == (x.dtype, x.shape, x.tolist())


@pytest.mark.parametrize(
    ("model", "i", "largest"),
    [
        ("pick", [1], [3]),
        ("pick_any", [1], [3]),
        ("pick_reshaped", [1], [3]),
        ("pick_completed", [1], [3]),
        ("pick_completed", 1, 3),
    ],
)
def test_a_scalar_is_bound_with_no_dimensions(server, client, model, i, largest):
    answer = infer(client, model, {"x": floats([0, 0, 0], [1, 2, 3]), "i": np.array(i)})
    assert answer["y"].tolist() == pytest.approx([0.09, 0.24, 0.67], abs=0.01)
    assert answer["m"].tolist() == largest
    assert "but its config says" not in server.log


def test_an_input_of_unknown_rank_is_not_taken_for_a_scalar(client):
    answer = infer(client, "no_rank", {"x": floats([0, 0, 0], [1, 2, 3]), "i": np.array([1])})
    assert listed(answer) == {"y": [[1, 1, 1]]}


def test_a_scalar_has_one_element(client):
    with pytest.raises(InferenceServerException, match="unexpected shape for input 'x'"):
        infer(client, "scalar", {"x": np.array([1, 2])})


@pytest.mark.parametrize("size", [0, 4, 300, 100_000])
def test_an_input_may_also_be_an_output(client, size):
    inputs = [np.arange(size, dtype=np.float32) + n for n in range(10)]
    futures = [infer_later(client, "through", {"x": x}) for x in inputs]
    for x, future in zip(inputs, futures, strict=True):
        answer = future.result(60)
        assert np.array_equal(answer["x"], x)
        assert np.array_equal(answer["y"], -x)


def test_a_failed_run_fails_only_its_request(client):
    with pytest.raises(InferenceServerException, match=r"INVALID_ARGUMENT.*must hold UTF-8"):
        infer(client, "text", {"x": np.array([b"\xff"], object)})
    with pytest.raises(InferenceServerException, match="broadcast"):
        infer(client, "bare", {"a": np.ones((2, 2), np.float32), "b": np.ones((3, 2), np.float32)})
    assert infer(client, "bare", INPUTS)["s"].tolist() == [[6, 7]]


def test_a_parameter_that_does_nothing_is_named(server):
    assert "[tuned] parameter x has no effect" in server.log
    assert "intra_op_thread_count has no effect" not in server.log


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ("misnamed", "the config has input 'aa', but the model's inputs are ['a', 'b']"),
        ("wrong_shape", "input 'a' has the shape [-1,3] in the config, but [-1,2] in the model"),
        ("broken", "ONNX Runtime cannot load"),
        ("decoupled", "decoupled is not supported by the onnxruntime backend"),
    ],
)
def test_a_model_that_cannot_work_says_why_at_load(client, model, reason):
    index = client.get_model_repository_index().models
    assert reason in next(entry.reason for entry in index if entry.name == model)


def test_a_scalar_in_a_batching_model_is_served_with_a_warning(server, client):
    server.wait_for_log(r"WARNING.*\[scalar_batch\].*'x' is a scalar in the model, but \[1\] in")
    assert client.is_model_ready("scalar_batch")
