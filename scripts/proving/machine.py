"""What the machine has: its GPUs and its packages."""

import importlib.metadata
import os
import platform
import subprocess

from proving import CannotRun

_PACKAGES = (
    "torch",
    "cuda-bindings",
    "cupy-cuda12x",
    "cupy-cuda13x",
    "onnxruntime",
    "onnxruntime-gpu",
    "transformers",
    "sentence-transformers",
    "numpy",
    "grpcio",
    "protobuf",
)
_CONTEXT_MIB = 64  # a CUDA context takes more than this


def gpus() -> str:
    rows = [line.rsplit(", ", 2) for line in _query("name,memory.total,driver_version")]
    return "; ".join(f"{name}, {memory} MiB, driver {driver}" for name, memory, driver in rows)


def versions() -> str:
    found = [f"{os.cpu_count()} cores", f"Python {platform.python_version()}"]
    for name in _PACKAGES:
        if package := next(iter(importlib.metadata.distributions(name=name)), None):
            found.append(f"{name} {package.version}")
    return ", ".join(found)


class GpuWatch:
    """Notices that something has begun to use a GPU, by the memory that it takes.

    The driver's list of processes would be more direct, but is empty in many containers.
    """

    def __init__(self) -> None:
        self.saw_use = False
        self._least = float("inf")
        self.look()

    def look(self) -> None:
        if self.saw_use:  # asking again would only disturb a benchmark
            return
        try:
            used = sum(map(int, _query("memory.used")))
        except (CannotRun, ValueError):
            return
        self._least = min(self._least, used)  # the part before may still be letting go
        self.saw_use = used >= self._least + _CONTEXT_MIB


def _query(fields: str) -> list[str]:
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError) as error:
        raise CannotRun(f"no GPU was found ({error}). --simulated rehearses without one") from None
    return done.stdout.strip().splitlines()
