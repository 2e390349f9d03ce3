"""Reads JSON that a client sent."""

import json
import math
from typing import Any

from inferlane.core.errors import invalid

# Python reads both Infinity and 1e999 as inf. Only the word gives one of these very objects.
CONSTANTS = {"NaN": float("nan"), "Infinity": float("inf"), "-Infinity": -math.inf}

_FAILED = "failed to parse the request JSON buffer"
TOO_DEEP = f"{_FAILED}: it is nested too deeply"

# An empty array or object takes 3 bytes to send and 64 to hold.
_MAX_CONTAINERS = 1 << 23
_KINDS = {
    dict: "an object",
    list: "an array",
    str: "a string",
    bool: "a bool",
    int: "an integer",
    float: "a number",
    type(None): "null",
}


def _object(members: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(members)
    if len(found) < len(members):  # parsers disagree on which one counts
        for key, value in members:
            if value is not found[key] and value != found[key]:
                raise ValueError(f"the key '{key[:200]}' appears twice, with different values")
    return found


_decode = json.JSONDecoder(parse_constant=CONSTANTS.__getitem__, object_pairs_hook=_object).decode


def parse(data: bytes) -> Any:
    """Raises InferenceError. Files that were saved with a BOM or as UTF-16 are read too."""
    check_containers(data)
    try:
        return _decode(data.decode(json.detect_encoding(data)))
    except RecursionError:
        raise invalid(TOO_DEEP) from None
    except ValueError as error:
        cause = str(error).partition("; use sys.")[0] if data.strip() else "it is empty"
    raise invalid(f"{_FAILED}: {cause}")


def check_containers(data: bytes) -> None:
    """Raises InferenceError if there are too many to hold."""
    if len(data) > _MAX_CONTAINERS and data.count(b"[") + data.count(b"{") > _MAX_CONTAINERS:
        raise invalid(f"{_FAILED}: it has more than {_MAX_CONTAINERS} arrays and objects")


def overflowed(value: object) -> bool:
    """Whether it was a number too large for a float."""
    return (
        type(value) is float
        and math.isinf(value)
        and all(value is not word for word in CONSTANTS.values())
    )


def kind_name(kind: type) -> str:
    return _KINDS[kind]


def shown(value: object) -> str:
    """A value for an error message, however large it is."""
    if isinstance(value, list | dict):
        return _KINDS[type(value)]
    return json.dumps(value[:200] if isinstance(value, str) else value, ensure_ascii=False)[:202]
