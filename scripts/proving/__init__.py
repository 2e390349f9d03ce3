"""The parts of scripts/prove-gpu. They import only the standard library until the kit is in."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class CannotRun(Exception):
    """Something that the user must put right. The message says what."""
