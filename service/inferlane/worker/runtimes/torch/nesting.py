"""Gives a position, a name and a path to each tensor in a model's nested arguments and results."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from torch.utils import _pytree as pytree

from inferlane.worker.runtimes.torch.naming import Slot

Item: TypeAlias = tuple[Slot, Any]


def argument_slots(in_spec: Any, positional: Sequence[str]) -> list[Slot]:
    """One for each leaf of an export's arguments, named by its key, or else by the way to it."""
    layout = pytree.tree_unflatten(range(in_spec.num_leaves), in_spec)
    keys: list[str | None] = []
    slots = []
    for (_, *entries), _ in pytree.tree_flatten_with_path(layout)[0]:
        steps = [_step(entry) for entry in entries]
        path = "KWARGS" + "".join(f"[{step}]" for step in steps)
        if isinstance(steps[0], int):
            path = path.removeprefix("KW")
            steps[0] = positional[steps[0]] if steps[0] < len(positional) else None
        slots.append(Slot(None if steps[0] is None else "_".join(map(str, steps)), (path,)))
        keys.append(steps[-1] if isinstance(steps[-1], str) else None)
    return [
        slot._replace(name=key) if key and keys.count(key) == 1 else slot
        for key, slot in zip(keys, slots, strict=True)
    ]


def flatten(result: Any, *, fixed: bool) -> list[Item]:
    """A model's results in order, each with a name if a dict holds it.

    Unless its length is `fixed`, an inner list is one item, or it would move all that follow it.
    What has a name inside such a list comes last.
    """
    last: list[Item] = []
    whole = Slot(None, ("RESULT", "RESULT[0]"))  # a lone tensor is also the first of one
    return [*_walk(whole, result, None if fixed else last, inner=False), *last]


def _walk(slot: Slot, value: Any, last: list[Item] | None, inner: bool = True) -> list[Item]:
    name, path = slot.name, slot.paths[0]
    items = []
    if isinstance(value, dict):
        for key, item in value.items():
            items += _walk(Slot(str(key), (f"{path}[{key}]",)), item, last)
        return items
    if not isinstance(value, tuple | list) or is_text(value):
        return [(slot, value)]
    fields = dict(enumerate(getattr(value, "__match_args__", ())))
    for at, item in enumerate(value):
        items += _walk(
            Slot(name and f"{name}_{at}", (f"{path}[{at}]",), fields.get(at)), item, last
        )
    if last is None or not inner or isinstance(value, tuple):
        return items
    last += [item for item in items if item[0].name]
    return [(slot, value)]


def is_text(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str | bytes) for item in value)


def _step(entry: Any) -> Any:
    if isinstance(entry, pytree.SequenceKey):
        return entry.idx
    return entry.name if isinstance(entry, pytree.GetAttrKey) else str(entry.key)
