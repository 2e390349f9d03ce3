"""Gives a position and a name to each tensor in a model's nested arguments and results."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from torch.utils import _pytree as pytree

Item: TypeAlias = tuple[str | None, Any]


def argument_names(in_spec: Any, positional: Sequence[str]) -> list[str | None]:
    """A name for each leaf of an export's arguments: its key, or else the path to it."""
    layout = pytree.tree_unflatten(range(in_spec.num_leaves), in_spec)
    keys: list[str | None] = []
    paths: list[str | None] = []
    for (_, *entries), _ in pytree.tree_flatten_with_path(layout)[0]:
        path = [_step(entry) for entry in entries]
        if isinstance(path[0], int):
            path[0] = positional[path[0]] if path[0] < len(positional) else None
        paths.append(None if path[0] is None else "_".join(map(str, path)))
        keys.append(path[-1] if isinstance(path[-1], str) else None)
    return [
        key if key and keys.count(key) == 1 else path for key, path in zip(keys, paths, strict=True)
    ]


def flatten(result: Any, *, fixed: bool) -> list[Item]:
    """A model's results in order, each with a name if a dict holds it.

    Unless its length is `fixed`, an inner list is one item, or it would move all that follow it.
    What has a name inside such a list comes last.
    """
    last: list[Item] = []
    return [*_walk(None, result, None if fixed else last, inner=False), *last]


def _walk(name: str | None, value: Any, last: list[Item] | None, inner: bool = True) -> list[Item]:
    if isinstance(value, dict):
        return [pair for key, item in value.items() for pair in _walk(str(key), item, last)]
    if not isinstance(value, tuple | list) or is_text(value):
        return [(name, value)]
    items = [p for at, item in enumerate(value) for p in _walk(name and f"{name}_{at}", item, last)]
    if last is None or not inner or isinstance(value, tuple):
        return items
    last += [pair for pair in items if pair[0]]
    return [(name, value)]


def is_text(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str | bytes) for item in value)


def _step(entry: Any) -> Any:
    if isinstance(entry, pytree.SequenceKey):
        return entry.idx
    return entry.name if isinstance(entry, pytree.GetAttrKey) else str(entry.key)
