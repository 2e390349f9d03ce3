"""A lost context is noticed whichever library lost it, in a worker that never imports torch."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.clients import infer
from tests.support.models import Repository, inp, out
from tests.support.server import Server

OUT_OF_MEMORY, NOT_READY, ILLEGAL_ADDRESS, CAPTURE_UNSUPPORTED = 2, 600, 700, 900

_MODEL = """
class TritonPythonModel:
    def is_ready(self):
        if os.path.exists(f"{__file__}.{os.getpid()}"):
            use_gpu(700)
        return True

    def execute(self, requests):
        status = int(pb_utils.get_input_tensor_by_name(requests[0], "X").as_numpy()[0])
        if status < 0:
            raise ValueError("a mistake of its own")
        use_gpu(status)
        return [reply(Y=np.array([os.getpid()], np.int64))]
"""
_FAKE = """
import ctypes
driver = ctypes.CDLL({library!r})

def use_gpu(status):
    driver.use(1, status)
    if status:
        raise RuntimeError(f"CUDA error {{status}}")
"""
_CUPY = """
import cupy

def use_gpu(status):
    if status == 700:
        code = 'extern "C" __global__ void stray() { *(volatile int *)8 = 1; }'
        cupy.RawKernel(code, "stray")((1,), (1,), ())
    cupy.empty(1 << 44 if status == 2 else 1, cupy.uint8)
    cupy.cuda.Device().synchronize()
    if status:
        raise RuntimeError(f"CUDA error {status}")
"""


def build_fake_driver(folder):
    if not shutil.which("cc"):
        pytest.skip("the stand-in for NVIDIA's driver needs a C compiler")
    library, source = folder / "libcuda.so.1", Path(__file__).with_name("fake_driver.c")
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, source]
    subprocess.run(command, check=True)
    return str(library)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("simulated", marks=pytest.mark.external),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
)
def server(request, tmp_path_factory):
    if request.param == "cuda":
        pytest.importorskip("cupy")
        library = _CUPY
    else:
        library = _FAKE.format(library=build_fake_driver(tmp_path_factory.mktemp("driver")))
    repository = Repository(tmp_path_factory.mktemp("models"))
    config = inp("X", "INT64", [1]) + out("Y", "INT64", [1]) + "instance_group { kind: KIND_MODEL }"
    repository.add("model", library + _MODEL, config)
    with Server(repository.path) as server:
        server.repository = repository
        yield server.ready()


def worker_after(client, status):
    return infer(client, "model", {"X": np.array([status], np.int64)})["Y"][0]


def test_an_error_before_any_use_of_the_gpu_is_the_models_own(client):
    with pytest.raises(InferenceServerException, match="a mistake of its own"):
        worker_after(client, -1)


@pytest.mark.parametrize("status", [OUT_OF_MEMORY, NOT_READY, CAPTURE_UNSUPPORTED])
def test_an_error_that_leaves_the_context_usable_keeps_the_worker(client, status):
    worker = worker_after(client, 0)
    with pytest.raises(InferenceServerException, match="Failed to process"):
        worker_after(client, status)
    assert worker_after(client, 0) == worker


def test_an_illegal_address_replaces_the_worker(client):
    worker = worker_after(client, 0)
    with pytest.raises(InferenceServerException, match=r"lost its GPU context.*illegal memory"):
        worker_after(client, ILLEGAL_ADDRESS)
    assert worker_after(client, 0) != worker


def test_so_does_one_in_the_readiness_check(server, client):
    worker = worker_after(client, 0)
    (server.repository.path / "model" / "1" / f"model.py.{worker}").touch()
    assert not client.is_model_ready("model")
    server.wait_for_log(r"(?s)is_ready.*lost its GPU context")
    assert worker_after(client, 0) != worker


@pytest.mark.external
def test_a_fault_is_found_if_the_driver_will_not_even_say_that_it_has_a_context(tmp_path):
    code = (
        f"import ctypes; (fake := ctypes.CDLL({build_fake_driver(tmp_path)!r})).use(1, 719)\n"
        "from inferlane.worker.devices import driver; print(driver.sticky_error())"
    )
    assert subprocess.check_output([sys.executable, "-c", code]).startswith(b"CUDA error 719")
