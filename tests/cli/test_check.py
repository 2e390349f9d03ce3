"""`inferlane check`."""

import json
import shutil

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from inferlane.cli.main import main
from inferlane.server.repository.config.file import ConfigFile
from inferlane.server.repository.config.outline import tokens
from tests.support.commands import run
from tests.support.examples import EXAMPLES
from tests.support.models import ADD_ONE, X_TO_Y, inp, out, parameter, step
from tests.worker.runtimes.hosted.scripts import script

X, Y = {"X": "X"}, {"Y": "Y"}
FIXED = inp("X", dims=[4]) + out("Y", dims=[4])
BATCHED = "max_batch_size: 8\ndynamic_batching { }\n"
MERGE = parameter("inferlane.merge_requests", "true")
COMPLETING = (
    ADD_ONE
    + """
    @staticmethod
    def auto_complete_config(config):
        config.add_input({"name": "A", "data_type": "TYPE_FP32", "dims": [-1]})
        config.add_output({"name": "Y", "data_type": "TYPE_FP32", "dims": [-1]})
        config.set_max_batch_size(4)
        return config
"""
)


def check(*arguments):
    result = CliRunner().invoke(
        main, ["check", "--json", *map(str, arguments)], catch_exceptions=False
    )
    findings = json.loads(result.output)["findings"]
    assert result.exit_code == any(finding["severity"] == "error" for finding in findings)
    return findings


def check_loaded(*arguments, status=1):
    return json.loads(run("check", "--json", "--load", *arguments, status=status).stdout)[
        "findings"
    ]


def assert_found(findings, *expected):
    """Each is the model, severity, line and a part of the message; and there is nothing else."""
    assert [(f["model"], f["severity"], f["line"]) for f in findings] == [e[:3] for e in expected]
    for finding, (*_, text) in zip(findings, expected, strict=True):
        assert text in finding["message"]


def test_every_problem_of_a_config_is_found_and_no_other(repository):
    config = """name: "other"
    max_batch_sise: 8
    input [
      { name: "A" data_type: TYPE_FLOAT dims: [1] },
      { name: "B" data_type: TYPE_FP32 dims: [0] },
      { name: "C" data_type: TYPE_FP32 dims: [1 2] },
      { name: "D" dims: [1] }
    ]
    output { name: "Y" data_type: TYPE_FP32 dims: [1] label_filename: "absent.txt" }
    dynamic_batching { preferred_batch_size: [4] }
    instance_group { count: -1 }
    """
    repository.add("m", config=config + parameter("inferlane.merge_request", "true"))
    assert_found(
        check(repository.path),
        ("m", "error", 2, "its folder is 'm'"),
        ("m", "error", 3, "did you mean 'max_batch_size'?"),
        ("m", "error", 5, "did you mean TYPE_FP32?"),
        ("m", "error", 6, "a dimension must be 1 or more"),
        ("m", "error", 7, "need commas"),
        ("m", "error", 8, "input 'D' needs a data_type"),
        ("m", "error", 10, "cannot read"),
        ("m", "error", 12, "count must be at least 1"),
        ("m", "warning", 13, "did you mean 'inferlane.merge_requests'?"),
    )


def test_every_model_is_checked_and_none_is_run(repository):
    (repository.add("a", config=inp("X", dims=[0])) / "model.py").unlink()
    repository.add("b", config="input {\n")
    (repository.add("c") / "model.py").write_text("import os\ndef f(:\n")
    repository.add("d", "class Model: ...")
    repository.add(
        "e", ADD_ONE + "(HERE / 'ran').touch()", X_TO_Y + "instance_group { kind: KIND_GPU }"
    )
    (repository.add("f", config=None).parent / "config.pbtxt").write_text(
        'platform: "tensorrt_plan"'
    )
    findings = [f for f in check(repository.path) if "--cpu-fallback" not in f["message"]]
    assert_found(
        findings,
        ("a", "error", None, "model.py does not exist"),
        ("a", "error", 2, "a dimension must be"),
        ("b", "error", 2, "never closed"),
        ("c", "error", 2, "invalid syntax"),
        ("d", "error", None, "no class named TritonPythonModel"),
        ("f", "error", 1, "'tensorrt_plan' is not supported"),
    )
    assert not list(repository.path.rglob("ran"))


def test_ensembles_are_checked_against_their_members(repository):
    repository.add("ok")
    repository.add("bad", config=inp("X", dims=[0]) + out("Y"))
    repository.add("ints", config=inp("X", "INT32") + out("Y"))
    steps = step("okk", X, Y), step("ok", {"x": "X"}, Y), step("ok", X, {}), step("ok", X, Y, 2)
    repository.add_ensemble("e1", X_TO_Y, *steps)
    repository.add_ensemble("e2", X_TO_Y, step("ints", X, Y))
    repository.add_ensemble("e3", X_TO_Y, step("e3", X, Y))
    repository.add_ensemble("e4", X_TO_Y, step("bad", X, Y))
    assert_found(
        check(repository.path),
        ("bad", "error", 2, "a dimension must be"),
        ("e1", "error", 5, "did you mean 'ok'?"),
        ("e1", "error", 6, "has no input 'x'"),
        ("e1", "error", 7, "has no output_map"),
        ("e1", "error", 8, "serves only version 1"),
        ("e2", "error", 5, "inconsistent data type"),
        ("e3", "error", 4, "e3 -> e3"),
    )
    alone = "'ints' is not in the repository; check the folder that holds"
    assert_found(check(repository.path / "e2"), ("e2", "error", 5, alone))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ("max_batch_size: 8\n" + FIXED, [(2, "add dynamic_batching")]),
        ("dynamic_batching { }\n" + FIXED, [(2, "joins nothing")]),
        (BATCHED + X_TO_Y, [(3, "merge_requests"), (4, "add allow_ragged_batch")]),
        (BATCHED + X_TO_Y + MERGE, [(4, "pad it to a few sizes")]),
        (BATCHED.replace("{", "{ preferred_batch_size: 2") + FIXED + MERGE, [(3, "up to 2 rows")]),
        (BATCHED + inp("X", extra="allow_ragged_batch: true") + out("Y"), []),
        (BATCHED + FIXED + MERGE, []),
    ],
)
def test_lost_speed_is_pointed_out(repository, config, expected):
    repository.add("m", config=config)
    assert_found(check(repository.path), *(("m", "speed", *each) for each in expected))


def test_loading_finds_what_reading_cannot(repository):
    repository.add("auto", COMPLETING, 'input { name: "A" }')
    repository.add("raises", ADD_ONE + "    def initialize(self, args): raise KeyError('weights')")
    repository.add("typo", config="inputs { }")
    repository.add("warns", config=X_TO_Y + parameter("inferlane.x", "1"))
    repository.add_ensemble("e1", X_TO_Y, step("auto", X, Y))
    repository.add_ensemble("e2", X_TO_Y, step("raises", X, Y))
    known = ("typo", "error", 2, "unknown field"), ("warns", "warning", 4, "is unknown")
    assert_found(check(repository.path), ("e1", "note", 5, "--load checks them"), *known)
    findings = check_loaded(repository.path)
    assert_found(
        findings,
        ("auto", "speed", None, "add dynamic_batching"),
        ("e1", "error", 5, "has no input 'X'"),
        ("raises", "error", None, "KeyError: 'weights'"),
        *known,
    )
    assert "in initialize" in findings[2]["detail"]


def test_a_lone_script(tmp_path):
    file = tmp_path / "api.py"
    file.write_text(
        script(
            "class Api(ls.LitAPI):\n    def setup(self, _): 1 / 0\n    def predict(self, x): ..."
        )
    )
    assert check(file) == []
    assert_found(check_loaded(file), ("api", "error", None, "ZeroDivisionError"))
    file.write_text("import litserve\nclass :")
    assert_found(check(file), ("api", "error", 2, "invalid syntax"))


def test_what_is_printed(repository):
    assert (
        run("check", EXAMPLES / "quickstart", "--load").stdout == "3 models checked: no problems\n"
    )
    assert "there is no model in" in run("check", repository.path, status=1).stderr
    repository.add("m", config=X_TO_Y + "max_batch_size = 8")
    assert run("check", "models", cwd=repository.path.parent, status=1).stdout.splitlines() == [
        "models/m/config.pbtxt:4: error: write 'max_batch_size:', with a colon in place of '='",
        "    max_batch_size = 8",
        "1 model checked: 1 error",
    ]


@pytest.fixture(scope="module")
def damaged(tmp_path_factory):
    return shutil.copytree(EXAMPLES / "sentiment", tmp_path_factory.mktemp("damaged") / "models")


@settings(max_examples=150)
@given(st.sampled_from(["classifier", "sentiment"]), st.data())
def test_no_damage_breaks_the_check_or_gets_past_it(damaged, model, data):
    whole = (EXAMPLES / "sentiment" / model / "config.pbtxt").read_text()
    words = [token.text for token in tokens(whole)]
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, len(words) - 1))
        words[at] = data.draw(st.sampled_from(["", "0", "-2", "x", '""', *words]))
    file = ConfigFile(damaged / model / "config.pbtxt", "\n".join(words))
    file.path.write_text(file.text)
    errors = [finding for finding in check(damaged) if finding["severity"] == "error"]
    file.path.write_text(whole)
    if not errors:
        file.parse()
