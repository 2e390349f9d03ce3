"""The ResNet example agrees with the same model called directly, in both formats."""

import io
import runpy
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.clients import infer_later
from tests.support.server import Server

EXAMPLE = Path(__file__).parents[2] / "examples" / "image_classification"
EXPORT = runpy.run_path(EXAMPLE / "export.py", run_name="export")  # TorchScript saves the name
decode = runpy.run_path(EXAMPLE / "decode" / "1" / "model.py")["decode"]

formats = pytest.mark.parametrize("file_format", ["torchscript", "pt2"])


def jpegs():
    fractal = Image.effect_mandelbrot((300, 200), (-2, -1, 1, 1), 50)
    radial, linear = Image.radial_gradient("L"), Image.linear_gradient("L")
    for image in (fractal, radial, Image.merge("RGB", (linear, radial, linear.rotate(90)))):
        image.save(file := io.BytesIO(), "JPEG")
        yield file.getvalue()


def assert_agrees(repository, model, labels, tolerance):
    files = list(jpegs())
    with torch.inference_mode():
        scores, classes = model(torch.tensor(np.stack([*map(decode, files)]))).softmax(-1).topk(5)
    with Server(repository) as server:
        client = server.ready().client()

        def classify(*data):
            return infer_later(client, "classify", {"JPEG": np.array(data, object)[:, None]})

        requests = [[0], [1, 2], [2], [2, 0, 1]] * 3
        futures = [classify(*(files[index] for index in rows)) for rows in requests]
        assert "INVALID_ARGUMENT" in str(classify(b"not an image").exception(60))
        for rows, future in zip(requests, futures, strict=True):
            answer = future.result(60)
            np.testing.assert_allclose(answer["SCORES"], scores[rows], rtol=tolerance)
            assert answer["LABELS"].astype(str).tolist() == np.array(labels)[classes[rows]].tolist()
        return server.log


@pytest.mark.external
@pytest.mark.timeout(600)
@formats
def test_the_pretrained_model_agrees(tmp_path, monkeypatch, file_format):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    repository = shutil.copytree(EXAMPLE, tmp_path / "models")
    subprocess.run([sys.executable, repository / "export.py", "--format", file_format], check=True)
    assert_agrees(repository, EXPORT["pretrained"](), EXPORT["labels"](), 1e-3)


@pytest.mark.gpu
@formats
def test_on_a_gpu_it_agrees_with_the_cpu(tmp_path, monkeypatch, file_format):
    """With seeded weights, since a machine with a GPU may have no network."""
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    repository = shutil.copytree(EXAMPLE, tmp_path / "models")
    torch.manual_seed(0)
    model, labels = EXPORT["ResNet18"]().eval(), [str(index) for index in range(1000)]
    model.fc.weight.data *= 100  # or every class would score the same
    with warnings.catch_warnings(action="ignore"):
        EXPORT["save"](model, repository / "resnet" / "1", file_format)
    (repository / "top_k" / "1" / "labels.txt").write_text("\n".join(labels))
    assert "pytorch_libtorch, 1 on GPU 0" in assert_agrees(repository, model, labels, 1e-3)
