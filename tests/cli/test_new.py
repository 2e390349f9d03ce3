"""`inferlane new`."""

import shlex
import subprocess
import sys

import pytest

from tests.support.commands import run
from tests.support.server import Server

KINDS = {"shout": "plain", "my-words": "streaming", "tally": "ensemble"}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    for name, kind in KINDS.items():
        run("new", f"models/{name}", "--kind", kind, cwd=folder)
    return folder


def test_the_tests_that_it_writes_pass(project):
    command = [sys.executable, "-m", "pytest", "-q", "models"]
    done = subprocess.run(command, cwd=project, capture_output=True, text=True)
    assert "6 passed" in done.stdout, done.stdout


def test_check_has_nothing_to_say(project):
    assert run("check", project / "models").stdout == "5 models checked: no problems\n"


def test_the_models_load_without_a_warning(project):
    with Server(project / "models") as server:
        client = server.ready().client()
        assert all(map(client.is_model_ready, KINDS))
        assert "WARNING" not in server.log


def test_nothing_is_written_if_any_folder_is_taken(tmp_path):
    (tmp_path / "tally_count").mkdir()
    refusal = run("new", "tally", "--kind=ensemble", cwd=tmp_path, status=1).stderr
    assert "tally_count already exists" in refusal
    assert [path.name for path in tmp_path.iterdir()] == ["tally_count"]


@pytest.mark.parametrize("name", ["1", ".", 'a"b', "a.b"])
def test_a_name_that_would_not_work_is_refused(tmp_path, name):
    assert "a name is a letter" in run("new", name, cwd=tmp_path, status=2).stderr


def test_a_place_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    assert "cannot write file/a/" in run("new", "file/a", cwd=tmp_path, status=1).stderr


@pytest.mark.parametrize(
    ("kind", "answer"),
    [
        pytest.param("forest", "output__0 (float32, 1x2): ", marks=pytest.mark.slow),
        pytest.param("tensorflow", "y (float32, 1x1): [[", marks=pytest.mark.slow),
        ("backend", 'REPLY: "hello there!"'),
    ],
)
def test_the_next_steps_work_for_each_further_backend(tmp_path, kind, answer):
    steps = run("new", "models/mine", "--kind", kind, cwd=tmp_path).stdout.partition("Next:\n")[2]
    *preparing, serving, calling = map(shlex.split, steps.splitlines())
    for program, *arguments in preparing:
        command = [sys.executable, *(["-m", program] if program == "pytest" else []), *arguments]
        subprocess.run(command, cwd=tmp_path, check=True)
    checked = run("check", *serving[2:-1], "--load", cwd=tmp_path).stdout
    assert checked == "1 model checked: no problems\n"
    with Server(*serving[2:], cwd=tmp_path) as server:
        assert run(*calling[1:], "--url", server.ready().address).stdout.startswith(answer)
