"""Turns the values that a model hands over into ones that can be sent.

Messages between processes hold only exact built-in types. `marshal` refuses a subclass such as an
enum, and silently writes a numpy scalar as bytes. Protobuf in turn refuses lone surrogates and
integers beyond 64 bits. Each would fail far from the model, and take other requests with it.
"""

import json
from collections.abc import Mapping
from enum import Enum
from typing import Any

import numpy as np

from inferlane.core.errors import printable
from inferlane.core.request import Parameter


def sendable_parameters(parameters: Mapping[Any, object]) -> dict[str, Parameter]:
    """A copy in exact built-in types. Raises TypeError, with the name and type of a bad value."""
    result = {}
    for key, value in parameters.items():
        if not isinstance(key, str):
            raise TypeError(f"Expect parameters keys to have type str, found {key!r}")
        if (converted := as_parameter(value)) is None:
            raise TypeError(
                "Expect parameters values to have type bool/int/str or float, with 64 bits at "
                f"most; {key!r} is {type(value).__name__}"
            )
        result[printable(key)] = converted
    return result


def as_parameter(value: object) -> Parameter | None:
    """None if the value has no obvious reading as a parameter."""
    if isinstance(value, Enum):
        value = value.value
    if isinstance(value, np.generic | np.ndarray) and not value.ndim:
        value = value.item() if value.dtype.kind in "biufUO" else None
    if isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value) if -(1 << 63) <= value < 1 << 64 else None
    if isinstance(value, float | np.floating):
        return float(value)
    return printable(value) if isinstance(value, str) else None


def config_to_json(config: Mapping[str, Any]) -> str:
    """A model may have written numpy values or enums into the config that it completed."""

    def convert(value: object) -> object:
        if isinstance(value, Enum):
            return value.value
        if hasattr(value, "tolist"):
            return value.tolist()
        raise TypeError(f"a config cannot hold a {type(value).__name__}")

    return json.dumps(config, default=convert)
