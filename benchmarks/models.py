"""Writes the model repositories that inferlane and Triton both serve."""

import shutil
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"
LONG_STREAM, SHORT_STREAM, CALLS = 256, 4, 4
# Weights of -1, 0 and 1 keep the arithmetic exact, so that answers can be compared as bytes.
NETWORK = """
import torch

def network(width, depth):
    seed = torch.Generator().manual_seed(0)
    sizes = [256, *[width] * depth, 16]
    weights = [torch.randint(-1, 2, s, generator=seed).float() for s in zip(sizes, sizes[1:])]

    @torch.inference_mode()
    def forward(rows):
        rows = torch.tensor(rows)
        for weight in weights:
            rows = (rows @ weight).clamp(-8, 8)
        return rows.numpy()

    return forward
"""
BATCHED, LOOPED = (1024, 2), (2048, 3)

_HEAD = """
import numpy as np
import triton_python_backend_utils as pb

def x_of(request):
    return request.inputs()[0].as_numpy()

def answer(y):
    return pb.InferenceResponse([pb.Tensor("Y", y)])
"""
_ADD = """
class TritonPythonModel:
    def execute(self, requests):
        return [answer(x_of(request) + 1) for request in requests]
"""
_CALLER = f"""
class TritonPythonModel:
    def execute(self, requests):
        y = x_of(requests[0])
        for _ in range({CALLS}):
            call = pb.InferenceRequest(
                model_name="add", inputs=[pb.Tensor("X", y)], requested_output_names=["Y"]
            )
            y = call.exec().output_tensors()[0].as_numpy().copy()
        return [answer(y)]
"""
_STREAM = """
class TritonPythonModel:
    def execute(self, requests):
        sender, x = requests[0].get_response_sender(), x_of(requests[0])[:1]
        for index in range({responses}):
            sender.send(answer(x + index))
        sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
_NETWORK_MODEL = """
class TritonPythonModel:
    def initialize(self, args):
        torch.set_num_threads(1)
        self.forward = network{size}

    def execute(self, requests):
        return [answer(y) for y in {outputs}]
"""
_HOLDS = """
    def initialize(self, args):
        self.weights = np.ones({}_000_000, np.uint8)
"""
_SMALL_TORCH = """
import torch

class TritonPythonModel:
    def initialize(self, args):
        self.network = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Linear(64, 4))

    @torch.inference_mode()
    def execute(self, requests):
        return [answer(self.network(torch.tensor(x_of(r))).numpy()) for r in requests]
"""
_SMALL_SKLEARN = """
from sklearn.linear_model import LogisticRegression

class TritonPythonModel:
    def initialize(self, args):
        rows = np.random.default_rng(0).random((200, 16))
        self.model = LogisticRegression().fit(rows, rows[:, 0] > 0.5)

    def execute(self, requests):
        return [answer(np.float32(self.model.predict_proba([x_of(r)])[0])) for r in requests]
"""
_TOGETHER = "np.split(self.forward(np.concatenate(list(map(x_of, requests)))), len(requests))"
_ONE_BY_ONE = "map(self.forward, map(x_of, requests))"
_TENSORS = """
input { name: "X" data_type: TYPE_FP32 dims: -1 }
output { name: "Y" data_type: TYPE_FP32 dims: -1 }
"""
_BATCHING = "max_batch_size: 32 dynamic_batching {}\n"
_MERGING = 'parameters { key: "inferlane.merge_requests" value { string_value: "true" } }'
_CALLEES = {"caller": ["add"], "chain": ["add", "add_2", "add_3"]}


def write_workloads(root: Path, only: Collection[str] = ()) -> Path:
    """`only` names the models to keep, with those that they call."""
    for name in ("add", "add_2", "add_3"):
        _write(root / name, _ADD)
    _write(root / "caller", _CALLER)
    for responses in (LONG_STREAM, SHORT_STREAM):
        code = _STREAM.format(responses=responses)
        _write(root / f"stream_{responses}", code, "model_transaction_policy { decoupled: true }")
    for name, size, outputs, config in (
        ("batched", BATCHED, _TOGETHER, _BATCHING),
        ("looped", LOOPED, _ONE_BY_ONE, _BATCHING + _MERGING),
    ):
        _write(root / name, NETWORK + _NETWORK_MODEL.format(size=size, outputs=outputs), config)
    steps = "".join(
        f'step {{ model_name: "{model}" model_version: -1 input_map {{ key: "X" value: "{x}" }} '
        f'output_map {{ key: "Y" value: "{y}" }} }}\n'
        for model, x, y in (("add", "X", "a"), ("add_2", "a", "b"), ("add_3", "b", "Y"))
    )
    (root / "chain/1").mkdir(parents=True)
    config = f'platform: "ensemble"{_TENSORS}ensemble_scheduling {{\n{steps}}}\n'
    (root / "chain/config.pbtxt").write_text(config)
    if only:
        kept = {*only, *(callee for name in only for callee in _CALLEES.get(name, ()))}
        for folder in [each for each in root.iterdir() if each.name not in kept]:
            shutil.rmtree(folder)
    return root


def write_many(root: Path, count: int) -> Path:
    for name in ("add", *(f"add_{number}" for number in range(1, count))):
        _write(root / name, _ADD)
    return root


def write_tenants(root: Path, count: int, megabytes: int) -> Path:
    """Each adds one, and holds weights of its own that it has written to."""
    for number in range(count):
        _write(root / f"tenant_{number}", _ADD + _HOLDS.format(megabytes))
    return root


def write_small(root: Path, count: int) -> Path:
    """Every other one builds a small torch network, and the rest fit a scikit-learn model."""
    for number in range(count):
        _write(root / f"small_{number}", _SMALL_SKLEARN if number % 2 else _SMALL_TORCH)
    return root


def copy_example(root: Path, name: str) -> Path:
    shutil.copytree(EXAMPLES / name, root, ignore=shutil.ignore_patterns("__pycache__"))
    if (export := root / "export.py").exists():
        subprocess.run([sys.executable, "-B", "-Wignore", export], check=True)
    return root


def _write(folder: Path, code: str, config: str = "") -> None:
    (folder / "1").mkdir(parents=True)
    (folder / "1/model.py").write_text(_HEAD + code)
    placed = "instance_group { kind: KIND_CPU }\n"
    (folder / "config.pbtxt").write_text(f'backend: "python"{_TENSORS}{placed}{config}\n')
