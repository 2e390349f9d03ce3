"""The lowest versions that pyproject.toml allows, together in a new environment."""

import functools
import http.server
import json
import shutil
import subprocess
import sys
import threading
import tomllib
import urllib.request

import numpy as np
import pytest
from onnx import TensorProto
from packaging.requirements import Requirement
from PIL import Image

from tests.server.observability import test_telemetry
from tests.support.clients import floats, infer
from tests.support.examples import ROOT
from tests.support.models import ADD_ONE, inp, out
from tests.support.server import Server, eventually
from tests.worker.runtimes import test_onnx

pytestmark = [pytest.mark.external, pytest.mark.timeout(600)]

# An old torch takes gigabytes, and pip searches for minutes among the cloud libraries' releases.
EXTRAS = ("http", "images", "onnx", "otel")

collector = test_telemetry.collector


def lowest_versions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for name in EXTRAS for line in project["optional-dependencies"][name]]
    for requirement in map(Requirement, project["dependencies"] + extras):
        [lowest] = [each.version for each in requirement.specifier if each.operator == ">="]
        yield f"{requirement.name}=={lowest}"


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    if sys.version_info[:2] != (3, 11):
        pytest.skip("the lowest versions have wheels only for the lowest Python")
    venv = tmp_path_factory.mktemp("venv")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python", "install"]
    subprocess.run([*pip, "--quiet", "--no-compile", ROOT, *lowest_versions()], check=True)
    return [venv / "bin/inferlane"]


def test_the_lowest_versions_serve_models(command, repository, serve, collector):
    folder = repository.add("python")
    repository.add("pixels", config=inp("X", dims=[1, 1]) + out("Y", dims=[1, 1]))
    Image.new("L", (2, 2), 255).save(image := repository.path.parent / "white.png")
    examples = {
        "FLOAT": floats(1.5),
        "FLOAT16": np.array([1.5], np.float16),
        "STRING": np.array([b"text"], object),
    }
    for name in examples:
        test_onnx.add(repository, name, test_onnx.identity(getattr(TensorProto, name)))
    server = serve("--reload", collector.flag, command=command)
    client = server.client()

    assert infer(client, "python", {"X": floats(1)})["Y"].tolist() == [2]
    for name, x in examples.items():
        assert infer(client, name, {"x": x})["y"].tolist() == x.tolist()

    body = {"inputs": [{"name": "X", "datatype": "FP32", "shape": [1], "data": [2]}]}
    url = f"http://{server.http_address}/v2/models/python/infer"
    with urllib.request.urlopen(url, json.dumps(body).encode()) as response:
        assert json.load(response)["outputs"][0]["data"] == [3]
    with urllib.request.urlopen(f"http://{server.metrics_address}/metrics") as response:
        assert b"nv_inference_request_success" in response.read()

    call = [*command, "infer", "pixels", f"X=@{image}", "--json", f"--url={server.address}"]
    assert "[2.0]" in subprocess.check_output(call, text=True)

    code = folder / "model.py"
    code.write_text(code.read_text().replace(ADD_ONE, ADD_ONE.replace("+ 1", "+ 10")))
    eventually(lambda: infer(client, "python", {"X": floats(1)})["Y"] == 11, "the reload")
    assert server.stop() == 0
    assert "Traceback" not in server.log
    assert collector.spans


def test_the_lowest_versions_download_models(command, repository, tmp_path):
    repository.add("python")
    shutil.make_archive(tmp_path / "models", "zip", repository.path)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{site.server_port}/models.zip"
        try:
            with Server(url, f"--download-dir={tmp_path / 'cache'}", command=command) as server:
                assert infer(server.ready().client(), "python", {"X": floats(1)})["Y"] == 2
        finally:
            site.shutdown()
