"""The fil backend, against the libraries that trained its models."""

import codecs
import struct

import lightgbm
import numpy as np
import pytest
import treelite
import xgboost
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

from tests.support.clients import infer, infer_later
from tests.support.commands import run
from tests.support.control import reason
from tests.support.gates import failure
from tests.support.metrics import statistics
from tests.support.models import Repository, inp, out, parameter

FLAGS = ["--exit-on-error=false"]
FILES = {
    "xgboost": "xgboost.model",
    "xgboost_json": "xgboost.json",
    "xgboost_ubj": "xgboost.ubj",
    "lightgbm": "model.txt",
    "treelite_checkpoint": "checkpoint.tl",
}

_random = np.random.default_rng(0)
X = _random.normal(size=(300, 4)).astype(np.float32)
TARGETS = {
    "value": X[:, 0] * 2 + X[:, 1],
    "two": (X[:, 0] > X[:, 2]) * 1,
    "three": X[:, :3].argmax(1),
}
LABELS = (X[:, :2] > 0) * 1
X[_random.random(X.shape) < 0.1] = np.nan
ROWS = X[:50]
TRAINED = {}


def train(kind, target, **options):
    """The estimator, and the content of its file."""
    key = (kind, target, *options.items())
    if key not in TRAINED:
        regressor, classifier = {
            "lightgbm": (lightgbm.LGBMRegressor, lightgbm.LGBMClassifier),
            "treelite_checkpoint": (RandomForestRegressor, RandomForestClassifier),
        }.get(kind, (xgboost.XGBRegressor, xgboost.XGBClassifier))
        make = regressor if target == "value" else classifier
        model = make(n_estimators=5, n_jobs=1, random_state=0, **options)
        model.fit(X, LABELS if target == "labels" else TARGETS[target])
        if kind == "lightgbm":
            content = model.booster_.model_to_string().encode()
        elif kind == "treelite_checkpoint":
            content = treelite.sklearn.import_model(model).serialize_bytes()
        else:
            content = bytes(model.get_booster().save_raw("json" if "json" in kind else "ubj"))
        TRAINED[key] = model, content
    return TRAINED[key]


def legacy_stump():
    """XGBoost's old binary format, which it no longer writes: 3 if x[0] >= 0.5, else 1."""

    def text(value):
        return struct.pack("<Q", len(value)) + value

    learner = struct.pack("<fIiiiIII", 0.0, 4, 0, 0, 0, 1, 0, 1).ljust(136, b"\0")
    forest = struct.pack("<iiiiqii", 1, 1, 4, 0, 0, 1, 0).ljust(160, b"\0")
    tree = struct.pack("<iiiiii", 1, 3, 0, 1, 4, 0).ljust(148, b"\0")
    nodes = [(-1, 1, 2, 1 << 31, 0.5), (-(1 << 31), -1, -1, 0, 1.0), (0, -1, -1, 0, 3.0)]
    tree += b"".join(struct.pack("<iiiIf", *node) for node in nodes)
    tree += struct.pack("<fffi", 0, 1, 0, 0) * 3
    return learner + text(b"reg:squarederror") + text(b"gbtree") + forest + tree + bytes(4)


def add(repository, name, kind, content, dims=(1,), extra="", features=4, **parameters):
    folder = repository.path / name / "1"
    folder.mkdir(parents=True)
    (folder / FILES[kind]).write_bytes(content)
    config = 'backend: "fil" max_batch_size: 64\n' + extra
    if dims:
        config += inp("input__0", dims=[features]) + out("output__0", dims=dims)
    settings = {"model_type": kind, "inferlane.worker_group": "forests", **parameters}
    config += "".join(parameter(key, value) for key, value in settings.items() if value)
    (folder.parent / "config.pbtxt").write_text(config)


def build(repository):
    for kind in FILES:
        value, two, three = (train(kind, target)[1] for target in TARGETS)
        add(repository, f"{kind}-value", kind, value, is_classifier="false")
        add(repository, f"{kind}-cut", kind, value[: len(value) // 2], is_classifier="false")
        for name, content, classes in (("two", two, 2), ("three", three, 3)):
            add(repository, f"{kind}-{name}", kind, content, is_classifier="true")
            probabilities = {"output_class": "true", "predict_proba": "True", "algo": "ALGO_AUTO"}
            add(repository, f"{kind}-{name}-proba", kind, content, [classes], **probabilities)
        add(repository, f"{kind}-one-proba", kind, two, is_classifier="1", predict_proba="true")
        add(repository, f"{kind}-strict", kind, two, is_classifier="true", threshold="0.83")
    for kind in ("xgboost_json", "lightgbm"):
        value, three = train(kind, "value")[1], train(kind, "three")[1]
        saved = codecs.BOM_UTF8 + value.replace(b"\n", b"\r\n")
        add(repository, f"{kind}-windows", kind, saved, is_classifier="False")
        shap = out("treeshap_output", dims=[3, 5])
        add(repository, f"{kind}-shap", kind, three, extra=shap, is_classifier="true")
    for kind in ("xgboost_json", "treelite_checkpoint"):
        add(repository, f"{kind}-labels", kind, train(kind, "labels")[1], [2], is_classifier="true")
    kind, regression = "xgboost_json", {"is_classifier": "false"}
    value, two = train(kind, "value")[1], train(kind, "two")[1]
    softmax = train(kind, "three", objective="multi:softmax")[1]
    add(repository, "softmax", kind, softmax, is_classifier="true")
    add(repository, "softmax-proba", kind, softmax, [3], is_classifier="true", predict_proba="true")
    add(repository, "softmax-value", kind, softmax, **regression)
    add(repository, "linear", kind, train(kind, "value", booster="gblinear")[1], **regression)
    add(repository, "old-name-wins", kind, two, is_classifier="true", output_class="false")
    add(repository, "completed", kind, value, dims=None, model_type="", **regression)
    add(repository, "legacy", "xgboost", legacy_stump(), model_type="", **regression)
    add(repository, "any-width", kind, value, features=-1, **regression)
    add(repository, "wrong-width", kind, value, features=5, **regression)
    add(repository, "wrong-output", kind, value, [3], **regression)
    batching = "dynamic_batching { max_queue_delay_microseconds: 60000000 }\n"
    add(repository, "batched", kind, value, extra=batching, **regression)


def predict(client, model, rows=ROWS, output="output__0"):
    return infer(client, model, {"input__0": rows})[output]


def assert_close(got, expected):
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, np.reshape(expected, (len(ROWS), -1)), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("kind", FILES)
def test_answers_agree_with_the_library_that_trained_the_model(client, kind):
    assert np.isnan(ROWS).any()
    for target in TARGETS:
        assert_close(predict(client, f"{kind}-{target}"), train(kind, target)[0].predict(ROWS))
    for target in ("two", "three"):
        expected = train(kind, target)[0].predict_proba(ROWS)
        assert_close(predict(client, f"{kind}-{target}-proba"), expected)
    positive = train(kind, "two")[0].predict_proba(ROWS)[:, 1]
    assert_close(predict(client, f"{kind}-one-proba"), positive)
    assert_close(predict(client, f"{kind}-strict"), positive > 0.83)
    assert ((positive > 0.83) != (positive > 0.5)).any()


def test_an_objective_that_predicts_the_class_also_gives_probabilities(client):
    model, _ = train("xgboost_json", "three", objective="multi:softmax")
    assert_close(predict(client, "softmax"), model.predict(ROWS))
    assert_close(predict(client, "softmax-value"), model.predict(ROWS))
    assert_close(predict(client, "softmax-proba"), model.predict_proba(ROWS))


@pytest.mark.parametrize("kind", ["xgboost_json", "treelite_checkpoint"])
def test_a_classifier_with_several_labels_answers_each(client, kind):
    assert_close(predict(client, f"{kind}-labels"), train(kind, "labels")[0].predict(ROWS))


def test_a_linear_booster_is_run(client):
    model, _ = train("xgboost_json", "value", booster="gblinear")
    assert_close(predict(client, "linear"), model.predict(ROWS))


def test_the_old_binary_format_is_read(client):
    assert_close(predict(client, "legacy"), np.where(ROWS[:, 0] >= 0.5, 3, 1))


def test_the_old_parameter_name_wins(client):
    expected = train("xgboost_json", "two")[0].predict_proba(ROWS)[:, 1]
    assert_close(predict(client, "old-name-wins"), expected)


@pytest.mark.parametrize("kind", ["xgboost_json", "lightgbm"])
def test_a_file_saved_on_windows_gives_the_same_answers(client, kind):
    assert_close(predict(client, f"{kind}-windows"), train(kind, "value")[0].predict(ROWS))


def test_shapley_values_agree(client):
    booster = train("xgboost_json", "three")[0].get_booster()
    expected = {
        "xgboost_json": booster.predict(xgboost.DMatrix(ROWS), pred_contribs=True),
        "lightgbm": train("lightgbm", "three")[0].predict(ROWS, pred_contrib=True),
    }
    for kind, values in expected.items():
        got = predict(client, f"{kind}-shap", output="treeshap_output")
        np.testing.assert_allclose(got, values.reshape(50, 3, 5), atol=1e-6)


def test_the_type_and_tensors_are_found_from_the_file(client):
    assert list(client.get_model_metadata("completed").inputs[0].shape) == [-1, 4]
    assert_close(predict(client, "completed"), train("xgboost_json", "value")[0].predict(ROWS))


def test_requests_are_stacked_and_split(client):
    parts = [X[:1], X[1:30], X[30:64]]
    futures = [infer_later(client, "batched", {"input__0": part}) for part in parts]
    got = np.concatenate([future.result()["output__0"] for future in futures])
    np.testing.assert_array_equal(got[:, 0], train("xgboost_json", "value")[0].predict(X[:64]))
    assert statistics(client, "batched").execution_count == 1


def test_a_request_of_the_wrong_shape_is_refused(client):
    status, message = failure(predict, client, "lightgbm-value", ROWS[:, :3])
    assert (status, "[-1,4]" in message) == ("INVALID_ARGUMENT", True)
    status, message = failure(predict, client, "any-width", ROWS[:, :3])
    assert (status, "must have 4 features, got 3" in message) == ("INVALID_ARGUMENT", True)


@pytest.mark.parametrize("kind", FILES)
def test_a_damaged_file_is_named(client, kind):
    assert f"{FILES[kind]} as the model_type {kind}: " in reason(client, f"{kind}-cut")
    assert "Traceback" not in reason(client, f"{kind}-cut")


def test_a_config_that_contradicts_the_file_fails_the_load(client):
    assert "[-1,5] in the config" in reason(client, "wrong-width")
    assert "but [-1,1] in the model" in reason(client, "wrong-output")


@pytest.mark.parametrize(
    ("parameters", "problem"),
    [
        ({}, "needs the parameter is_classifier"),
        ({"is_classifier": "yes"}, "is_classifier must be true or false, got 'yes'"),
        ({"is_classifier": "true", "threshold": "half"}, "threshold must be a number"),
        ({"is_classifier": "true", "model_type": "lightgmb"}, "did you mean 'lightgbm'?"),
    ],
)
def test_check_finds_a_wrong_parameter(tmp_path, parameters, problem):
    add(Repository(tmp_path), "forest", "lightgbm", b"never read", **parameters)
    assert problem in run("check", tmp_path, status=1).stdout
