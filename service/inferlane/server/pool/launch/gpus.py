"""Counts the GPUs without bringing CUDA into the front end."""

import ctypes
import subprocess
import sys

_DRIVER = "libcuda.so.1"
_COUNT = f"""
import ctypes
cuda, count = ctypes.CDLL("{_DRIVER}"), ctypes.c_int(0)
cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
print(count.value)
"""


def count_gpus() -> int:
    """How many a worker would see. The driver itself applies CUDA_VISIBLE_DEVICES."""
    try:
        ctypes.CDLL(_DRIVER)
        answer = subprocess.run(
            [sys.executable, "-I", "-S", "-c", _COUNT], capture_output=True, timeout=60, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return 0
    return int(answer.stdout)
