"""The log: one stream, each line labelled by its model, with settings that clients may change."""

import json
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from inferlane.core.errors import Code, InferenceError, invalid, printable
from inferlane.server.observability import standard_error
from inferlane.server.observability.log_writer import LogWriter

_ISO = "%Y-%m-%dT%H:%M:%S"
FORMATS = {"default": "%Y-%m-%d %H:%M:%S", "ISO8601": _ISO, "json": _ISO}

# Text from models and clients must not move the cursor or start a line that has no label.
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029]")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_SWITCHES = {logging.INFO: "log_info", logging.WARNING: "log_warning", logging.ERROR: "log_error"}


def plain(line: str) -> str:
    """Without colours, and with control characters spelled out."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], _COLOUR.sub("", line))


class LogSettings(logging.Formatter):
    def __init__(self) -> None:
        super().__init__()
        self.values: dict[str, Any] = {
            "log_file": "",
            "log_info": True,
            "log_warning": True,
            "log_error": True,
            "log_verbose_level": 0,
            "log_format": "default",
        }
        self._on_verbose: Callable[[bool], None] = lambda verbose: None
        self._writers: list[LogWriter] = []

    @property
    def is_json(self) -> bool:
        return bool(self.values["log_format"] == "json")

    @property
    def dropped_lines(self) -> int:
        return sum(writer.dropped_lines for writer in self._writers)

    def install(self, file: Path | None = None) -> None:
        """Become the process's log. Raises OSError."""
        stream = None
        if file:
            # Opening a named pipe only to write would wait for its reader.
            access = os.O_RDWR if file.is_fifo() else os.O_WRONLY
            to_file = LogWriter(os.open(file, access | os.O_CREAT | os.O_APPEND, 0o666))
            to_file.start()
            self._writers.append(to_file)
            stream = to_file.as_text("utf-8")
            self.values["log_file"] = str(file)
        if to_stderr := standard_error.take_over():
            self._writers.append(to_stderr)
        handler = logging.StreamHandler(stream or sys.stderr)
        handler.setFormatter(self)
        handler.addFilter(lambda record: self.values.get(_SWITCHES.get(record.levelno, ""), True))
        logging.basicConfig(level=logging.WARNING, handlers=[handler])
        logging.captureWarnings(True)
        self._apply()

    def watch(self, on_verbose: Callable[[bool], None]) -> None:
        self._on_verbose = on_verbose
        self._apply()

    def update(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """All of the changes, or InferenceError and none. None leaves a setting as it is."""
        changes = {key: value for key, value in changes.items() if value is not None}
        for key, value in changes.items():
            if key == "log_file":  # a client must not choose where the server writes
                problem = "log file location can not be updated through network protocol"
                raise InferenceError(Code.UNSUPPORTED, problem)
            if key not in self.values:
                raise invalid(
                    f"unknown log setting '{key[:200]}'; they are {', '.join(self.values)}"
                )
            expected = None
            if key == "log_format" and not (isinstance(value, str) and value in FORMATS):
                expected = " or ".join(FORMATS)
            elif key == "log_verbose_level" and not (type(value) is int and 0 <= value < 1 << 32):
                expected = "an integer >= 0"
            elif key in _SWITCHES.values() and not isinstance(value, bool):
                expected = "a bool"
            if expected:
                raise invalid(
                    f"invalid value for '{key}', expected {expected}, got {repr(value)[:200]}"
                )
        self.values |= changes
        self._apply()
        return self.values

    def format(self, record: logging.LogRecord) -> str:
        is_utc = self.values["log_format"] != "default"
        moment = (time.gmtime if is_utc else time.localtime)(record.created)
        clock = time.strftime(FORMATS[self.values["log_format"]], moment)
        model = f"[{plain(record.model)}] " if hasattr(record, "model") else ""
        stamp = f"{clock}.{int(record.msecs):03d}{'Z' * is_utc}"
        if self.is_json:
            return _as_json(stamp, record, super().format(record))
        text = super().format(record).split("\n")
        lines = (plain(f" {record.levelname:<7} {model}{line}") for line in text)
        # Only the first line has the time, so text with a line break cannot pass for a record.
        return stamp + f"\n{' ' * len(stamp)}".join(lines)

    def _apply(self) -> None:
        verbose = self.values["log_verbose_level"] > 0
        logging.getLogger("inferlane").setLevel(logging.DEBUG if verbose else logging.INFO)
        self._on_verbose(verbose)


def _as_json(stamp: str, record: logging.LogRecord, text: str) -> str:
    known = {"model": getattr(record, "model", ""), **getattr(record, "fields", {})}
    fields = {key: value for key, value in known.items() if value}
    message = printable(_COLOUR.sub("", text))
    return json.dumps({"time": stamp, "level": record.levelname, "message": message, **fields})
