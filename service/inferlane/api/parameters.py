"""Request parameters: those that steer the server, and those that go on to the model."""

import re
from collections.abc import Iterable
from typing import Any

from inferlane.core.errors import invalid, printable
from inferlane.core.request import SEQUENCE_END, SEQUENCE_START, Parameter, Request

EMPTY_FINAL = "triton_enable_empty_final_response"

_FLAGS = {"sequence_start": SEQUENCE_START, "sequence_end": SEQUENCE_END}
_COUNTS = {"sequence_id": "correlation_id", "priority": "priority", "timeout": "timeout_us"}
_RESERVED = (*_FLAGS, *_COUNTS, "headers", "binary_data_output")


def apply(request: Request, key: str, value: Any) -> None:
    """Raises InferenceError. `request.parameters` must not be shared yet."""
    is_count = type(value) is int and 0 <= value < 1 << 64
    expected = None
    if key in _COUNTS:
        if key == "sequence_id":
            expected = None if is_count or isinstance(value, str) else "a string or an integer >= 0"
        else:
            expected = None if is_count else "an integer >= 0"
        setattr(request, _COUNTS[key], value)
    elif key in _FLAGS or key == EMPTY_FINAL:
        expected = None if isinstance(value, bool) else "a bool"
        request.flags |= _FLAGS.get(key, 0) if value else 0
    elif key.startswith("triton_"):
        raise invalid(
            f"parameter keys starting with 'triton_' are reserved for Triton usage, got '{key}'"
        )
    elif not isinstance(value, Parameter) or (
        type(value) is int and not -1 << 63 <= value < 1 << 64
    ):
        raise invalid(
            f"parameter '{key}' has invalid type. It should be a bool, a 64-bit integer, a float "
            f"or a string, got {_shown(value)}"
        )
    else:
        request.parameters[key] = value
    if expected:
        # These are Triton's two phrases.
        negative = type(value) is int and key in _COUNTS
        problem = f"value for '{key}'" if negative else f"value type for '{key}' parameter"
        raise invalid(f"invalid {problem}, expected {expected}, got {_shown(value)}")


def forwarded(pattern: re.Pattern[str], headers: Iterable[tuple[str, Any]]) -> dict[str, Parameter]:
    """The headers that become parameters. One cannot stand in for a parameter of the server's."""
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
