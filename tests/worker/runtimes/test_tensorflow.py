"""The tensorflow backend, against direct calls."""

import json
import subprocess
import sys

import numpy as np
import pytest

from tests.support.clients import infer, infer_later
from tests.support.control import reason
from tests.support.gates import failure
from tests.support.metrics import statistics
from tests.support.models import inp, out, parameter
from tests.support.server import Server

pytestmark = pytest.mark.slow

FLAGS = ["--exit-on-error=false"]
X = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)

# In a process of its own, since the other tests that share this one need no TensorFlow.
TRAIN = f"""
import json, sys
import keras, numpy as np, tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

root, x = sys.argv[1], np.float32({X.tolist()})
keras.utils.set_random_seed(0)
layers = [keras.Input([3], name="x"), keras.layers.Dense(5, "relu"), keras.layers.Dense(2)]
network = keras.Sequential(layers)
network.compile("sgd", "mse")
network.train_on_batch(x, x[:, :2])
network.export(f"{{root}}/keras", verbose=False)

class Module(tf.Module):
    def __init__(self):
        self.scale = tf.Variable(2.0)
        words = tf.lookup.KeyValueTensorInitializer(["one", "two"], [1, 2])
        self.table = tf.lookup.StaticHashTable(words, -1)

    @tf.function(input_signature=[tf.TensorSpec([None, None], name="x")])
    def scaled(self, x):
        pairs = tf.reshape(x, [tf.shape(x)[0], -1, 2])
        return {{"y": x * self.scale, "sum": tf.reduce_sum(x, 1), "pairs": pairs}}

    @tf.function(input_signature=[tf.TensorSpec([2], tf.string, name="words")])
    def look_up(self, words):
        return {{"ids": self.table.lookup(words), "joined": tf.strings.reduce_join(words)}}

module = Module()
signatures = {{"serving_default": module.scaled, "look_up": module.look_up}}
tf.saved_model.save(module, f"{{root}}/module", signatures=signatures)

function = tf.function(lambda x: tf.identity(network(x), "y"))
concrete = function.get_concrete_function(tf.TensorSpec([None, 3], name="x"))
frozen = convert_variables_to_constants_v2(concrete)
open(f"{{root}}/frozen", "wb").write(frozen.graph.as_graph_def().SerializeToString())

with tf.Graph().as_default() as graph:
    offset = tf.compat.v1.Variable(5.0, name="offset")
    tf.add(tf.compat.v1.placeholder(tf.float32, [None, 3], "x"), offset, "y")
open(f"{{root}}/stateful", "wb").write(graph.as_graph_def().SerializeToString())

with tf.Graph().as_default() as graph:
    doubled = tf.identity(tf.compat.v1.placeholder(tf.float32, [1, 3], "x") * 2, "y")
    tf.reshape(doubled, [1, 3], "row")
    tf.reduce_sum(doubled * tf.compat.v1.placeholder(tf.float32, [], "scale"), name="total")
open(f"{{root}}/one_row", "wb").write(graph.as_graph_def(add_shapes=True).SerializeToString())
json.dump(network(x).numpy().tolist(), open(f"{{root}}/answers", "w"))
"""


def add(repository, name, source, config):
    file = "model.savedmodel" if source.is_dir() else "model.graphdef"
    (folder := repository.path / name / "1").mkdir(parents=True)
    subprocess.run(["cp", "-r", source, folder / file], check=True)
    if config is not None:
        (folder.parent / "config.pbtxt").write_text(config)
    return folder / file


def build(repository):
    (saved := repository.path / ".saved").mkdir()
    subprocess.run([sys.executable, "-c", TRAIN, saved], check=True)
    keras, module, frozen = saved / "keras", saved / "module", saved / "frozen"
    backend, graphdef = 'backend: "tensorflow"\n', 'platform: "tensorflow_graphdef"\n'
    x_to_y = "max_batch_size: 8\n" + inp("x", dims=[3]) + out("y", dims=[2])
    waiting = "max_batch_size: 4 dynamic_batching { max_queue_delay_microseconds: 60000000 }"
    add(repository, "bare", keras, None)
    add(repository, "batched", keras, 'platform: "tensorflow_savedmodel"\n' + waiting)
    add(repository, "whole", keras, backend + inp("x", dims=[-1, 3]))
    add(repository, "module", module, backend)
    add(repository, "one_output", module, backend + out("y"))
    add(repository, "words", module, backend + parameter("TF_SIGNATURE_DEF", "look_up"))
    add(repository, "fallback", module, backend + parameter("TF_SIGNATURE_DEF", "absent"))
    add(repository, "frozen", frozen, graphdef + x_to_y)
    init = x_to_y.replace("[2]", "[3]") + parameter("TF_INIT_OPS_FILE", "init.json")
    file = add(repository, "stateful", saved / "stateful", graphdef + init)
    (file.parent.parent / "init.json").write_text("the version folder's file wins")
    (file.parent / "init.json").write_text('{"init_ops": ["offset/Assign"]}', "utf-8-sig")
    one_row, x_to_x = saved / "one_row", graphdef + x_to_y.replace("[2]", "[3]")
    add(repository, "freed", one_row, x_to_x)
    add(repository, "too_many_rows", one_row, x_to_x.replace('"y"', '"row"'))
    add(repository, "one_row", one_row, x_to_x.replace('"y"', '"row"').replace(": 8", ": 1"))
    scalars = inp("x", dims=[1, 3]) + inp("scale", dims=[1]) + out("total", dims=[1])
    add(repository, "scalars", one_row, graphdef + scalars)
    add(repository, "wrong_tag", keras, backend + parameter("TF_GRAPH_TAG", "train"))
    add(repository, "wrong_shape", keras, backend + "max_batch_size: 4\n" + inp("x", dims=[4]))
    add(repository, "wrong_name", frozen, graphdef + x_to_y.replace('"y"', '"yy"'))
    add(repository, "no_config", frozen, None)
    for file in (
        add(repository, "cut_graph", frozen, graphdef + x_to_y),
        add(repository, "cut_model", keras, backend) / "saved_model.pb",
        next(add(repository, "cut_weights", keras, backend).glob("variables/*.data-*")),
    ):
        file.write_bytes(file.read_bytes()[:37])


@pytest.fixture
def direct(server):
    return np.float32(json.loads((server.repository.path / ".saved/answers").read_text()))


@pytest.mark.parametrize("model", ["bare", "whole", "frozen"])
def test_answers_agree_with_a_direct_call(client, direct, model):
    [got] = infer(client, model, {"x": X}).values()
    np.testing.assert_allclose(got, direct, rtol=1e-5)


def test_auto_complete_batches_a_saved_model_unless_its_config_has_whole_shapes(client):
    config = client.get_model_config("bare").config
    assert (config.platform, config.max_batch_size) == ("tensorflow_savedmodel", 4)
    assert config.HasField("dynamic_batching")
    assert [(tensor.name, list(tensor.dims)) for tensor in config.input] == [("x", [3])]
    assert client.get_model_config("whole").config.max_batch_size == 0


def test_tritons_flag_sets_the_default_batch_size(server):
    flags = ("--backend-config=tensorflow,default-max-batch-size=32",)
    with Server(server.repository.path / "bare", *flags) as other:
        assert other.ready().client().get_model_config("bare").config.max_batch_size == 32
        assert "no effect" not in other.log


def test_requests_are_stacked_and_split(client, direct):
    futures = [infer_later(client, "batched", {"x": part}) for part in (X[:1], X[1:])]
    got = np.concatenate([future.result()["output_0"] for future in futures])
    np.testing.assert_allclose(got, direct, rtol=1e-5)
    assert statistics(client, "batched").execution_count == 1


def test_a_rows_scalar_has_the_dims_that_triton_gives_it(client):
    outputs = infer(client, "module", {"x": X[:, :2]})
    np.testing.assert_allclose(outputs["sum"], X[:, :2].sum(1, keepdims=True))
    np.testing.assert_array_equal(outputs["y"], X[:, :2] * 2)


def test_a_scalar_may_have_the_dims_of_one_element(client):
    inputs = {"x": np.float32([[1, 2, 3]]), "scale": np.float32([10])}
    assert infer(client, "scalars", inputs)["total"].tolist() == [120]


def test_a_graph_that_was_frozen_for_one_row_takes_batches(client):
    np.testing.assert_array_equal(infer(client, "freed", {"x": X})["y"], X * 2)
    np.testing.assert_array_equal(infer(client, "one_row", {"x": X[:1]})["row"], X[:1] * 2)


def test_listing_an_output_hides_the_rest(client):
    assert list(infer(client, "one_output", {"x": X[:, :2]})) == ["y"]


def test_another_signature_with_strings_and_a_table(client):
    outputs = infer(client, "words", {"words": np.array([b"two", b"\xff"], object)})
    assert outputs["ids"].tolist() == [2, -1]
    assert outputs["joined"].item() == b"two\xff"


def test_a_missing_signature_is_replaced_with_a_warning(server, client):
    server.wait_for_log("no signature 'absent', so 'look_up' is served")
    assert client.get_model_metadata("fallback").inputs[0].name == "words"


def test_init_ops_run_first(client):
    np.testing.assert_array_equal(infer(client, "stateful", {"x": X})["y"], X + 5)


def test_a_wrong_shape_is_refused_by_the_config_or_by_the_graph(client):
    assert failure(infer, client, "bare", {"x": X[:, :2]})[0] == "INVALID_ARGUMENT"
    status, message = failure(infer, client, "module", {"x": X[:1]})
    assert status == "INVALID_ARGUMENT"
    assert "reshape" in message.lower()
    assert 'File "' not in message
    assert infer(client, "module", {"x": X[:, :2]})["pairs"].shape == (4, 1, 2)


@pytest.mark.parametrize(
    ("model", "problem"),
    [
        ("cut_graph", "TensorFlow cannot load "),
        ("cut_model", "TensorFlow cannot load "),
        ("cut_weights", "TensorFlow cannot load "),
        ("wrong_tag", "could not be found in SavedModel"),
        ("wrong_shape", "[-1,4] in the config"),
        ("wrong_name", "output 'yy', but the graph has not; did you mean 'y'?"),
        ("too_many_rows", "takes at most 1 rows of output 'row'"),
        ("no_config", "config.pbtxt must list them"),
    ],
)
def test_a_load_that_fails_names_the_cause(client, model, problem):
    assert problem in reason(client, model)
