"""`inferlane.worker_group`: Python models in one process, passing tensors without a copy."""

import json
import os
import signal

import numpy as np
import pytest

from tests.support.clients import Stream, floats, infer, infer_later
from tests.support.metrics import wait_for_pending
from tests.support.models import DECOUPLED, X_TO_Y, inp, out, parameter, step
from tests.support.server import eventually

GROUP = parameter("inferlane.worker_group", "together")
AT = out("AT", "UINT64", [3])

IN_PLACE = """
class TritonPythonModel:
    def execute(self, requests):
        [request] = requests
        x = get(request, "X")
        x += 1
        return [reply(Y=x, AT=np.array([os.getpid(), x.ctypes.data, 0], np.uint64))]
"""
TWICE = """
class TritonPythonModel:
    def execute(self, requests):
        y = get(requests[0], "X") + 0
        return [reply(Y=y, Z=y[1:])]
"""
CALLER = """
class TritonPythonModel:
    def execute(self, requests):
        x = get(requests[0], "X")
        call = pb_utils.InferenceRequest(
            model_name="first", inputs=[pb_utils.Tensor("X", x)], requested_output_names=[]
        )
        y, at = (t.as_numpy() for t in call.exec().output_tensors())
        at[2] = y.ctypes.data
        return [reply(Y=x + y, AT=at)]
"""
STREAMER = """
class TritonPythonModel:
    def execute(self, requests):
        sender = requests[0].get_response_sender()
        for index in range(100):
            sender.send(reply(Y=get(requests[0], "X") + index))
        sender.send(flags=FINAL)
"""
# Counts the arrays that it has returned and that something still holds.
WATCHED = """
import weakref

class TritonPythonModel:
    returned = []

    def execute(self, requests):
        y = get(requests[0], "X") + 0
        alive = sum(reference() is not None for reference in self.returned)
        if y.size:
            self.returned.append(weakref.ref(y))
        return [reply(Y=y, ALIVE=np.array([alive]))]
"""
PICKY = """
class TritonPythonModel:
    def execute(self, requests):
        x = get(requests[0], "X")
        if x[0] == 1:
            raise ValueError("one")
        print("holding")
        while x[0] == 2 and not requests[0].is_cancelled():
            time.sleep(0.005)
        return [reply(Y=x + 0)]
"""
IMPORTER = """
import importlib.util, pickle
import helper
import package.inner
from package import inner
from . import helper as relative

sys.path.insert(0, str(HERE / "vendor"))
import vendored

by_name = [sys.modules[name] for name in ("helper", "package.inner")]
calls = 0

class TritonPythonModel:
    def initialize(self, args):
        self.unpickled = pickle.loads(b"chelper\\nThing\\n.")

    def execute(self, requests):
        global calls
        calls += 1
        import late, model, json as installed
        seen = {
            "names": [m.NAME for m in (helper, relative, package.inner, inner, vendored, late)]
            + [self.unpickled.NAME, importlib.import_module("dynamic").NAME, inner.helper.NAME]
            + [module.NAME for module in by_name],
            "found": importlib.util.find_spec("late").origin == late.__file__,
            "calls": model.calls,
            "installed": hasattr(installed, "dumps"),
        }

        def on_own_thread():
            seen["folder"] = pb_utils.get_model_dir()
            print("printed by", helper.NAME)

        thread = threading.Thread(target=on_own_thread)
        thread.start()
        thread.join()
        return [reply(SEEN=np.array([json.dumps(seen)], object))]
"""


def build(repository):
    for name in ("first", "second", "third"):
        repository.add(name, IN_PLACE, X_TO_Y + AT + GROUP)
    repository.add("outsider", IN_PLACE, X_TO_Y + AT)
    repository.add("twice", TWICE, X_TO_Y + out("Z") + GROUP)
    repository.add("caller", CALLER, X_TO_Y + AT + GROUP)
    repository.add("streamer", STREAMER, X_TO_Y + DECOUPLED + GROUP)
    repository.add("watched", WATCHED, X_TO_Y + out("ALIVE", "INT64") + GROUP)
    repository.add("picky", PICKY, X_TO_Y + GROUP)
    for name in ("left", "right"):
        named = f"NAME = {name!r}\n"
        files = dict.fromkeys(["late.py", "../dynamic.py", "vendor/vendored.py", "json.py"], named)
        files["helper.py"] = f"{named}class Thing:\n    {named}"
        files["package/inner.py"] = f"import helper\n{named}"
        repository.add(name, IMPORTER, out("SEEN", "BYTES") + GROUP, files=files)

    def pair(name, one, two):
        steps = step(one, {"X": "X"}, {"Y": "t"}), step(two, {"X": "t"}, {"Y": "Y"})
        repository.add_ensemble(name, X_TO_Y, *steps)

    for name, middle in (("chain", "second"), ("detour", "outsider")):
        repository.add_ensemble(
            name,
            X_TO_Y + "".join(out(f"AT{n}", "UINT64", [3]) for n in range(3)),
            step("first", {"X": "X"}, {"Y": "a", "AT": "AT0"}),
            step(middle, {"X": "a"}, {"Y": "b", "AT": "AT1"}),
            step("third", {"X": "b"}, {"Y": "Y", "AT": "AT2"}),
        )
    for name, source, outputs, right in (
        ("fan_out", "first", {"Y": "a"}, "a"),
        ("overlapping", "twice", {"Y": "a", "Z": "b"}, "b"),
    ):
        repository.add_ensemble(
            name,
            inp("X") + out("Y") + out("Z"),
            step(source, {"X": "X"}, outputs),
            step("second", {"X": "a"}, {"Y": "Y"}),
            step("third", {"X": right}, {"Y": "Z"}),
        )
    pair("streaming", "streamer", "first")
    pair("watching", "watched", "picky")


@pytest.mark.parametrize("size", [4, 100_000])
def test_the_steps_of_a_grouped_ensemble_see_the_same_memory(client, size):
    answer = infer(client, "chain", {"X": np.zeros(size, np.float32)})
    assert (answer["Y"] == 3).all()
    assert answer["AT0"].tolist() == answer["AT1"].tolist() == answer["AT2"].tolist()


def test_a_step_outside_the_group_gets_a_copy(client):
    answer = infer(client, "detour", {"X": floats(0)})
    assert answer["Y"].tolist() == [3]
    assert answer["AT0"][0] == answer["AT2"][0] != answer["AT1"][0]


@pytest.mark.parametrize(("model", "added"), [("fan_out", 2), ("overlapping", 1)])
def test_a_tensor_with_two_readers_is_safe_from_their_writes(client, model, added):
    answer = infer(client, model, {"X": floats(0, 0, 0)})
    assert {*answer["Y"], *answer["Z"]} == {added}


def test_a_bls_result_arrives_in_place_and_the_callers_input_is_safe(client):
    answer = infer(client, "caller", {"X": floats(10)})
    assert answer["Y"].tolist() == [21]
    assert answer["AT"][1] == answer["AT"][2]


def test_a_decoupled_step_hands_on_each_response(client):
    with Stream(client) as stream:
        stream.send("streaming", {"X": floats(0)})
        assert [response["Y"].item() for response in stream.collect()] == list(range(1, 101))


def test_each_model_keeps_its_own_modules_and_its_label(server, client):
    for calls, name in [(1, "left"), (1, "right"), (2, "left")]:
        assert json.loads(infer(client, name, {})["SEEN"][0]) == {
            "names": [name] * 11,
            "found": True,
            "calls": calls,
            "installed": True,
            "folder": str(server.repository.path / name / "1"),
        }
        server.wait_for_log(rf"\[{name}\] printed by {name}$")


def alive(client):
    return infer(client, "watched", {"X": floats()})["ALIVE"].item()


def test_tensors_are_freed_on_success_error_and_cancellation(server, client):
    assert infer(client, "watching", {"X": floats(0)})["Y"].tolist() == [0]
    assert "one" in str(infer_later(client, "watching", {"X": floats(1)}).exception(60))
    eventually(lambda: alive(client) == 0)
    held = [infer_later(client, "watching", {"X": floats(2)}) for _ in range(3)]
    eventually(lambda: alive(client) == 3)
    for future in held:
        future.call.cancel()
    eventually(lambda: alive(client) == 0)


def test_when_the_worker_dies_its_tensors_are_lost_and_every_model_returns(server, client):
    worker = int(infer(client, "first", {"X": floats(0)})["AT"][0])
    held = [infer_later(client, "watching", {"X": floats(2)}) for _ in range(2)]
    eventually(lambda: alive(client) == 2)
    wait_for_pending(server, "picky", 1)  # so the other runs, and waits behind no earlier batch
    os.kill(worker, signal.SIGKILL)
    errors = sorted(str(future.exception(60)) for future in held)
    assert "was killed by SIGKILL" in errors[0]
    assert "was lost with the worker that held it" in errors[1]
    answer = infer(client, "chain", {"X": floats(0)})
    assert answer["Y"].tolist() == [3]
    assert answer["AT0"][0] == answer["AT2"][0] != worker
