"""A short run of `scripts/soak`, which makes its own checks."""

import re
import subprocess
import sys
from pathlib import Path

SOAK = Path(__file__).parents[2] / "scripts" / "soak"


def soak(*flags):
    command = [sys.executable, SOAK, "--max-seconds=110", *flags]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def test_every_request_is_accounted_for_and_nothing_grows():
    # So few requests leave the caches of large buffers still filling.
    run = soak("--requests=5000", "--kill-every=800", "--max-mib=32")
    assert run.returncode == 0, run.stdout
    assert "5000 requests and 6 kills" in run.stdout
    for ending in ("answered", "failed as told", "cancelled", "past its deadline", "cut off"):
        assert re.search(rf"^ +[1-9]\d*  {ending}$", run.stdout, re.MULTILINE)
