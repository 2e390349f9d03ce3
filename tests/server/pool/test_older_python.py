"""Models on Python 3.10 and numpy 1.26, from a conda environment and its conda-pack archive."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.support.clients import Stream, floats, infer
from tests.support.control import answer
from tests.support.gates import failure
from tests.support.models import DECOUPLED, X_TO_Y, inp, out, parameter
from tests.support.programs import require
from tests.support.scripted import add_scripted, evaluate

pytestmark = pytest.mark.external

DESCRIBES = """
import importlib.util, ssl

class TritonPythonModel:
    def execute(self, requests):
        facts = {
            "versions": [sys.version_info[:2], np.__version__.split(".")[:2]],
            "prefix": sys.prefix,
            "files": [np.__file__, ssl.__file__, ssl.get_default_verify_paths().openssl_cafile],
            "visible": [name for name in ("grpc", "uvloop") if importlib.util.find_spec(name)],
        }
        return [reply(FACTS=np.array([json.dumps(facts)], object))]
"""
COMPLETES_AND_STREAMS = """
import asyncio

class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        config.add_input({"name": "X", "data_type": "TYPE_FP32", "dims": [-1]})
        config.add_output({"name": "Y", "data_type": "TYPE_FP32", "dims": [-1]})
        return config

    async def is_ready(self):
        return True

    async def execute(self, requests):
        sender = requests[0].get_response_sender()
        for value in get(requests[0], "X"):
            await asyncio.sleep(0)
            sender.send(reply(Y=np.float32([value])))
        sender.send(flags=FINAL)
"""
ECHOES = """
class TritonPythonModel:
    def execute(self, requests):
        return [reply(Y=get(request, "X"), T=get(request, "S")) for request in requests]
"""


def prefix():
    return Path(require("older-python")).resolve().parents[1]


def build(repository):
    own = parameter("EXECUTION_ENV_PATH", prefix())
    packed = parameter("EXECUTION_ENV_PATH", "$$TRITON_MODEL_DIRECTORY/env.tar.gz")
    facts = inp("X") + out("FACTS", "BYTES")
    repository.add("folder", DESCRIBES, facts + own)
    folder = repository.add("packed", DESCRIBES, facts + packed).parent
    (folder / "env.tar.gz").symlink_to(f"{prefix()}.tar.gz")
    repository.add("streams", COMPLETES_AND_STREAMS, DECOUPLED + own)
    merged = "max_batch_size: 4 dynamic_batching {}" + parameter("inferlane.merge_requests", 1)
    merged += parameter("inferlane.worker_group", "g")
    repository.add("echo", ECHOES, X_TO_Y + inp("S", "BYTES") + out("T", "BYTES") + merged + own)
    repository.add("add_one")
    add_scripted(repository, config=own)


@pytest.mark.parametrize("model", ["folder", "packed"])
def test_the_model_runs_on_its_own_python_and_numpy(client, model):
    facts = json.loads(infer(client, model, {"X": floats(1)})["FACTS"][0])
    assert facts["versions"] == [[3, 10], ["1", "26"]]
    assert (Path(facts["prefix"]) == prefix()) == (model == "folder")
    assert all(file.startswith(facts["prefix"]) for file in facts["files"])
    assert facts["visible"] == []


def test_every_module_of_the_worker_imports(client):
    def import_all(request):
        import importlib
        import pkgutil

        failures, count = [], 0
        for name in ("core", "ipc", "worker"):
            package = importlib.import_module(f"inferlane.{name}")
            for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
                try:
                    importlib.import_module(module.name)
                    count += 1
                except ModuleNotFoundError as error:
                    failures.append(error.name)
        return set(failures), count

    missing, count = evaluate(client, import_all)
    # Each comes with its kind of model.
    assert missing <= {"torch", "onnxruntime", "tensorflow", "fastapi", "kserve", "safetensors"}
    assert count > 40


@pytest.mark.parametrize("size", [3, 1 << 20])
def test_tensors_pass_between_the_two_pythons(client, size):
    x, s = np.arange(size, dtype=np.float32)[None], np.array([[b"caf\xc3\xa9", b"\0"]], object)
    outputs = infer(client, "echo", {"X": x, "S": s})
    np.testing.assert_array_equal(outputs["Y"], x)
    np.testing.assert_array_equal(outputs["T"], s)


def test_auto_complete_coroutines_and_streaming_work(client):
    assert client.is_model_ready("streams")
    with Stream(client) as stream:
        stream.send("streams", {"X": floats(1, 2, 3)})
        assert [response["Y"].item() for response in stream.collect()] == [1, 2, 3]


def test_bls_dlpack_metrics_and_child_processes_work(client):
    def use(request):
        import multiprocessing

        from inside import call, summary

        import triton_python_backend_utils as pb_utils

        tensor = pb_utils.Tensor.from_dlpack("X", np.float32([1, 2]))
        again = pb_utils.Tensor.from_dlpack("X", tensor.to_dlpack())
        family = pb_utils.MetricFamily("uses", "Uses", pb_utils.MetricFamily.COUNTER)
        metric = family.Metric()
        metric.increment(3)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            spawned = pool.apply(pb_utils.triton_string_to_numpy, ("TYPE_BOOL",))
        called = summary(call("add_one", inputs=[again]).exec())
        return np.from_dlpack(again).tolist(), called, metric.value(), spawned

    assert evaluate(client, use) == ([1, 2], [2, 3], 3, bool)


def test_an_exception_reaches_the_client(client):
    status, message = failure(answer, client, "scripted")
    assert status == "INTERNAL"
    assert "KeyError: 'script'" in message
