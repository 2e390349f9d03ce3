"""What a check reports."""

import re
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

_LOCATED = re.compile(r"(.+?\.pbtxt)(?::(\d+))?: (.*)")


class Severity(StrEnum):
    ERROR = "error"  # the model would not load
    WARNING = "warning"
    SPEED = "speed"
    NOTE = "note"  # something could not be checked


class Finding(NamedTuple):
    model: str
    severity: Severity
    file: str
    line: int | None
    message: str
    detail: str = ""  # the line that it is about, or a traceback


def from_text(model: str, severity: Severity, text: str, folder: Path) -> Finding:
    """Parses a message that the server would log, which may start with `file:line:`."""
    summary, _, detail = text.partition("\n")
    if located := _LOCATED.fullmatch(summary):
        line = int(located[2]) if located[2] else None
        return Finding(model, severity, located[1], line, located[3], detail.strip())
    return Finding(model, severity, str(folder), None, summary, detail)
