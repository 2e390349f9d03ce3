"""A short run of `scripts/soak`, which makes its own checks."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

SOAK = Path(__file__).parents[2] / "scripts" / "soak"


def soak(*flags):
    command = [sys.executable, SOAK, "--max-seconds=110", *flags]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.mark.slow
def test_every_request_is_accounted_for_and_nothing_grows():
    # So few requests leave the caches of large buffers still filling.
    run = soak("--requests=5000", "--kill-every=800", "--max-mib=32")
    assert run.returncode == 0, run.stdout
    assert "5000 requests and 6 kills" in run.stdout
    for ending in ("answered", "failed as told", "cancelled", "past its deadline", "cut off"):
        assert re.search(rf"^ +[1-9]\d*  {ending}$", run.stdout, re.MULTILINE)


@pytest.mark.slow
def test_the_same_holds_while_front_ends_are_killed():
    run = soak("--requests=3000", "--kill-every=900", "--max-mib=32", "--front-ends=3")
    assert run.returncode == 0, run.stdout
    assert re.search(r"^and [1-9] kills of a front end$", run.stdout, re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("front_ends", [1, 3])
def test_the_same_holds_while_models_are_loaded_on_demand_and_evicted(front_ends):
    flags = ("--requests=3000", "--kill-every=500", "--max-mib=32", f"--front-ends={front_ends}")
    run = soak(*flags, "--on-demand")
    assert run.returncode == 0, run.stdout
    assert re.search(r"^and \d\d+ evictions$", run.stdout, re.MULTILINE)
