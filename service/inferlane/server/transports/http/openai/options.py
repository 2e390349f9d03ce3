"""Reads a request's options by a table, so that none that could change the answer is dropped.

These functions raise InferenceError. They run in the helper process if the JSON is large.
"""

import json
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

from inferlane.core.documents import kind_name, shown
from inferlane.core.errors import InferenceError, suggestion
from inferlane.server.transports.http import fields
from inferlane.server.transports.http.openai.errors import bad_option

# It takes an option's name and its value, and gives what is kept of it.
Reader: TypeAlias = Callable[[str, Any], Any]
Table: TypeAlias = Mapping[str, Reader]

UNSUPPORTED = "unsupported_parameter"


def read_body(data: bytes, table: Table, *required: str) -> dict[str, Any]:
    return read_object(fields.document(data), table, ("model", *required))


def read_object(
    given: dict[str, Any], table: Table, required: Collection[str] = (), prefix: str = ""
) -> dict[str, Any]:
    """Null is how many clients write what is unset, so it counts as absent."""
    found = {}
    for key, value in given.items():
        if value is None:
            continue
        if key not in table:
            problem = f"is not an option that this server knows{suggestion(key, table)}"
            raise bad_option(prefix + key, problem, "unknown_parameter")
        found[key] = table[key](prefix + key, value)
    for key in required:
        if key not in found:
            raise bad_option(prefix + key, "is required", "missing_required_parameter")
    return found


def ignored(name: str, value: Any) -> None:
    """For an option that cannot change an answer."""


def unsupported(*neutral: object) -> Reader:
    """For a feature that we lack. Its `neutral` values ask for nothing."""

    def read(name: str, value: Any) -> None:
        # In Python, False equals 0. But `logprobs: 0` asks for something.
        if not any(type(value) is type(each) and value == each for each in neutral):
            advice = f", or set it to {json.dumps(neutral[0])}" if neutral else ""
            raise bad_option(name, f"is not supported; leave it out{advice}", UNSUPPORTED)

    return read


def typed(kind: type) -> Reader:
    def read(name: str, value: Any) -> Any:
        if type(value) is not kind:
            raise wrong_type(name, kind_name(kind), value)
        return value

    return read


def one_of(*choices: str) -> Reader:
    def read(name: str, value: Any) -> Any:
        if value not in choices:
            problem = f"must be one of {', '.join(choices)}, got {shown(value)}"
            raise bad_option(name, problem, "unsupported_value")
        return value

    return read


def nested(table: Table, *required: str) -> Reader:
    return lambda name, value: read_object(typed(dict)(name, value), table, required, f"{name}.")


def listed(read_each: Reader, most: int) -> Reader:
    def read(name: str, value: Any) -> list[Any]:
        if not 1 <= len(typed(list)(name, value)) <= most:
            raise bad_option(name, f"must have from 1 to {most} elements, got {len(value)}")
        return [read_each(f"{name}[{index}]", each) for index, each in enumerate(value)]

    return read


def integer(name: str, value: Any) -> int:
    """JSON has one kind of number, so 8.0 counts."""
    if type(value) is not int and not (type(value) is float and value.is_integer()):
        raise wrong_type(name, "an integer", value)
    return int(value)


def positive(name: str, value: Any) -> int:
    if (number := integer(name, value)) < 1:
        raise bad_option(name, f"must be at least 1, got {shown(value)}")
    return number


def utf8(name: str, value: Any) -> bytes:
    if not isinstance(value, str):
        raise wrong_type(name, "a string", value)
    try:
        return value.encode()
    except UnicodeEncodeError:
        raise bad_option(name, "has a lone surrogate, which is not text") from None


def text(name: str, value: Any) -> str:
    return utf8(name, value).decode()


def texts(most: int) -> Reader:
    """For a string or a list of them, where OpenAI also takes token ids."""

    def read(name: str, value: Any) -> list[bytes]:
        if not isinstance(value, list):
            return [utf8(name, value)]
        if value and type(value[0]) in (int, list):
            raise bad_option(name, "must be text; token ids are not supported", UNSUPPORTED)
        found: list[bytes] = listed(utf8, most)(name, value)
        return found

    return read


def as_json(name: str, value: Any) -> bytes:
    """For a value that the model checks."""
    return utf8(name, json.dumps(value, ensure_ascii=False, separators=(",", ":")))


def wrong_type(name: str, expected: str, value: Any) -> InferenceError:
    return bad_option(name, f"must be {expected}, got {shown(value)}", "invalid_type")


def model_name(name: str, value: Any) -> str:
    """It is cut, since errors quote it. No folder has so long a name."""
    return text(name, value)[:300]


COMMON: Table = {"model": model_name, "user": ignored}
