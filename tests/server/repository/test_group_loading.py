"""The members of a worker group load side by side, and may wait for or kill each other."""

import asyncio
from types import SimpleNamespace

import pytest
from tritonclient.utils import InferenceServerException

from inferlane.core.errors import LoadError
from inferlane.server.repository.lifecycle import retries
from tests.support.clients import floats, infer
from tests.support.models import ADD_ONE, X_TO_Y, parameter

pytestmark = pytest.mark.slow

CONFIG = X_TO_Y + parameter("inferlane.worker_group", "together")
EXPLICIT = "--model-control-mode=explicit"

# It lets the others in by asking about them, and its first worker never sees it loaded.
BYSTANDER = f"""{ADD_ONE}
    def initialize(self, args):
        (HERE / "began").touch()
        while not (HERE.parent.parent / "killer/1/struck").exists():
            pb_utils.is_model_ready("killer")
            time.sleep(0.005)
"""
KILL = """
def kill():
    while not all((HERE.parent.parent / name / "1/began").exists() for name in {bystanders}):
        pb_utils.is_model_ready("killer")
        time.sleep(0.005)
    print("striking")
    (HERE / "struck").touch()
    os._exit(3)
"""
KILLERS = {
    "import": "kill()",
    "initialize": f"{ADD_ONE}\n    def initialize(self, args):\n        kill()",
    "warm_up": "class TritonPythonModel:\n    def execute(self, requests):\n        kill()",
}
WARM_UP = """model_warmup {
  name: "zeros"
  inputs { key: "X" value { data_type: TYPE_FP32 dims: [1] zero_data: true } }
}
"""
WAITER = """
import pickle

def call():
    inputs = [pb_utils.Tensor("X", np.ones(1, np.float32))]
    return pb_utils.InferenceRequest(model_name="late", inputs=inputs, requested_output_names=[])

class TritonPythonModel:
    {kind} initialize(self, args):
        before = pickle.loads(b"chelper\\nNAME\\n.")
        print("waiting")
        {wait}
        self.names = [before, pickle.loads(b"chelper\\nNAME\\n.")]

    def execute(self, requests):
        return [reply(Y=np.array(self.names, np.float32))]
"""
LATE = """
import pickle

class TritonPythonModel:
    def initialize(self, args):
        self.name = pickle.loads(b"chelper\\nNAME\\n.")

    def execute(self, requests):
        return [reply(Y=np.array([self.name], np.float32))]
"""


@pytest.mark.parametrize("stage", KILLERS)
def test_a_model_that_kills_the_worker_as_it_loads_fails_alone(serve, repository, stage):
    bystanders = ["a", "b", "z"]
    for name in bystanders:
        repository.add(name, BYSTANDER, CONFIG + "instance_group { count: 2 }")
    repository.add("killer", KILL.format(bystanders=bystanders) + KILLERS[stage], CONFIG + WARM_UP)
    server = serve("--exit-on-error=false")
    client = server.client()
    for name in bystanders:
        assert infer(client, name, {"X": floats(1)})["Y"].tolist() == [2]
    assert not client.is_model_ready("killer")
    server.wait_for_log(r"\[killer\] failed to load: .*exited with status 3")


def test_a_model_that_was_loading_alone_is_not_tried_again(serve, repository):
    repository.add("serving", config=CONFIG)
    repository.add("killer", KILL.format(bystanders=[]) + KILLERS["import"], CONFIG)
    server = serve(EXPLICIT, "--load-model=serving")
    client = server.client()
    with pytest.raises(InferenceServerException, match="exited with status 3"):
        client.load_model("killer")
    assert infer(client, "serving", {"X": floats(1)})["Y"].tolist() == [2]
    server.stop()
    assert server.log.count("striking") == 1


def test_a_turn_runs_out_for_a_model_that_waits_for_the_next(monkeypatch):
    monkeypatch.setattr(retries, "_TURN_SECONDS", (0.01,))
    lane = SimpleNamespace(lost_among_others=True, spec=SimpleNamespace(name="model"))
    lane.close = lambda: asyncio.sleep(0)

    async def scenario():
        line, both = retries.Retries(), asyncio.Barrier(2)

        def start():
            failures = [LoadError("the worker ended")]

            async def load(lanes):
                if failures:
                    raise failures.pop()
                return await both.wait()

            return line.run(lambda: [lane], load)

        return await asyncio.wait_for(asyncio.gather(start(), start()), 60)

    assert sorted(asyncio.run(scenario())) == [0, 1]


@pytest.mark.parametrize(
    ("kind", "wait"),
    [
        ("def", "pb_utils.load_model('late')"),
        ("def", "while not pb_utils.is_model_ready('late'): time.sleep(0.005)"),
        ("def", "while call().exec().has_error(): time.sleep(0.005)"),
        ("async def", "while (await call().async_exec()).has_error(): time.sleep(0.005)"),
    ],
    ids=["load_model", "is_model_ready", "exec", "async_exec"],
)
def test_initialize_may_wait_for_another_member(serve, repository, kind, wait):
    code = WAITER.format(kind=kind, wait=wait)
    repository.add("waiter", code, CONFIG, files={"helper.py": "NAME = 1"})
    repository.add("late", LATE, CONFIG, files={"helper.py": "NAME = 2"})
    server = serve(EXPLICIT, "--load-model=waiter", wait=False)
    server.wait_for_log(r"\[waiter\] waiting")
    if "load_model" not in wait:
        server.client().load_model("late", client_timeout=60)
    client = server.ready().client()
    assert infer(client, "waiter", {"X": floats(0)})["Y"].tolist() == [1, 1]
    assert infer(client, "late", {"X": floats(0)})["Y"].tolist() == [2]
