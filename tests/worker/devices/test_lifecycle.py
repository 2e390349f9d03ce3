"""A worker has a context only on its own GPU, and keeps no memory for a model that has left."""

import numpy as np
import pytest

from tests.support.clients import infer
from tests.support.models import X_TO_Y
from tests.support.server import eventually
from tests.worker.devices.rig import IN_GPU_WORKER, KINDS, Rig, on_gpu, report, rows
from tests.worker.devices.scenarios_loading import FLAGS, add_late_weights

WEIGHT_BYTES = 32 << 20
_SLOW_TO_RELEASE = """
def release_memory():
    del kernels.platform.release_memory
    print("releasing", flush=True)
    threading.main_thread().join(0.5)
    if threading.main_thread().is_alive():
        (HERE / "released_before_exit").touch()

class TritonPythonModel:
    def execute(self, requests):
        pass

    def finalize(self):
        kernels.platform.release_memory = release_memory
"""


@pytest.fixture(scope="module", params=KINDS)
def gpu(request):
    """The kind of device, and the last GPU of at most two."""
    if request.param == "simulated":
        return "simulated", 1
    import torch

    return "cuda", min(torch.cuda.device_count(), 2) - 1


@pytest.fixture(scope="module")
def server(gpu, tmp_path_factory):
    kind, last = gpu
    rig = Rig(kind, tmp_path_factory.mktemp("models"))
    config = rig.repository.path / "report" / "config.pbtxt"
    config.write_text(config.read_text().replace(on_gpu(), on_gpu(gpus=[last])))
    add_late_weights(rig, "small", 1, on_gpu(gpus=[last]))
    add_late_weights(rig, "large", 2, on_gpu(2, gpus=[last]), WEIGHT_BYTES)
    with rig.serve(*FLAGS, gpus=2) as server:
        yield server.ready()


def assert_adds(client, model, amount):
    assert np.array_equal(infer(client, model, {"X": rows(0)})["Y"], rows(amount))


@pytest.fixture
def on_second_gpu(gpu):
    if gpu[1] != 1:
        pytest.skip("it needs two GPUs")


@pytest.mark.usefixtures("on_second_gpu")
def test_a_worker_for_the_second_gpu_opens_no_context_on_the_first(client):
    assert report(client)["devices"] == [1]
    assert_adds(client, "small", 1)
    assert report(client)["devices"] == [1]


@pytest.mark.usefixtures("on_second_gpu")
def test_a_python_model_starts_on_the_first_gpu_as_on_triton(client):
    assert report(client)["current_device"] == 0


def test_an_unloaded_model_gives_its_memory_back(client):
    assert_adds(client, "large", 2)
    before = report(client)
    assert before["reserved"] >= 2 * WEIGHT_BYTES
    client.unload_model("large")
    left = before["reserved"] - 2 * WEIGHT_BYTES
    eventually(lambda: report(client)["reserved"] <= left, "the memory to be given back")
    assert report(client)["pid"] == before["pid"]
    assert_adds(client, "small", 1)


@pytest.mark.slow
def test_a_worker_does_not_exit_while_it_gives_memory_back(tmp_path):
    rig = Rig("simulated", tmp_path)
    rig.add_python("leaving", _SLOW_TO_RELEASE, X_TO_Y + IN_GPU_WORKER)
    with rig.serve(*FLAGS) as server:
        server.ready().client().unload_model("leaving")
        server.wait_for_log("releasing")
        assert server.stop() == 0
    assert (tmp_path / "leaving" / "1" / "released_before_exit").exists()
