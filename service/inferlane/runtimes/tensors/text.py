"""BYTES tensors for the formats whose strings are text."""

from inferlane.core.arrays import HostArray
from inferlane.core.errors import invalid


def decode(name: str, array: HostArray) -> list[str]:
    try:
        return [element.decode() for element in array.values.ravel()]
    except UnicodeDecodeError as error:
        raise invalid(f"input '{name}' must hold UTF-8 text: {error}") from None
