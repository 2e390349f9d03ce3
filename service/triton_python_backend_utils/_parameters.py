"""Checks the parameters that a model puts on a request or a response."""

import json

from inferlane.core.request import Parameter
from inferlane.core.values import sendable_parameters
from triton_python_backend_utils._errors import TritonModelException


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
    try:
        return sendable_parameters(parameters)
    except TypeError as error:
        raise TritonModelException(str(error)) from None


def to_json(parameters: dict[str, Parameter]) -> str:
    return json.dumps(parameters, separators=(",", ":"), ensure_ascii=False)
