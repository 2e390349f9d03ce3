"""The ends of a server under load, and the surroundings that it must not depend on."""

import itertools
import json
import shutil
import signal
import subprocess

import psutil
import pytest

from tests.reliability import zoo
from tests.reliability.ways import WAYS, Sent
from tests.reliability.zoo import ROUTES, RUNTIMES, Errand, wait_until_it_has, worker_of
from tests.support.gates import is_gone, wait_for_line
from tests.support.models import ADD_ONE, PRELUDE
from tests.support.server import COMMAND, eventually
from tests.support.web import Web

pytestmark = pytest.mark.slow


@pytest.fixture
def serve_zoo(serve, repository):
    def start(runtimes, *flags, **options):
        zoo.build(repository, runtimes)
        server = serve(*flags, **options)
        server.repository = repository
        return server

    return start


def begin_stopping(server):
    server.process.send_signal(signal.SIGTERM)
    wait_for_line(server, "stopping; accepted requests finish first")


def test_sigterm_finishes_the_steps_and_calls_that_have_not_begun(serve_zoo):
    server = serve_zoo(RUNTIMES, "--exit-timeout-secs=3600")
    workers = [worker_of(server, name) for name in ("front", "caller")]
    for worker in workers:
        worker.suspend()
    load = [
        Sent(server, way, Errand(server, model, route))
        for model, way, route in itertools.product(RUNTIMES, WAYS, ["ensemble", "bls"])
    ]
    for name in ("front", "caller"):
        wait_until_it_has(server, name, len(load) // 2)
    begin_stopping(server)
    web = Web(server.http_address)
    assert web.get("/v2/health/ready").status != 200
    assert "shutting down" in Sent(server, "infer", Errand(server, "python")).outcome()
    assert "finalized." not in server.log
    for worker in workers:
        worker.resume()
    assert [sent.outcome() for sent in load] == [sent.errand.y for sent in load]
    assert server.wait() == 0
    assert server.log.count("finalized.") == 3
    assert "Traceback" not in server.log


def held_load(server):
    load = [Sent(server, "unary", Errand(server, "python").hold())]
    load[0].errand.wait_until_running()
    routes = [*ROUTES, "ensemble"]
    load += [
        Sent(server, w, Errand(server, "python", r)) for w, r in zip(WAYS, routes, strict=True)
    ]
    wait_until_it_has(server, "python", len(load))
    return load


def test_at_the_exit_timeout_every_client_of_a_hung_model_is_told_to_retry(serve_zoo):
    server = serve_zoo(["python"], "--exit-timeout-secs=2")
    load = held_load(server)
    begin_stopping(server)
    outcomes = [sent.outcome() for sent in load]
    assert all(outcome.startswith("UNAVAILABLE") for outcome in outcomes[:3]), outcomes
    assert all("the server stopped before" in outcome for outcome in outcomes[3:]), outcomes
    assert server.wait() == 0


@pytest.mark.parametrize("last", [signal.SIGTERM, signal.SIGKILL], ids=lambda last: last.name)
def test_an_abrupt_end_leaves_no_client_waiting_and_no_process_or_file(serve_zoo, tmp_path, last):
    (scratch := tmp_path / "scratch").mkdir()
    flags = ["--model-control-mode=explicit", "--load-model=*", "--allow-model-upload=true"]
    server = serve_zoo(["python"], *flags, env={"TMPDIR": str(scratch)})
    tensor = {"data_type": "TYPE_FP32", "dims": [-1]}
    config = {"input": [{"name": "X", **tensor}], "output": [{"name": "Y", **tensor}]}
    files = {"file:1/model.py": (PRELUDE + ADD_ONE).encode()}
    server.client().load_model("uploaded", config=json.dumps(config), files=files)
    assert Sent(server, "unary", Errand(server, "python", "ensemble", 50_000)).is_answered()
    load = held_load(server)
    processes = psutil.Process(server.process.pid).children(recursive=True)
    assert list(scratch.rglob("model.py"))
    if last == signal.SIGTERM:
        begin_stopping(server)
    server.process.send_signal(last)
    assert all(sent.outcome().startswith("UNAVAILABLE") for sent in load)
    eventually(lambda: all(map(is_gone, processes)), "the processes to end")
    assert not list(scratch.iterdir())


# In a namespace of its own: no /dev/shm to speak of, and nowhere to write.
CONFINED = """
set -e
mount -t tmpfs -o size=4k,ro none /dev/shm
mount --bind "$0" "$0"
mount -o remount,bind,ro "$0"
export HOME=$0 TMPDIR=$0
exec "$@"
"""


def test_a_read_only_repository_and_no_dev_shm(serve_zoo, repository):
    confine = ("unshare", "--map-root-user", "--mount", "sh", "-c", CONFINED, str(repository.path))
    if not shutil.which("unshare") or subprocess.run([*confine, "true"]).returncode:
        pytest.skip("this user cannot make a mount namespace")
    server = serve_zoo(RUNTIMES, command=(*confine, *COMMAND))
    for model, route in itertools.product(RUNTIMES, ROUTES):
        assert Sent(server, "unary", Errand(server, model, route, 50_000)).is_answered()
    assert not list(repository.path.rglob("__pycache__"))
    assert server.stop() == 0
