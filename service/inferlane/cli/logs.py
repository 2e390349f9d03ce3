"""The log: one stream on standard error, with each line labelled by its model."""

import logging
import re
import sys
import time

# Text from models and clients must not move the cursor or start a line that has no label.
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029]")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        clock = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(record.created))
        model = f"[{record.model}] " if hasattr(record, "model") else ""
        prefix = f"{clock}.{int(record.msecs):03d} {record.levelname:<7} {model}"
        lines = super().format(record).split("\n")
        return "\n".join(plain(prefix + line) for line in lines)


def plain(line: str) -> str:
    """Without colours, and with control characters spelled out."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], _COLOUR.sub("", line))


def configure(verbose: bool) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("inferlane").setLevel(logging.DEBUG if verbose else logging.INFO)
