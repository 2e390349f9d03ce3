"""The same model in every runtime: Y is -X. X starts with a tag, by which a test can hold it."""

import contextlib
import itertools
import re

import onnx
import psutil
from onnx import TensorProto, helper

from tests.support.gates import wait_for_line
from tests.support.metrics import metric
from tests.support.models import X_TO_Y, step
from tests.support.server import eventually, label_of
from tests.worker.runtimes.hosted.scripts import add_script, script

GATED = ("python", "torch", "litapi", "kserve")
RUNTIMES = (*GATED, "onnx")
ROUTES = ("direct", "ensemble", "bls")

_GATE = """
import sys, time
from pathlib import Path

def gate(x, is_cancelled=lambda: False):
    here, tag, told = Path(__file__).parent, abs(int(x[0])), False
    sys.stdout.write(f"{here.parent.name} ran {tag}.\\n")
    while (here / f"hold-{tag}").exists():
        if not told and (told := is_cancelled()):
            sys.stdout.write(f"{here.parent.name} saw {tag} cancelled.\\n")
        time.sleep(0.005)
"""
_PYTHON = """
class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request, get(request, "X")) for request in requests]

    def answer(self, request, x):
        gate(x, request.is_cancelled)
        return reply(Y=np.negative(x, out=x))

    def finalize(self):
        print("finalized.")
"""
_CALLER = """
class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        callee = json.loads(request.parameters())["callee"].strip()
        return pb_utils.InferenceRequest(
            model_name=callee, inputs=request.inputs(), requested_output_names=["Y"]
        ).exec()
"""
_TORCH = """
import torch

class Net(torch.nn.Module):
    kept = []

    def forward(self, X):
        gate(X)
        assert all(torch.equal(*pair) for pair in self.kept), "an input that was kept has changed"
        self.kept[:] = [*self.kept[-3:], (X.neg_(), X.clone())]
        return X
"""
_LITAPI = """
class Api(ls.LitAPI):
    def predict(self, request):
        gate(request["X"])
        return {"Y": [-value for value in request["X"]]}
"""
_KSERVE = """
import kserve

class Negator(kserve.Model):
    def predict(self, payload, headers=None):
        gate(payload["instances"])
        return {"Y": [-value for value in payload["instances"]]}

if __name__ == "__main__":
    kserve.ModelServer().start([Negator("kserve")])
"""

_tags = itertools.count(1)


def build(repository, runtimes=RUNTIMES):
    """Each of them, and the routes to it: between `front` and `back`, or from `caller`."""
    for name in ("python", "front", "back"):
        repository.add(name, _GATE + _PYTHON)
    repository.add("caller", _CALLER)
    if "torch" in runtimes:
        add_script(repository, "torch", _GATE + _TORCH, f'backend: "pytorch" {X_TO_Y}', "model.py")
    if "litapi" in runtimes:
        add_script(repository, "litapi", script(_GATE + _LITAPI), X_TO_Y)
    if "kserve" in runtimes:
        add_script(repository, "kserve", _GATE + _KSERVE, X_TO_Y)
    if "onnx" in runtimes:
        x, y = ([helper.make_tensor_value_info(n, TensorProto.FLOAT, ["n"])] for n in "XY")
        graph = helper.make_graph([helper.make_node("Neg", "X", "Y")], "negate", x, y)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
        (folder := repository.path / "onnx" / "1").mkdir(parents=True)
        onnx.save(model, folder / "model.onnx")
    for name in runtimes:
        members = zip(("front", name, "back"), "XAB", "ABY", strict=True)
        steps = (step(member, {"X": x}, {"Y": y}) for member, x, y in members)
        repository.add_ensemble(f"around_{name}", X_TO_Y, *steps)


class Errand:
    """What to send for `model` to be reached by a route, and what must come back."""

    def __init__(self, server, model, route="direct", size=2):
        self.tag = next(_tags)
        self.model = {"direct": model, "ensemble": f"around_{model}", "bls": "caller"}[route]
        self.parameters = {"callee": f"{model:10}"} if route == "bls" else {}
        self.x = [float(self.tag + index) for index in range(size)]
        self.y = [-value for value in self.x]
        self._server, self._target = server, model
        self._hold = server.repository.path / model / "1" / f"hold-{self.tag}"

    def hold(self):
        self._hold.touch()
        return self

    def release(self):
        self._hold.unlink()

    def wait_until_running(self):
        wait_for_line(self._server, f"{self._target} ran {self.tag}.")

    def wait_until_seen_cancelled(self):
        wait_for_line(self._server, f"{self._target} saw {self.tag} cancelled.")

    def ran_in(self):
        return re.findall(rf"(\w+) ran {self.tag}\.", self._server.log)


def worker_of(server, model):
    found = []
    for worker in server.workers():
        with contextlib.suppress(psutil.NoSuchProcess):  # another's, which is on its way out
            found += [worker] if label_of(worker) == model else []
    [worker] = found
    return worker


def wait_until_it_has(server, model, count):
    """Requests of the usual size, running or waiting."""
    size = 8 + (len("callee") + 10 if model == "caller" else 0)  # parameters count too
    eventually(
        lambda: metric(server, "inferlane_queued_bytes", model=model) == size * count,
        f"{model} to have {count} requests",
    )
