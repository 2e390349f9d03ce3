"""Finds the examples, and runs their clients."""

import subprocess
import sys
from pathlib import Path

from tests.support.server import PATIENCE

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "examples"
# What examples/quickstart/client.py prints.
QUICKSTART_LINES = [
    "count_letters: 18",
    *(f"split_words: {word}" for word in ("Hello", "from", "inferlane")),
    *(f"word_lengths: {length}" for length in (5, 4, 9)),
]


def run_client(example, *arguments, python=sys.executable):
    """What the example's client.py prints."""
    command = [python, EXAMPLES / example / "client.py", *arguments]
    return subprocess.check_output(command, text=True, timeout=PATIENCE)
