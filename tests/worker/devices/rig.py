"""Builds and serves the same models on the simulated device or on CUDA."""

import importlib
import json
import os
import sys
from pathlib import Path

import numpy as np
import onnx.parser
import pytest

from tests.support.clients import infer
from tests.support.models import Repository, inp, out, parameter, step
from tests.support.server import COMMAND, Server

KINDS = ["simulated", pytest.param("cuda", marks=pytest.mark.gpu)]

ROOT = Path(__file__).parents[3]
BATCHED = "max_batch_size: 8\n" + inp("X") + out("Y")
IN_GPU_WORKER = parameter("inferlane.worker_group", "gpu")
ON_DEVICE = IN_GPU_WORKER + parameter("FORCE_CPU_ONLY_INPUT_TENSORS", "no")

_REPORT = """
class TritonPythonModel:
    def execute(self, requests):
        text = json.dumps({**kernels.report(), "pid": os.getpid()})
        return [reply(REPORT=np.array([text], object)) for _ in requests]
"""


def kernels_for(kind):
    if kind == "cuda":
        import torch

        assert torch.cuda.is_available(), "the gpu tests need a CUDA device"
    return importlib.import_module(f"tests.worker.devices.kernels_{kind}")


def on_gpu(count=1, gpus=(0,)):
    return f"instance_group {{ kind: KIND_GPU count: {count} gpus: {list(gpus)} }}\n"


def rows(first, count=1, width=4):
    return np.arange(first, first + count * width, dtype=np.float32).reshape(count, width)


class Rig:
    def __init__(self, kind, path):
        self.kind = kind
        self.repository = Repository(path)
        self._kernels = kernels_for(kind)
        self.add_python("report", _REPORT, out("REPORT", "BYTES", [1]) + IN_GPU_WORKER)

    def add_module(self, name, amount, *, in_place=False, config="", instances=None):
        """A model of the pytorch backend: Y = X + amount."""
        folder = self.repository.path / name / "1"
        folder.mkdir(parents=True)
        self._kernels.save_module(folder / "model.pt", amount, in_place)
        config = 'backend: "pytorch"\n' + BATCHED + (instances or on_gpu()) + config
        (folder.parent / "config.pbtxt").write_text(config)

    def add_onnx(self, name):
        """Y = X + 5, and X as it came."""
        outputs = "float[n, m] Y, float[n, m] X"
        graph = f"add (float[n, m] X) => ({outputs}) <float five = {{5}}> {{ Y = Add(X, five) }}"
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> {graph}')
        folder = self.repository.path / name / "1"
        folder.mkdir(parents=True)
        onnx.save(model, folder / "model.onnx")
        config = BATCHED + out("X") + "dynamic_batching {}" + on_gpu(2)
        (folder.parent / "config.pbtxt").write_text(config)

    def add_python(self, name, code, config):
        """Its code can use `kernels`, and `on_device(request)` for its input X."""
        prelude = (
            f"from tests.worker.devices import kernels_{self.kind} as kernels\n"
            "def on_device(request):\n"
            "    tensor = pb_utils.get_input_tensor_by_name(request, 'X')\n"
            "    assert not tensor.is_cpu()\n"
            "    return kernels.from_capsule(tensor.to_dlpack())\n"
        )
        self.repository.add(name, prelude + code, config + on_gpu())

    def add_chain(self, name, *models):
        tensors = ["X", *(f"t{index}" for index in range(1, len(models))), "Y"]
        steps = [step(m, {"X": tensors[i]}, {"Y": tensors[i + 1]}) for i, m in enumerate(models)]
        self.repository.add_ensemble(name, BATCHED, *steps)

    def serve(self, *flags, **simulation):
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        env = {"PYTHONPATH": path, "SIMULATION": json.dumps(simulation)}
        simulated = (sys.executable, "-m", "tests.worker.devices.simulated_server")
        command = simulated if self.kind == "simulated" else COMMAND
        return Server(self.repository.path, *flags, command=command, env=env)


def report(client):
    return json.loads(infer(client, "report", {})["REPORT"][0])
