"""Checks the parameters that a model puts on a request or a response."""

import json

from inferlane.core.errors import printable
from inferlane.core.request import Parameter
from triton_python_backend_utils._errors import TritonModelException, as_text


def checked(parameters: object) -> dict[str, Parameter]:
    """A copy in exact built-in types. JSON text is taken too: `parameters()` returns that."""
    if parameters is None:
        return {}
    if isinstance(parameters, str):
        try:
            parameters = json.loads(parameters)
        except ValueError as error:
            raise TritonModelException(f"parameters is not valid JSON: {error}") from None
    if not isinstance(parameters, dict):
        raise TritonModelException(f"parameters must be a dict, got {type(parameters).__name__}")
    result = {}
    for key, value in parameters.items():
        if not isinstance(key, str):
            raise TritonModelException(f"Expect parameters keys to have type str, found {key!r}")
        result[printable(key)] = _value(key, value)
    return result


def _value(key: str, value: object) -> Parameter:
    if isinstance(value, bool):
        return value
    if isinstance(value, int) and -(1 << 63) <= value < 1 << 64:
        return int(value)
    if isinstance(value, float):
        return float(value)
    if isinstance(value, str):
        return printable(as_text(key, value))
    raise TritonModelException(
        "Expect parameters values to have type bool/int/str or float, with 64 bits at most; "
        f"{key!r} is {type(value).__name__}"
    )


def to_json(parameters: dict[str, Parameter]) -> str:
    return json.dumps(parameters, separators=(",", ":"), ensure_ascii=False)
