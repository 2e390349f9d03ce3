"""Takes typed members out of a request's JSON. Each function raises InferenceError."""

from typing import Any, TypeVar

import jiter

from inferlane.core.documents import check_containers, kind_name, parse, shown
from inferlane.core.errors import invalid

T = TypeVar("T")


def document(data: bytes) -> dict[str, Any]:
    check_containers(data)
    try:
        value = jiter.from_json(data, allow_inf_nan=False, catch_duplicate_keys=True)
    except ValueError:  # `parse` is slower, but takes more, such as NaN, and words the refusals
        value = parse(data)
    return checked(value, dict, "the request")


def checked(value: object, kind: type[T], what: str) -> T:
    if type(value) is not kind:
        raise invalid(f"{what} must be {kind_name(kind)}, got {shown(value)}")
    return value


def required(holder: dict[str, Any], key: str, kind: type[T], where: str) -> T:
    value = holder.get(key)
    if type(value) is kind:
        return value
    if key not in holder:
        raise invalid(f"{where} has no '{key}'; it must be {kind_name(kind)}")
    return checked(value, kind, f"'{key}' of {where}")


def optional(holder: dict[str, Any], key: str, kind: type[T], where: str) -> T:
    """Its empty value if it is missing or null, which is how many clients write what is unset."""
    return kind() if holder.get(key) is None else required(holder, key, kind, where)
