"""Triton's rules for matching a config's tensor names to a torch model's arguments and results."""

import re
from collections.abc import Sequence

from inferlane.core.errors import LoadError, suggestion

_INDEXED = re.compile(r".*__(\d+)")


def match(kind: str, names: Sequence[str], own: Sequence[str | None] | None) -> dict[str, int]:
    """The position of each name: by the model's own names, by `name__index`, or by order.

    `own` has a name or None for each position; it is None itself where their number is unknown.
    """
    if own is not None and all(name in own for name in names):
        if twice := [name for name in names if own.count(name) > 1]:
            raise LoadError(f"the model has several {kind}s named '{twice[0]}'; use NAME__<index>")
        return {name: own.index(name) for name in names}
    indexed = [_INDEXED.fullmatch(name) for name in names]
    if all(indexed):
        positions = {
            name: int(found[1]) for name, found in zip(names, indexed, strict=True) if found
        }
    else:
        positions = {name: position for position, name in enumerate(names)}
        if kind == "output" and own is not None:
            _refuse_other_keys(names, own)
    for name, position in positions.items():
        if own is not None and position >= len(own):
            listed = f": {list(own)}" if all(own) else ""
            raise LoadError(
                f"{kind} '{name}' stands for the model's {kind} number {position}, counting "
                f"from 0, but the model has only {len(own)}{listed}"
            )
        if own is not None and name in own and own.index(name) != position:
            raise LoadError(
                f"{kind} '{name}' would be matched by its position to '{own[position]}'; name "
                f"every {kind} as the model does, {list(own)}, or as NAME__<index>"
            )
    if kind == "input" and len(set(positions.values())) != len(positions):
        raise LoadError(f"two of the inputs {list(names)} have the same index")
    return positions


def _refuse_other_keys(names: Sequence[str], own: Sequence[str | None]) -> None:
    """A key is its author's name for a result, so another name in its place is a mistake."""
    keys = [key for key in own if key]
    for position, name in enumerate(names):
        if name not in keys and keys and (position >= len(own) or own[position]):
            raise LoadError(
                f"the config has output '{name}', but the keys of the model's result are "
                f"{keys}{suggestion(name, keys)}"
            )
