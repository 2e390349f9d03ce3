"""A model that hangs while it loads or unloads has a deadline, and holds nobody up."""

import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from inferlane.server.pool.launch.cpus import available_cpus
from inferlane.server.pool.supervisor import restart_timeout
from tests.server.repository.giving_up import give_up_on_load
from tests.support.clients import floats, infer
from tests.support.control import (
    CONSTANT_CONFIG,
    EXPLICIT,
    PASS_ON,
    answer,
    constant,
    pid,
    states,
    write,
)
from tests.support.gates import failure, is_gone, unique
from tests.support.metrics import enqueue
from tests.support.models import X_TO_Y, parameter, step
from tests.support.server import eventually

FLAGS = (EXPLICIT, "--finalize-timeout-secs=0.3")

HANG = """
def hang():
    print(f"hanging in {os.getpid()}")
    time.sleep(3600)
"""
HANGS = {
    "reading the model's file": HANG + "hang()\n" + constant(1),
    "auto-complete": HANG + constant(1) + "    def auto_complete_config(config):\n        hang()\n",
    "initialize": HANG + constant(1) + "    def initialize(self, args):\n        hang()\n",
    "the warm-up": HANG + constant(1) + "    def execute(self, requests):\n        hang()\n",
}
INITIALIZE = HANGS["initialize"]
WARMUP = (
    'model_warmup { inputs { key: "X" value { data_type: TYPE_FP32 dims: 1 zero_data: true } } }'
)
# After a crash, its next `initialize` hangs, and the one after that works.
HANGS_ONCE = """
class TritonPythonModel:
    def initialize(self, args):
        if (HERE / ".hang").exists():
            (HERE / ".hang").unlink()
            time.sleep(3600)

    def execute(self, requests):
        if get(requests[0], "X")[0] < 0:
            (HERE / ".hang").touch()
            os._exit(1)
        return [reply(Y=np.float32([1]))]
"""
DOWNLOADS = """
    def initialize(self, args):
        (HERE / "weights.bin").write_text(str(os.getpid()))
        (HERE / "remote_code.py").write_text("LAYERS = 2")
        print("downloading")
        wait_for_file(".done")
"""


def build(repository):
    repository.add("other")


@pytest.fixture
def threads():
    with ThreadPoolExecutor(64) as pool:
        yield pool


def hung_worker(server, name):
    return psutil.Process(int(server.wait_for_log(rf"\[{name}\] hanging in (\d+)")[1]))


def begin_hanging(server, threads, name):
    """The load's future, and its worker."""
    write(server.repository, name, INITIALIZE)
    return threads.submit(server.client().load_model, name), hung_worker(server, name)


@pytest.mark.parametrize("where", HANGS)
def test_each_step_of_a_load_has_a_deadline(server, client, where):
    name = unique("slow")
    config = CONSTANT_CONFIG + WARMUP + parameter("inferlane.load_timeout_secs", 2)
    write(server.repository, name, HANGS[where], config)
    message = failure(client.load_model, name)[1]
    assert f"{where} did not finish in 2 s" in message
    assert "inferlane.load_timeout_secs" in message
    server.wait_for_log(rf"\[{name}\].*model.py.* in hang")
    assert not psutil.pid_exists(int(server.wait_for_log(rf"\[{name}\] hanging in (\d+)")[1]))


def test_the_flag_bounds_the_start_of_a_script_too(serve, repository):
    repository.add("good")
    script = repository.path / "script/1/model.py"
    script.parent.mkdir(parents=True)
    script.write_text("import time\ntime.sleep(3600)\nimport litserve\n")
    client = serve("--load-timeout-secs=2", "--exit-on-error=false").client()
    assert "did not finish in 2 s (--load-timeout-secs" in states(client, "script")["1"][1]
    assert answer(client, "good") == 2


def test_an_unload_cancels_a_load(server, client, threads):
    load, worker = begin_hanging(server, threads, "unloaded")
    client.unload_model("unloaded")
    status, message = failure(load.result)
    assert (status, "it was unloaded meanwhile" in message) == ("UNAVAILABLE", True)
    assert states(client, "unloaded") == {"": ("UNAVAILABLE", "unloaded")}
    eventually(lambda: is_gone(worker))


@pytest.mark.parametrize("through", ["itself", "an ensemble"])
def test_a_load_of_mended_files_cancels_it_and_answers_both_callers(
    server, client, threads, through
):
    load, worker = begin_hanging(server, threads, name := unique("mended"))
    write(server.repository, name, constant(2))
    server.repository.add_ensemble(f"of_{name}", X_TO_Y, step(name, *PASS_ON))
    client.load_model(name if through == "itself" else f"of_{name}")
    assert (load.exception(), answer(client, name)) == (None, 2)
    eventually(lambda: is_gone(worker))


def test_so_does_a_load_with_another_config(server, client, threads):
    write(server.repository, "overridden", INITIALIZE, files={"other.py": constant(3)})
    load = threads.submit(server.client().load_model, "overridden")
    hung_worker(server, "overridden")
    config = json.dumps({"backend": "python", "default_model_filename": "other.py"})
    client.load_model("overridden", config=config)
    assert (load.exception(), client.is_model_ready("overridden")) == (None, True)


def test_a_model_serves_on_while_its_reload_hangs_and_is_replaced(server, client, threads):
    write(server.repository, "serving", constant(4))
    client.load_model("serving")
    load, _ = begin_hanging(server, threads, "serving")
    assert answer(client, "serving") == 4
    write(server.repository, "serving", constant(5))
    client.load_model("serving")
    assert (load.exception(), answer(client, "serving")) == (None, 5)


@pytest.mark.slow
def test_hung_models_do_not_keep_the_turns_to_load(server, client, threads):
    names = [unique("crowd") for _ in range(max(4, available_cpus()))]
    for name in names:
        begin_hanging(server, threads, name)
    client.load_model("other")
    assert answer(client, "other") == 2
    for name in names:
        client.unload_model(name)


def test_a_finalize_that_hangs_is_killed(server, client):
    write(server.repository, "last", HANG + constant(1) + "        hang()\n")
    client.load_model("last")
    worker = psutil.Process(pid(client, "last"))
    client.unload_model("last")
    server.wait_for_log(r"\[last\] finalize failed: it did not finish in 0.3 s")
    eventually(lambda: is_gone(worker))


def test_a_poll_cancels_loads_that_hang_from_the_start(serve, repository, tmp_path):
    for name in ("mended", "deleted"):
        write(repository, name, INITIALIZE)
    server = serve("--model-control-mode=poll", "--repository-poll-secs=0.05", wait=False)
    workers = [hung_worker(server, name) for name in ("mended", "deleted")]
    write(repository, "mended", constant(2))
    # In one step, since a folder that is half deleted fails to load and so ends the server.
    (repository.path / "deleted").rename(tmp_path / "deleted")
    client = server.ready().client()
    assert (client.is_server_ready(), answer(client, "mended")) == (True, 2)
    eventually(lambda: all(map(is_gone, workers)))


def test_a_poll_does_not_cancel_a_load_that_downloads_into_its_folder(serve, repository):
    write(repository, "downloads", constant(1) + DOWNLOADS)
    server = serve("--model-control-mode=poll", "--repository-poll-secs=0.05", wait=False)
    server.wait_for_log("downloading")
    write(repository, "later", constant(2))
    server.wait_for_log(r"\[later\] loaded")  # by a poll that saw the weights too
    repository.touch("downloads", ".done")
    server.wait_for_log(r"\[downloads\] loaded")
    assert "was cancelled" not in server.log


@pytest.mark.parametrize(
    ("key", "seconds"),
    [("load", 2), pytest.param("execute", 1, marks=pytest.mark.slow)],
)
def test_a_replacement_that_hangs_strands_nobody_and_is_replaced(server, client, key, seconds):
    name, setting = unique("once"), f"inferlane.{key}_timeout_secs"
    write(server.repository, name, HANGS_ONCE, X_TO_Y + parameter(setting, seconds))
    client.load_model(name)
    assert failure(infer, client, name, {"X": floats(-1)})[0] == "INTERNAL"
    status, message = failure(answer, client, name)
    assert (status, setting in message) == ("UNAVAILABLE", True)
    server.wait_for_log(rf"\[{name}\] restarted")
    assert answer(client, name) == 1


def test_each_restart_that_fails_gives_the_next_twice_as_long():
    assert [restart_timeout(2, 4, attempts) for attempts in range(3)] == [20, 40, 80]
    assert restart_timeout(0, 4, 0) == 0


def test_a_retry_does_not_cancel_a_load_that_downloads_into_its_folder(server, client):
    write(server.repository, "retried", constant(1) + DOWNLOADS)
    give_up_on_load(server, "retried", "downloading")
    assert failure(client.load_model, "retried", client_timeout=0.5)[0] == "DEADLINE_EXCEEDED"
    server.repository.touch("retried", ".done")
    server.wait_for_log(r"\[retried\] loaded")
    assert "[retried] its load was cancelled" not in server.log


@pytest.mark.parametrize("action", ["unload_model", "load_model"])
def test_an_unload_or_a_load_cancels_a_restart_that_hangs(server, client, action):
    write(server.repository, name := unique("restart"), HANGS_ONCE, X_TO_Y)
    client.load_model(name)
    failure(infer, client, name, {"X": floats(-1)})
    eventually(lambda: not (server.repository.path / name / "1/.hang").exists())
    waiting = enqueue(server, name, {"X": floats(1)})
    getattr(client, action)(name)
    assert "while it restarted" in failure(waiting.result)[1]
    assert client.is_model_ready(name) == (action == "load_model")


def test_unloading_an_ensemble_with_its_dependents_cancels_their_loads(server, client, threads):
    write(server.repository, "member", INITIALIZE)
    server.repository.add_ensemble("whole", X_TO_Y, step("member", *PASS_ON))
    load = threads.submit(server.client().load_model, "whole")
    worker = hung_worker(server, "member")
    client.unload_model("whole", unload_dependents=True)
    assert "it was unloaded meanwhile" in failure(load.result)[1]
    eventually(lambda: is_gone(worker))
