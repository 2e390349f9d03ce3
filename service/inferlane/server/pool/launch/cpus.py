"""How many CPUs this process really has, and each instance's share of them."""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

# torch sizes its pool by the first; the BLAS libraries prefer their own.
_OPENMP = "OMP_NUM_THREADS"
_VARIABLES = (_OPENMP, "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def available_cpus(root: Path = Path("/")) -> int:
    """Libraries count the machine's cores, which a container may be allowed few of."""
    if hasattr(os, "sched_getaffinity"):
        cores = len({_core_of(cpu, root) for cpu in os.sched_getaffinity(0)})
    else:
        cores = os.cpu_count() or 1
    return max(1, math.floor(min([cores, *_quotas(root)])))


def user_set_threads(environment: Mapping[str, str]) -> bool:
    return any(environment.get(name) for name in _VARIABLES[:2])


def thread_environment(threads: int, environment: Mapping[str, str]) -> dict[str, str]:
    """What to add to a worker's environment. Whatever the user has set stays in charge."""
    if user_set_threads(environment):
        return {}
    return {name: str(threads) for name in _VARIABLES if not environment.get(name)}


def _core_of(cpu: int, root: Path) -> str:
    """Hyperthreads of one core share its arithmetic units, so they count once."""
    try:
        return (root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
    except OSError:
        return str(cpu)


def _quotas(root: Path) -> Iterator[float]:
    """The limits of this process's cgroup and of those above it, in both of cgroup's versions."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = " ".join((folder / name).read_text() for name in files).split()
                if int(quota) > 0:
                    yield int(quota) / int(period)
