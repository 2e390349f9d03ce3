"""Writes model repositories for tests."""

import textwrap
from pathlib import Path

PRELUDE = """\
import json, os, sys, threading, time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
HERE = Path(__file__).parent


def get(request, name):
    return pb_utils.get_input_tensor_by_name(request, name).as_numpy()


def reply(**arrays):
    return pb_utils.InferenceResponse([pb_utils.Tensor(k, v) for k, v in arrays.items()])


def wait_for_file(name):
    while not (HERE / name).exists():
        time.sleep(0.005)


"""


def tensor(kind, name, datatype="FP32", dims=(-1,), extra=""):
    datatype = "STRING" if datatype == "BYTES" else datatype
    return f'{kind} {{ name: "{name}" data_type: TYPE_{datatype} dims: {list(dims)} {extra} }}\n'


def inp(name, datatype="FP32", dims=(-1,), extra=""):
    return tensor("input", name, datatype, dims, extra)


def out(name, datatype="FP32", dims=(-1,), extra=""):
    return tensor("output", name, datatype, dims, extra)


def parameter(key, value):
    return f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}\n'


def step(model, inputs, outputs, version=-1):
    """`inputs` and `outputs` map the member's names to the ensemble's."""
    maps = [f'input_map {{ key: "{k}" value: "{v}" }}' for k, v in inputs.items()]
    maps += [f'output_map {{ key: "{k}" value: "{v}" }}' for k, v in outputs.items()]
    return f'step {{ model_name: "{model}" model_version: {version} {" ".join(maps)} }}\n'


X_TO_Y = inp("X") + out("Y")
DECOUPLED = "model_transaction_policy { decoupled: true }\n"
ADD_ONE = """
class TritonPythonModel:
    def execute(self, requests):
        return [reply(Y=get(request, "X") + 1) for request in requests]
"""


class Repository:
    def __init__(self, path):
        self.path = Path(path)
        self.path.mkdir(parents=True, exist_ok=True)

    def add(self, name, code=ADD_ONE, config=X_TO_Y, *, version=1, files=None):
        """Write a Python model, whose code follows PRELUDE. Returns its version folder."""
        folder = self.path / name / str(version)
        folder.mkdir(parents=True)
        (folder / "model.py").write_text(PRELUDE + textwrap.dedent(code))
        if config is not None:
            (folder.parent / "config.pbtxt").write_text('backend: "python"\n' + config)
        for relative, text in (files or {}).items():
            (folder / relative).parent.mkdir(parents=True, exist_ok=True)
            (folder / relative).write_text(textwrap.dedent(text))
        return folder

    def add_ensemble(self, name, config, *steps):
        folder = self.path / name
        folder.mkdir()
        scheduling = "ensemble_scheduling {\n" + "".join(steps) + "}\n"
        (folder / "config.pbtxt").write_text('platform: "ensemble"\n' + config + scheduling)
        return folder

    def touch(self, model, name):
        """Release a model that waits in `wait_for_file`."""
        (self.path / model / "1" / name).touch()
