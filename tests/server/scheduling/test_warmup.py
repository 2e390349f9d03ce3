"""`model_warmup`."""

import os
import signal

import numpy as np
import pytest

from tests.support.clients import floats, infer
from tests.support.models import ADD_ONE, DECOUPLED, X_TO_Y, inp, out

FLAGS = ["--exit-on-error=false"]


def sample(*inputs, name="sample", extra=""):
    entries = "".join(f'inputs {{ key: "{key}" value {{ {value} }} }} ' for key, value in inputs)
    return f'model_warmup {{ name: "{name}" {extra} {entries} }}\n'


ZEROS = ("X", "data_type: TYPE_FP32 dims: 2 zero_data: true")
RECORDING = """
class TritonPythonModel:
    def execute(self, requests):
        batch = [{t.name(): t.as_numpy().tolist() for t in r.inputs()} for r in requests]
        print(f"batch {batch}")
        return [reply(Y=np.array([[os.getpid()]], np.float32)) for _ in requests]
"""
CALLING = """
class TritonPythonModel:
    def execute(self, requests):
        x = requests[0].inputs()
        call = pb_utils.InferenceRequest(model_name=CALLEE, inputs=x, requested_output_names=[])
        return [call.exec()]
"""
STREAMING = """
class TritonPythonModel:
    def execute(self, requests):
        for _ in range(5000):
            requests[0].get_response_sender().send(reply(Y=get(requests[0], "X")))
        (HERE / "go").touch()
        requests[0].get_response_sender().send(flags=FINAL)
"""


def build(repository):
    config = "max_batch_size: 4\n" + X_TO_Y + inp("T", "BYTES", [1], "optional: true")
    config += sample(ZEROS, extra="batch_size: 2 count: 3")
    config += sample(
        ("X", 'data_type: TYPE_FP32 dims: 1 input_data_file: "x"'),
        ("T", "data_type: TYPE_STRING dims: 1 random_data: true"),
        extra="batch_size: 1",
    )
    folder = repository.add("warmed", RECORDING, config + "instance_group { count: 2 }")
    (folder.parent / "warmup").mkdir()
    (folder.parent / "warmup" / "x").write_bytes(np.float32(7).tobytes())
    repository.add("streaming", STREAMING, X_TO_Y + DECOUPLED + sample(ZEROS))
    for name, callee in [("calls_slow", "slow"), ("ping", "pong"), ("pong", "ping")]:
        repository.add(name, f"CALLEE = {callee!r}\n{CALLING}", X_TO_Y + sample(ZEROS))
    repository.add("slow", "wait_for_file('../../streaming/1/go')\n" + ADD_ONE)
    repository.add("failing", "class TritonPythonModel: pass", X_TO_Y + sample(ZEROS))
    repository.add("mismatched", config=inp("X", dims=[3]) + out("Y") + sample(ZEROS))
    missing = ("X", 'data_type: TYPE_FP32 dims: 1 input_data_file: "x"')
    repository.add("no_file", config=X_TO_Y + sample(missing))


def test_each_instance_runs_each_sample(server):
    server.wait_for_log(r"\[warmed\] batch \[\{'T': \[\[b''\]\], 'X': \[\[7.0\]\]\}\]", count=2)
    assert server.log.count("batch [{'X': [[0.0, 0.0]]}, {'X': [[0.0, 0.0]]}]") == 6


def test_a_decoupled_sample_runs_to_its_end(client):
    assert client.is_model_ready("streaming")


def test_a_sample_may_call_a_model_that_loads_later(client):
    assert infer(client, "calls_slow", {"X": floats(1)})["Y"].tolist() == [2]


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ("failing", "failed to run warmup sample 'sample'"),
        ("ping", "failed to run warmup sample 'sample'"),
        ("mismatched", "config.pbtxt:4: warmup 'sample': unexpected shape for input 'X'"),
        ("no_file", "warmup/x: No such file"),
    ],
)
def test_a_sample_that_fails_fails_the_load(client, model, reason):
    index = client.get_model_repository_index().models
    assert reason in next(entry.reason for entry in index if entry.name == model)


def test_a_replacement_worker_is_warmed_too(server, client):
    os.kill(int(infer(client, "warmed", {"X": floats([1])})["Y"].item()), signal.SIGKILL)
    server.wait_for_log("restarted 'warmed")
    server.wait_for_log(r"\[warmed\] batch \[\{'T'", count=3)


def test_the_model_is_not_ready_until_it_is_warm(serve, repository):
    waiting = ADD_ONE.replace("return", "print('warming'); wait_for_file('go'); return")
    repository.add("model", waiting, X_TO_Y + sample(ZEROS))
    server = serve(wait=False)
    server.wait_for_log("warming")
    assert not server.client().is_model_ready("model")
    repository.touch("model", "go")
    assert server.ready().client().is_model_ready("model")
