"""The tritonclient calls that YOLOv5's and Ultralytics' remote models make."""

import ast
import contextlib

import numpy as np
import pytest
import torch
import tritonclient.grpc
import tritonclient.http
from numpy.testing import assert_array_equal

from inferlane_client import RemoteModel
from tests.support.models import inp, out, parameter

DETECTOR = """
class TritonPythonModel:
    def execute(self, requests):
        images = get(requests[0], "images")
        return [reply(output0=images[:, :, 0] * 2, masks=images)]
"""
DESCRIPTION = {"task": "segment", "stride": 32, "imgsz": [640, 640], "names": {0: "person"}}


def build(repository):
    fixed, free = [1, 3, 640, 640], [-1, 3, -1, -1]
    tensors = inp("images", dims=fixed) + out("output0", dims=fixed[:3]) + out("masks", dims=fixed)
    repository.add("YOLOv5", DETECTOR, tensors)
    tensors = inp("images", dims=free) + out("output0", dims=free[:3]) + out("masks", dims=free)
    repository.add("ultralytics", DETECTOR, tensors + parameter("metadata", DESCRIPTION))


@pytest.fixture
def library(scheme):
    return getattr(tritonclient, scheme)


@pytest.fixture
def client(library, url):
    with contextlib.closing(library.InferenceServerClient(url.partition("://")[2])) as client:
        yield client


def image(height=640):
    pixels = np.random.default_rng(0).random((1, 3, height, 640), np.float32)
    pixels[0, 0, 0, :2] = np.nan, np.inf  # a warm-up image is uninitialised memory
    return pixels


def test_yolov5_takes_the_first_model_and_its_shapes_from_the_metadata(scheme, library, client):
    index = client.get_model_repository_index()
    if scheme == "grpc":
        name = index.models[0].name
        metadata = client.get_model_metadata(name, as_json=True)
    else:
        name = index[0]["name"]
        metadata = client.get_model_metadata(name)
    assert name == "YOLOv5"
    assert metadata.get("backend", metadata.get("platform")) == "python"

    [declared] = metadata["inputs"]
    shape = list(map(int, declared["shape"]))
    tensor = library.InferInput(declared["name"], shape, declared["datatype"])
    tensor.set_data_from_numpy(image())
    result = client.infer(model_name=name, inputs=[tensor])
    boxes, masks = (result.as_numpy(output["name"]) for output in metadata["outputs"])
    assert_array_equal(boxes, image()[:, :, 0] * 2, strict=True)
    assert_array_equal(masks, image(), strict=True)


def test_ultralytics_reads_the_config_and_names_every_output(scheme, library, client):
    if scheme == "grpc":
        config = client.get_model_config("ultralytics", as_json=True)["config"]
    else:
        config = client.get_model_config("ultralytics")
    assert ast.literal_eval(config["parameters"]["metadata"]["string_value"]) == DESCRIPTION
    [declared] = config["input"]
    assert declared["data_type"] == "TYPE_FP32"
    names = sorted(output["name"] for output in config["output"])

    for pixels in (image(), image(480)):
        datatype = declared["data_type"].removeprefix("TYPE_")
        tensor = library.InferInput(declared["name"], list(pixels.shape), datatype)
        tensor.set_data_from_numpy(pixels)
        wanted = [library.InferRequestedOutput(name) for name in names]
        result = client.infer(model_name="ultralytics", inputs=[tensor], outputs=wanted)
        masks, boxes = map(result.as_numpy, names)
        assert_array_equal(boxes, pixels[:, :, 0] * 2, strict=True)
        assert_array_equal(masks, pixels, strict=True)


def test_remote_model_does_the_same_job(url):
    images = torch.from_numpy(image())
    with RemoteModel(f"{url}/YOLOv5") as model:
        outputs = model(images)
    torch.testing.assert_close(tuple(outputs), (images[:, :, 0] * 2, images), equal_nan=True)
