"""Workers that are forked from a process with their imports behave like those started by exec."""

import json

import psutil
import pytest

from tests.support.clients import infer, infer_later
from tests.support.control import EXPLICIT, reason
from tests.support.gates import ONE, failure, is_gone
from tests.support.models import inp, out
from tests.support.server import eventually, label_of
from tests.worker.devices.test_lost_context import build_fake_driver

CONFIG = inp("X") + out("Y", "BYTES")
REPORTER = """
class TritonPythonModel:
    def execute(self, requests):
        if requests[0].request_id() == "die":
            os._exit(7)
        facts = {{"pid": os.getpid(), "value": {value}}}
        return [reply(Y=np.array([json.dumps(facts)], object))]
"""
# It stands in for a package that fork servers import, and records the process that ran it.
PACKAGE = "import os\nIMPORTED_BY = os.getpid()\nMODE = os.environ.get('MODE')\n"


def add(repository, name, imports="import treelite", value="treelite.IMPORTED_BY"):
    repository.add(name, imports + REPORTER.format(value=value), CONFIG)


def facts(server, model, **options):
    return json.loads(infer(server.client(), model, ONE, **options)["Y"][0])


def wait_until_adopted(server, pid):
    """A worker can answer before the process that forked it has exited."""
    eventually(lambda: psutil.Process(pid).ppid() == server.process.pid, "the worker's adoption")


@pytest.fixture
def serve_with(serve, tmp_path):
    def start(*flags, package=""):
        (tmp_path / "treelite.py").write_text(PACKAGE + package)
        return serve(*flags, env={"PYTHONPATH": str(tmp_path)})

    return start


def test_models_share_an_import_and_each_has_a_process_of_its_own(repository, serve_with):
    for name in "ab":
        add(repository, name)
    add(repository, "light", "", "'treelite' in sys.modules")
    server = serve_with()
    a, b = facts(server, "a"), facts(server, "b")
    assert a["value"] == b["value"]
    assert len({a["value"], a["pid"], b["pid"]}) == 3
    wait_until_adopted(server, a["pid"])
    assert label_of(psutil.Process(a["pid"])) == "a"
    assert facts(server, "light")["value"] is False


def test_a_crash_is_reported_and_harms_no_other_worker(repository, serve_with):
    for name in "ab":
        add(repository, name)
    server = serve_with()
    b = facts(server, "b")
    assert "exited with status 7" in failure(facts, server, "a", request_id="die")[1]
    wait_until_adopted(server, facts(server, "a")["pid"])
    assert facts(server, "b") == b


def test_workers_outlive_a_fork_server_and_another_takes_its_place(repository, serve_with):
    for name in "ab":
        add(repository, name)
    server = serve_with("--model-control-mode=on-demand")
    a = facts(server, "a")
    (killed := psutil.Process(a["value"])).kill()
    eventually(lambda: not killed.is_running())
    b = facts(server, "b")
    assert b["value"] not in (a["value"], b["pid"])
    assert facts(server, "a") == a


def test_a_fork_server_that_dies_in_an_import_leaves_the_load_to_exec(repository, serve_with):
    add(repository, "a")
    dying = "import sys\nif sys.argv[-1].startswith('fork server'):\n    os.kill(os.getpid(), 9)"
    a = facts(serve_with(package=dying), "a")
    assert a["value"] == a["pid"]


@pytest.mark.parametrize(
    "obstacle", ["started a thread", pytest.param("initialized CUDA", marks=pytest.mark.external)]
)
def test_an_import_that_is_not_safe_to_fork_after(repository, serve_with, tmp_path, obstacle):
    package = (
        "import threading\nthreading.Thread(target=threading.Event().wait, daemon=True).start()"
    )
    if "CUDA" in obstacle:
        package = f"import ctypes\nctypes.CDLL({build_fake_driver(tmp_path)!r}).use(0, 0)"
    for name in "ab":
        add(repository, name)
    server = serve_with(EXPLICIT, package=package)
    for name in "ab":
        server.client().load_model(name)
        assert (found := facts(server, name))["value"] == found["pid"]
    server.wait_for_log(r"\[b\] loaded")
    assert server.log.count(f"cannot share the import of treelite, since it {obstacle}") == 1


def test_a_package_that_fails_to_import_gives_its_own_error(repository, serve_with):
    add(repository, "a")
    server = serve_with("--exit-on-error=false", package="raise OSError('no libgomp')")
    assert "OSError: no libgomp" in reason(server.client(), "a")


def test_a_model_that_prepares_an_import_makes_it_itself(repository, serve_with):
    add(repository, "other")
    add(repository, "a", "os.environ['MODE'] = 'mine'\nimport treelite", "treelite.MODE")
    assert facts(serve_with(), "a")["value"] == "mine"


@pytest.mark.slow
def test_a_process_that_is_orphaned_during_a_fork_leaves_no_zombie(repository, serve_with):
    start = "subprocess.Popen(['cat'], stdin=subprocess.PIPE, start_new_session=True)"
    add(repository, "parent", f"import subprocess\nchild = {start}", "child.pid")
    add(repository, "slow")
    waits = "import time\nprint('importing')\n"
    waits += "while not os.path.exists(__file__ + '.go'): time.sleep(0.01)"
    server = serve_with("--model-control-mode=on-demand", package=waits)
    orphan = psutil.Process(facts(server, "parent")["value"])
    future = infer_later(server.client(), "slow", ONE)
    server.wait_for_log("importing")
    server.client().unload_model("parent")
    eventually(lambda: orphan.status() == psutil.STATUS_ZOMBIE)
    (repository.path.parent / "treelite.py.go").touch()
    future.result()
    eventually(lambda: not orphan.is_running())


def test_the_flag_turns_it_off(repository, serve_with):
    add(repository, "a")
    server = serve_with("--fork-workers=false")
    assert (a := facts(server, "a"))["value"] == a["pid"]
    assert not server.fork_servers()


def test_workers_draw_different_random_numbers(repository, serve):
    draws = "[random.random(), np.random.rand(), torch.rand(1).item()]"
    for name in "ab":
        add(repository, name, "import random, scipy.stats, torch", draws)
    server = serve()
    assert not set(facts(server, "a")["value"]) & set(facts(server, "b")["value"])


def test_fork_servers_end_with_a_server_that_is_killed(repository, serve_with):
    add(repository, "a")
    server = serve_with("--model-control-mode=on-demand")
    wait_until_adopted(server, facts(server, "a")["pid"])
    children = [*server.fork_servers(), *server.workers()]
    assert len(children) == 3
    server.process.kill()
    eventually(lambda: all(map(is_gone, children)))


@pytest.mark.slow
def test_a_fork_server_ends_once_the_loads_have(repository, serve_with):
    add(repository, "a")
    server = serve_with()
    a = facts(server, "a")
    eventually(lambda: not server.fork_servers())
    assert facts(server, "a") == a
