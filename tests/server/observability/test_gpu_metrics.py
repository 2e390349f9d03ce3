"""`nv_gpu_*`, through NVIDIA's own Python package over a stand-in for the driver."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.support.clients import infer
from tests.support.metrics import metric, page, samples
from tests.support.models import ADD_ONE, Repository, inp, out
from tests.support.server import Server, eventually

FLAGS = ("--allow-gpu-metrics", "--metrics-interval-ms=20")
ONE, TWO, THREE = (
    "GPU-" + "-".join(digit * length for length in (8, 4, 4, 4, 12)) for digit in "123"
)
ON_CPU = inp("X") + out("Y") + "instance_group { kind: KIND_CPU }"
_OWN_METRIC = """
class TritonPythonModel:
    def initialize(self, args):
        kind = pb_utils.MetricFamily.GAUGE
        self.family = pb_utils.MetricFamily("nv_gpu_utilization", "The model's own", kind)
        self.gauge = self.family.Metric(labels={"source": "model"})
        self.gauge.set(7)

    def execute(self, requests):
        return []
"""


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    source = Path(__file__).with_name("nvidia_driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", source], check=True)
    shutil.copy(folder / "libcuda.so.1", folder / "libnvidia-ml.so.1")
    return folder


def environment(driver, state, visible):
    libraries = os.pathsep.join(filter(None, [str(driver), os.environ.get("LD_LIBRARY_PATH")]))
    return {
        "LD_LIBRARY_PATH": libraries,
        "DRIVER_STATE": str(state),
        "CUDA_VISIBLE_DEVICES": visible,
    }


def set_energy(state, millijoules):
    (state / "next").write_text(str(millijoules))
    (state / "next").replace(state / "energy")


def reporting(server):
    return {sample.labels["gpu_uuid"] for sample in samples(server, "nv_gpu_memory_used_bytes")}


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    folder = tmp_path_factory.mktemp("state")
    set_energy(folder, 5_000_000_000)
    return folder


@pytest.fixture(scope="module")
def server(driver, state, tmp_path_factory):
    repository = Repository(tmp_path_factory.mktemp("models"))
    repository.add("add_one", ADD_ONE, ON_CPU)
    repository.add("own_metric", _OWN_METRIC, ON_CPU)
    control = ("--model-control-mode=explicit", "--load-model=add_one")
    env = environment(driver, state, "2,1")
    with Server(repository.path, *FLAGS, *control, env=env) as server:
        eventually(lambda: len(reporting(server.ready())) == 2, "the first readings")
        yield server


def test_the_visible_gpus_are_reported_in_tritons_units(server):
    assert reporting(server) == {ONE, TWO}
    for name, value in {
        "nv_gpu_utilization": 0.25,
        "nv_gpu_memory_total_bytes": 80 << 30,
        "nv_gpu_memory_used_bytes": 4 << 30,
        "nv_gpu_power_usage": 123.5,
        "nv_gpu_power_limit": 700,
    }.items():
        assert metric(server, name, gpu_uuid=ONE) == value
        assert f"# TYPE {name} gauge" in page(server)


def test_a_reading_that_a_gpu_lacks_is_left_out(server):
    assert metric(server, "nv_gpu_utilization", gpu_uuid=TWO) == 0.5
    for name in ("nv_gpu_power_usage", "nv_gpu_power_limit", "nv_energy_consumption"):
        assert samples(server, name, gpu_uuid=TWO) == []


def test_energy_counts_from_the_start_and_never_falls(server, state):
    def joules():
        return metric(server, "nv_energy_consumption")

    assert joules() == 0
    assert "# TYPE nv_energy_consumption counter" in page(server)
    set_energy(state, 5_000_002_500)
    eventually(lambda: joules() == 2.5, "the energy to be counted")
    steps = iter(range(0, 1 << 30, 1000))  # the driver was loaded again, and counts from 0
    eventually(lambda: set_energy(state, next(steps)) or joules() != 2.5, "the count to go on")
    assert joules() > 2.5


@pytest.mark.parametrize("trouble", ["lost", "hang"])
def test_a_sick_gpu_leaves_the_page_and_holds_nothing_up(server, client, state, trouble):
    (state / trouble).touch()
    eventually(lambda: reporting(server) == {ONE}, "the GPU to leave the page")
    assert infer(client, "add_one", {"X": np.zeros(2, np.float32)})["Y"].tolist() == [1, 1]
    (state / trouble).unlink()
    eventually(lambda: reporting(server) == {ONE, TWO}, "the GPU to come back")
    if trouble == "lost":
        server.wait_for_log(f"{TWO} has no metrics .* GPU is lost")
        assert server.log.count("has no metrics") == 1


def test_a_models_own_metric_of_the_same_name_takes_its_place(server, client):
    client.load_model("own_metric")
    eventually(lambda: 'nv_gpu_utilization{source="model"} 7' in page(server), "the model's value")
    assert page(server).count("# TYPE nv_gpu_utilization ") == 1
    assert reporting(server) == {ONE, TWO}
    client.unload_model("own_metric")
    eventually(lambda: samples(server, "nv_gpu_utilization", gpu_uuid=ONE), "the server's value")


@pytest.mark.slow
def test_a_gpu_is_chosen_by_uuid_and_one_that_hangs_does_not_delay_the_exit(
    serve, repository, driver, tmp_path
):
    repository.add("add_one", ADD_ONE, ON_CPU)
    (tmp_path / "hang").touch()
    server = serve(*FLAGS, env=environment(driver, tmp_path, f"{TWO},{THREE}"))
    assert eventually(lambda: reporting(server), "the first readings") == {THREE}
    assert server.stop() == 0


@pytest.mark.slow
def test_they_are_off_by_default(serve, repository, driver, tmp_path):
    repository.add("add_one", ADD_ONE, ON_CPU)
    server = serve(env=environment(driver, tmp_path, "0"))
    assert "nv_gpu" not in page(server)
    assert "libnvidia-ml" not in Path(f"/proc/{server.process.pid}/maps").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("missing", "reason"),
    [
        ("package", r"they need nvidia-ml-py; .*inferlane\[gpu-metrics\]"),
        ("no_driver", "NVML, a part of NVIDIA's driver, did not start: Driver Not Loaded"),
        ("gpu", "CUDA shows this server no GPU"),
    ],
)
def test_what_is_missing_is_named_in_one_warning(
    serve, repository, driver, tmp_path, missing, reason
):
    repository.add("add_one", ADD_ONE, ON_CPU)
    (tmp_path / missing).touch()
    env = environment(driver, tmp_path, "")
    if missing == "package":
        (tmp_path / "pynvml.py").write_text("raise ModuleNotFoundError(name='pynvml')")
        env["PYTHONPATH"] = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    server = serve(*FLAGS, env=env)
    server.wait_for_log(f"serving without GPU metrics: {reason}")
    assert "nv_inference_count" in page(server)
    assert "nv_gpu" not in page(server)
    assert server.stop() == 0
    assert server.log.count("GPU metrics") == 1


@pytest.mark.gpu
def test_a_real_gpu_agrees_with_torch(serve, repository):
    import torch

    repository.add("add_one", ADD_ONE, ON_CPU)
    server = serve(*FLAGS)
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    assert gpus, "the gpu tests need a CUDA device"
    eventually(lambda: reporting(server) == {f"GPU-{gpu.uuid}" for gpu in gpus}, "each GPU")
    label = {"gpu_uuid": f"GPU-{gpus[0].uuid}"}
    total = metric(server, "nv_gpu_memory_total_bytes", **label)
    assert total == pytest.approx(gpus[0].total_memory, rel=0.05)
    before = metric(server, "nv_gpu_memory_used_bytes", **label)
    held = torch.empty(1 << 30, dtype=torch.uint8, device="cuda:0")
    least = before + held.nbytes // 2
    eventually(lambda: metric(server, "nv_gpu_memory_used_bytes", **label) > least, "used memory")
    assert 0 <= metric(server, "nv_gpu_utilization", **label) <= 1
    assert 1 < metric(server, "nv_gpu_power_usage", **label) < 2000
    eventually(lambda: metric(server, "nv_energy_consumption", **label) > 0, "energy to be used")
