"""What there is to prove, most valuable first."""

import re
from pathlib import Path
from typing import NamedTuple


class Part(NamedTuple):
    name: str
    about: str
    tests: tuple[str, ...] = ()  # how their paths begin; a file goes to the longest match
    benchmarks: tuple[str, ...] = ()


_DEVICES = "tests/worker/devices/"
PARTS = (
    Part(
        "pool",
        "the device contract, lanes and ensembles",
        (_DEVICES + "test_contract.py", _DEVICES + "test_pipelines.py"),
    ),
    Part("features", "the other tests of devices", (_DEVICES,)),
    Part("speed", "ResNet-50 and an embedder against direct calls", (), ("resnet", "embedder")),
    Part("gains", "what CUDA IPC and CUDA graphs gain", (), ("ipc", "graphs")),
    Part("text", "the transformers backend", ("tests/worker/runtimes/transformers/",)),
    Part("guards", "a removed wait must give a wrong answer", (_DEVICES + "test_guards.py",)),
    Part("rest", "every other GPU test", ("tests/",)),
)
NAMES = [part.name for part in PARTS]


def may_have_gpu_tests(file: Path) -> bool:
    """Told from the text, since other test files import packages that a GPU machine lacks.

    tests/conftest.py refuses a GPU test in a file that this misses.
    """
    return bool(re.search(rb"\bmark\.gpu\b|\btests\.worker\.devices\b", file.read_bytes()))


def files_of(part: Part, root: Path) -> list[str]:
    def owner(path: str) -> Part:
        starts = {start: each for each in PARTS for start in each.tests if path.startswith(start)}
        return starts[max(starts, key=len)]

    files = filter(may_have_gpu_tests, sorted((root / "tests").rglob("test_*.py")))
    return [path for file in files if owner(path := str(file.relative_to(root))) is part]
