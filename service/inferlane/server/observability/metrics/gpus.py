"""The GPUs' load, memory and power, read through NVML under Triton's names."""

import contextlib
import logging
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any, Self

from inferlane.core.model_metrics import Kind
from inferlane.server.observability.metrics.exposition import Metric

_log = logging.getLogger("inferlane")

_ENERGY = "nv_energy_consumption"
_DESCRIPTIONS = {
    "nv_gpu_utilization": "The share of time in which the GPU ran a kernel",
    "nv_gpu_memory_total_bytes": "The GPU's memory",
    "nv_gpu_memory_used_bytes": "The GPU's memory that is in use",
    "nv_gpu_power_usage": "The GPU's power draw in watts",
    "nv_gpu_power_limit": "The GPU's power limit in watts",
    _ENERGY: "Joules that the GPU has used since the server started",
}

# NVML ignores CUDA_VISIBLE_DEVICES and numbers the GPUs in another order, so CUDA is asked, in a
# process of its own. Unlike its `_v2`, this call names a MIG instance's whole GPU.
_LIST_VISIBLE = """
import ctypes
cuda = ctypes.CDLL("libcuda.so.1")
count, device, name = ctypes.c_int(0), ctypes.c_int(0), ctypes.create_string_buffer(16)
cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
for index in range(count.value):
    if not (cuda.cuDeviceGet(ctypes.byref(device), index) or cuda.cuDeviceGetUuid(name, device)):
        print(name.raw.hex())
"""


class GpuMetrics:
    """Polls each GPU on a thread of its own, since a call to a sick one can hang for ever.

    A scrape only looks at the last readings, and leaves out those that are no longer fresh.
    """

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._stopped = threading.Event()
        self._latest: dict[str, tuple[float, dict[str, float]]] = {}  # by UUID, with its time

    def __enter__(self) -> Self:
        threading.Thread(target=self._start, name="NVML", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()

    def metrics(self) -> Iterator[Metric]:
        oldest = time.monotonic() - 3 * self._interval - 1
        fresh = {gpu: values for gpu, (at, values) in self._latest.copy().items() if at > oldest}
        for name, description in _DESCRIPTIONS.items():
            series = [({"gpu_uuid": gpu}, fresh[gpu][name]) for gpu in fresh if name in fresh[gpu]]
            yield Metric(name, Kind.COUNTER if name == _ENERGY else Kind.GAUGE, description, series)

    def _start(self) -> None:
        try:
            nvml, gpus = _open_nvml(), _visible_gpus()
        except RuntimeError as error:
            _log.warning("serving without GPU metrics: %s", error)
            return
        for gpu in gpus:
            threading.Thread(target=self._poll, args=(nvml, gpu), name=gpu, daemon=True).start()

    def _poll(self, nvml: Any, gpu: str) -> None:
        energy, warned = _EnergyMeter(), False
        while not self._stopped.is_set():
            values: dict[str, float] = {}
            try:
                values = _read(nvml, nvml.nvmlDeviceGetHandleByUUID(gpu), energy)
            except nvml.NVMLError as error:
                if not warned:
                    _log.warning("%s has no metrics while NVML cannot reach it: %s", gpu, error)
                warned = True
            self._latest[gpu] = (time.monotonic(), values)
            self._stopped.wait(self._interval)


class _EnergyMeter:
    """NVML counts from the last load of the driver, so its total can fall."""

    def __init__(self) -> None:
        self._last: int | None = None
        self._used = 0

    def joules(self, millijoules: int) -> float:
        if self._last is not None:
            self._used += max(millijoules - self._last, 0)
        self._last = millijoules
        return self._used / 1000


def _read(nvml: Any, handle: object, energy: _EnergyMeter) -> dict[str, float]:
    values = {}
    if_supported = contextlib.suppress(nvml.NVMLError)
    with if_supported:
        values["nv_gpu_utilization"] = nvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
    with if_supported:  # the first version counts what the driver reserves as used
        memory = nvml.nvmlDeviceGetMemoryInfo(handle, nvml.nvmlMemory_v2)
        values["nv_gpu_memory_total_bytes"] = memory.total
        values["nv_gpu_memory_used_bytes"] = memory.used
    with if_supported:
        values["nv_gpu_power_usage"] = nvml.nvmlDeviceGetPowerUsage(handle) / 1000
    with if_supported:
        values["nv_gpu_power_limit"] = nvml.nvmlDeviceGetPowerManagementLimit(handle) / 1000
    with if_supported:
        values[_ENERGY] = energy.joules(nvml.nvmlDeviceGetTotalEnergyConsumption(handle))
    return values


def _open_nvml() -> Any:
    try:
        import pynvml
    except ImportError:
        raise RuntimeError(
            "they need nvidia-ml-py; install inferlane with its extra, inferlane[gpu-metrics]"
        ) from None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise RuntimeError(f"NVML, a part of NVIDIA's driver, did not start: {error}") from None
    return pynvml


def _visible_gpus() -> list[str]:
    command = [sys.executable, "-I", "-S", "-c", _LIST_VISIBLE]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.SubprocessError) as error:
        raise RuntimeError(f"CUDA did not list its GPUs: {type(error).__name__}") from None
    if not answer.stdout:
        raise RuntimeError("CUDA shows this server no GPU; check CUDA_VISIBLE_DEVICES")
    return sorted({f"GPU-{uuid.UUID(word)}" for word in answer.stdout.split()})
