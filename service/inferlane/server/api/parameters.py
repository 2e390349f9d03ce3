"""Request parameters: those that steer the server, and those that go on to the model."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from inferlane.core.errors import invalid, printable
from inferlane.core.request import SEQUENCE_END, SEQUENCE_START, Parameter, RequestHeader

EMPTY_FINAL = "triton_enable_empty_final_response"

_FLAGS = {"sequence_start": SEQUENCE_START, "sequence_end": SEQUENCE_END}
_COUNTS = ("sequence_id", "priority", "timeout")
_OURS = (*_FLAGS, *_COUNTS, EMPTY_FINAL)  # the model does not see these
_RESERVED = (*_FLAGS, *_COUNTS, "headers", "binary_data_output")


def header(id: str, outputs: tuple[str, ...], parameters: Mapping[str, Any]) -> RequestHeader:
    """Sorts out a request's parameters. Raises InferenceError, like `check`."""
    if not parameters:
        return RequestHeader(id, outputs)
    for key, value in parameters.items():
        check(key, value)
    return RequestHeader(
        id,
        outputs,
        {key: value for key, value in parameters.items() if key not in _OURS},
        parameters.get("sequence_id", 0),
        sum(flag for key, flag in _FLAGS.items() if parameters.get(key)),
        parameters.get("timeout", 0),
        parameters.get("priority", 0),
    )


def check(key: str, value: Any) -> None:
    is_count = type(value) is int and 0 <= value < 1 << 64
    expected = None
    if key == "sequence_id":
        expected = None if is_count or isinstance(value, str) else "a string or an integer >= 0"
    elif key in _COUNTS:
        expected = None if is_count else "an integer >= 0"
    elif key in _OURS:
        expected = None if isinstance(value, bool) else "a bool"
    elif key.startswith("triton_"):
        raise invalid(
            f"parameter keys starting with 'triton_' are reserved for Triton usage, got '{key}'"
        )
    else:
        check_plain(key, value)
    if expected:
        # These are Triton's two phrases.
        negative = type(value) is int and key in _COUNTS
        problem = f"value for '{key}'" if negative else f"value type for '{key}' parameter"
        raise invalid(f"invalid {problem}, expected {expected}, got {_shown(value)}")


def check_plain(key: str, value: Any) -> None:
    """For a parameter that only the model reads, whatever its name."""
    if not isinstance(value, Parameter) or (type(value) is int and not -1 << 63 <= value < 1 << 64):
        raise invalid(
            f"parameter '{key}' has invalid type. It should be a bool, a 64-bit integer, a float "
            f"or a string, got {_shown(value)}"
        )


def forwarded(pattern: re.Pattern[str], headers: Iterable[tuple[str, Any]]) -> dict[str, Parameter]:
    """The headers that become parameters. A header cannot set a reserved one."""
    return {
        name: printable(value)
        for name, value in headers
        if isinstance(value, str)
        and pattern.search(name)
        and name not in _RESERVED
        and not name.startswith("triton_")
    }


def _shown(value: object) -> str:
    return f"a {type(value).__name__}" if isinstance(value, list | dict) else repr(value)[:200]
