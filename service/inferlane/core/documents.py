"""Reads JSON that a client sent."""

import json
import math
from typing import Any

from inferlane.core.errors import invalid

# Identity tells the word Infinity from a number such as 1e999, which Python also reads as that.
CONSTANTS = {"NaN": float("nan"), "Infinity": float("inf"), "-Infinity": -math.inf}

_decode = json.JSONDecoder(parse_constant=CONSTANTS.__getitem__).decode
_KINDS = {
    dict: "an object",
    list: "an array",
    str: "a string",
    bool: "a bool",
    int: "an integer",
    float: "a number",
    type(None): "null",
}


def parse(data: bytes) -> Any:
    """Raises InferenceError. Files that were saved with a BOM or as UTF-16 are read too."""
    try:
        return _decode(data.decode(json.detect_encoding(data)))
    except RecursionError:
        cause = "it is nested too deeply"
    except ValueError as error:
        cause = str(error).partition("; use sys.")[0] if data.strip() else "it is empty"
    raise invalid(f"failed to parse the request JSON buffer: {cause}")


def kind_name(kind: type) -> str:
    return _KINDS[kind]


def shown(value: object) -> str:
    """A value for an error message, however large it is."""
    if isinstance(value, list | dict):
        return _KINDS[type(value)]
    return json.dumps(value[:200] if isinstance(value, str) else value, ensure_ascii=False)[:202]
