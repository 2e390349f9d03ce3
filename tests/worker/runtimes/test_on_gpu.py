"""What only a real GPU can show about each model format."""

import warnings

import numpy as np
import pytest
import torch

from tests.support.clients import infer, infer_later
from tests.worker.devices import scenarios
from tests.worker.devices.rig import BATCHED, Rig, on_gpu, report, rows

pytestmark = pytest.mark.gpu

WEIGHT_BYTES = 64 << 20


class Heavy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weights", torch.ones(WEIGHT_BYTES // 4))

    def forward(self, X):
        return X + self.weights.max()


def export(device):
    example = (torch.ones(2, 4, device=device),)
    batch = {0: torch.export.Dim("batch", max=64)}
    return torch.export.export(Heavy().to(device), example, dynamic_shapes=(batch,))


SAVERS = {
    "model.pt": lambda path: torch.jit.save(torch.jit.script(Heavy()), path),
    "model.pt2": lambda path: torch.export.save(export("cpu"), path),
}


def add(rig, file, save, config):
    folder = rig.repository.path / "model" / "1"
    folder.mkdir(parents=True)
    with warnings.catch_warnings(action="ignore"):
        save(folder / file)
    (folder.parent / "config.pbtxt").write_text(BATCHED + config)


def assert_adds_one(client):
    futures = [infer_later(client, "model", {"X": rows(n, 1 + n % 3)}) for n in range(30)]
    for n, future in enumerate(futures):
        assert np.array_equal(future.result(60)["Y"], rows(n + 1, 1 + n % 3))


@pytest.mark.parametrize("file", SAVERS)
def test_lanes_share_one_copy_of_the_weights(tmp_path, file):
    rig = Rig("cuda", tmp_path)
    add(rig, file, SAVERS[file], on_gpu(3))
    with rig.serve() as server:
        client = server.ready().client()
        assert_adds_one(client)
        assert WEIGHT_BYTES <= report(client)["allocated"] < 2 * WEIGHT_BYTES


@pytest.mark.timeout(600)
def test_an_aot_inductor_package_runs_on_its_lanes(tmp_path):
    def save(path):
        torch._inductor.aoti_compile_and_package(export("cuda"), package_path=str(path))

    rig = Rig("cuda", tmp_path)
    add(rig, "model.pt2", save, "dynamic_batching {}\n" + on_gpu(2))
    with rig.serve() as server:
        assert_adds_one(server.ready().client())


def test_onnx_runtime_binds_tensors_on_the_device(tmp_path):
    import onnxruntime

    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("this ONNX Runtime is a CPU build; install onnxruntime-gpu")
    rig = Rig("cuda", tmp_path)
    scenarios.build(rig, onnx=True)
    with rig.serve() as server:
        client = server.ready().client()
        for model in scenarios.WITH_ONNX:
            assert scenarios.wrong_answers(client, model) == []
        assert infer(client, "onnx", {"X": rows(0, width=0)})["Y"].shape == (1, 0)
