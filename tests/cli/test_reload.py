"""`inferlane serve --reload`."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from inferlane.core.spec import ModelSpec
from inferlane.server.pool.launch.imports import heavy_imports
from inferlane_client import RemoteModel
from tests.support.commands import run
from tests.support.gates import is_gone
from tests.support.models import PRELUDE, X_TO_Y, step
from tests.support.server import PATIENCE, Server, eventually
from tests.worker.runtimes.hosted.scripts import script

# No poll comes in a test's time, so it is the watcher that finds each change.
FLAGS = ["--reload", "--repository-poll-secs=1000"]
SPARE = "a spare worker has imported "


def answering(value, head=""):
    return f"""{head}
class TritonPythonModel:
    def execute(self, requests):
        return [reply(Y=np.array([{value}], np.float32)) for request in requests]
"""


def save(folder, code):
    (folder / "model.py").write_text(PRELUDE + code)


def save_whole(file, text):
    """Written in place it is empty for a moment, and the watcher may load that."""
    (hidden := file.with_name(f".{file.name}")).write_text(text)
    hidden.replace(file)


def connect(server, name):
    return RemoteModel(f"grpc://{server.address}/{name}", timeout=PATIENCE)


def test_edits_good_and_broken_leave_no_gap_in_service(repository, serve):
    folder = repository.add("m", answering(1))
    repository.add_ensemble("e", X_TO_Y, step("m", {"X": "X"}, {"Y": "Y"}))
    server = serve(*FLAGS)
    seen, stop = [], threading.Event()

    def call(model):
        while not stop.wait(0.005):
            seen.append(model([0]).item())

    with connect(server, "e") as model, ThreadPoolExecutor() as threads:
        calling = threads.submit(call, model)
        try:
            eventually(lambda: seen)
            save(folder, answering(2))
            eventually(lambda: 2 in seen)
            save(folder, "def (")
            server.wait_for_log("failed to reload, and serves on as it was: SyntaxError")
            (folder.parent / "config.pbtxt").write_text("inputs { }")
            server.wait_for_log(r"serves on as it was: \S+config.pbtxt:1: unknown field")
            assert model([0]).item() == 2
            (folder.parent / "config.pbtxt").write_text(X_TO_Y)
            save(folder, answering(3))
            eventually(lambda: 3 in seen)
        finally:
            stop.set()
        calling.result()
    assert seen == sorted(seen)


def test_models_that_are_broken_at_first_added_or_removed(repository, serve):
    folder = repository.add("m", "1 / 0")
    server = serve(*FLAGS)
    client = server.client()
    save(folder, answering(1))
    repository.add("later")
    eventually(lambda: client.is_server_ready() and client.is_model_ready("later"))
    shutil.rmtree(folder.parent)
    eventually(lambda: not client.is_model_ready("m"))


def test_a_save_during_a_load_is_not_lost(repository, serve):
    folder = repository.add("m", answering(1))
    server = serve(*FLAGS)
    save(folder, answering(2, "print('slow'); wait_for_file('.go')"))
    server.wait_for_log(r"\[m\] slow")
    save(folder, answering(3))
    repository.add("marker")  # once this is served, the poller has seen the save
    server.wait_for_log(r"\[marker\] loaded")
    repository.touch("m", ".go")
    with connect(server, "m") as model:
        eventually(lambda: model([0]).item() == 3)


def test_a_spare_has_the_imports_done_unless_the_model_must_go_first(repository, serve):
    def code(number, head=""):
        value = f"{number} + was_imported"
        return answering(
            value, f"{head}\nwas_imported = 'psutil' in dict(sys.modules)\nimport psutil"
        )

    folder = repository.add("m", code(10))
    server = serve(*FLAGS)
    edits = (code(20), code(30), code(40, "os.environ['A'] = 'b'"))
    with connect(server, "m") as model:
        answers = [model([0]).item()]
        for count, edit in enumerate(edits, start=1):
            server.wait_for_log(SPARE + "psutil", count)
            save_whole(folder / "model.py", PRELUDE + edit)
            server.wait_for_log(r"\[m\] loaded", count + 1)
            answers.append(model([0]).item())
    assert answers == [10, 21, 31, 40]
    eventually(lambda: len(server.workers()) == 1, "the needless spare to end")


def test_spares_are_few_and_end_with_the_server(repository, serve):
    for number in range(6):
        repository.add(f"m{number}", answering(1, "import psutil"))
    server = serve(*FLAGS)
    server.wait_for_log(SPARE, 4)
    eventually(lambda: len(server.workers()) == 6 + 4)
    workers = psutil.Process(server.process.pid).children()
    assert server.stop() == 0
    assert all(map(is_gone, workers))


def test_a_lone_script_and_the_module_beside_it(tmp_path):
    api = "class Api(ls.LitAPI):\n    def predict(self, x): return {'n': helper.N}"
    (tmp_path / "api.py").write_text(script("import helper\n" + api))
    (tmp_path / "helper.py").write_text("N = 1")
    with Server("api.py", *FLAGS, cwd=tmp_path) as server, connect(server.ready(), "api") as model:
        assert model(x=0).item() == 1
        server.wait_for_log(SPARE + ".*litserve")
        save_whole(tmp_path / "helper.py", "N = 2")
        eventually(lambda: model(x=0).item() == 2)


def test_another_control_mode_is_refused(repository):
    refusal = run("serve", repository.path, "--reload", "--model-control-mode=explicit", status=2)
    assert "leave out --model-control-mode" in refusal.stderr


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import os, numpy, torch.nn\nfrom a import B", ["torch.nn", "a:B"]),
        ("def f():\n    import late\nimport early", ["early", "late"]),
        ("from helper import f\nfrom . import helper", ["helped"]),
        ("import a\nos.environ['HF_HOME'] = 'x'\nimport b", ["a"]),
        ("def f():\n    import a\nsys.path.insert(0, 'vendored')", []),
        ("import a\nimport prepares\nimport b", ["a"]),
        ("import (", None),
    ],
)
def test_which_imports_are_done_ahead(tmp_path, source, expected):
    (tmp_path / "model.py").write_text(source)
    (tmp_path / "helper.py").write_text("import helped, model")
    (tmp_path / "prepares.py").write_text("os.environ.setdefault('A', 'b')")
    spec = ModelSpec("m", "1", "python", "python", tmp_path, tmp_path / "model.py")
    assert heavy_imports(spec) == expected
