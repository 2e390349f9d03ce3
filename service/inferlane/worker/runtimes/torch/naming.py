"""Triton's rules for matching a config's tensor names to a torch model's arguments and results."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from inferlane.core.errors import LoadError, suggestion

_INDEXED = re.compile(r".*__(\d+)")
_PATH = re.compile(r"(ARGS|KWARGS|RESULT)\[.*\]")


class Slot(NamedTuple):
    """A place for one tensor among a model's arguments or results."""

    name: str | None = None  # the argument's name or the result's key
    paths: tuple[str, ...] = ()  # as Triton spells them, such as ARGS[0] or RESULT[logits][1]
    field: str | None = None  # its name in a named tuple, which Triton reads as a plain one


class Match(NamedTuple):
    position: int
    rule: str  # "name", "path", "index" or "order"


@functools.lru_cache(maxsize=256)  # a result is matched on every run
def match(
    kind: str, names: tuple[str, ...], slots: tuple[Slot, ...], added: frozenset[str]
) -> dict[str, Match]:
    """Where each name goes. `added` are the controls and states of a sequence.

    A path states its own place, and so does a control or a state. The other names all follow the
    first rule that fits each of them: the model's own names, `NAME__<index>`, or their order.
    """
    own = [slot.name for slot in slots]
    matches = {}
    for at, (name, rule) in enumerate(_rules(kind, names, own, added).items()):
        if rule == "name":
            if own.count(name) > 1:
                raise LoadError(f"the model has several {kind}s named '{name}'; use NAME__<index>")
            at = own.index(name)
        elif rule == "path":
            at = _follow(kind, name, slots)
        else:
            if rule == "index":
                at = int(name.rpartition("__")[2])
            elif kind == "output":
                _refuse_other_key(name, at, own)
            _check_position(kind, name, at, slots, any_case=name in added)
        matches[name] = Match(at, rule)
    taken: dict[int, str] = {}
    for name, (at, rule) in matches.items():
        if kind == "input" and (other := taken.setdefault(at, name)) != name:
            raise LoadError(
                f"two of the inputs have the same index, {at}: '{other}' by its "
                f"{matches[other].rule} and '{name}' by its {rule}"
            )
    return matches


def explain(
    kind: str, names: tuple[str, ...], slots: tuple[Slot, ...] | None, added: frozenset[str]
) -> tuple[str, bool]:
    """The matching in words, and whether it rests on an order that may be a mistake.

    `slots` is None for a result that is not known until the model runs.
    """
    parts, doubtful = [], False
    for at, (name, rule) in enumerate(_rules(kind, names, [], added).items()):
        index = _INDEXED.fullmatch(name)
        if slots is None:
            place = (
                name if rule == "path" else f"item {index[1] if rule == 'index' and index else at}"
            )
        else:
            at, rule = match(kind, names, slots, added)[name]
            place = slots[at].name or slots[at].paths[0]
        parts.append(f"'{name}' is {place} by {rule}")
        if rule == "order" and index and int(index[1]) != at:
            parts[-1] += f" (its index counts only if every {kind} has one)"
            doubtful = True
        doubtful |= rule == "order" and kind == "input" and len(slots or ()) > 1
    unless = ", unless the result has these names as keys" if slots is None else ""
    return f"{kind}s: {', '.join(parts) or 'none'}{unless}", doubtful


def _rules(
    kind: str, names: Sequence[str], own: Sequence[str | None], added: frozenset[str]
) -> dict[str, str]:
    stated = {}
    for name in names:
        if _PATH.fullmatch(name):
            stated[name] = "name" if name in own else "path"
        elif name in added:
            is_key = kind == "output" and name in own
            indexed = _INDEXED.fullmatch(name) and not is_key
            stated[name] = "index" if indexed else "name" if name in own else "order"
    rest = [name for name in names if name not in stated]
    shared = "index" if all(map(_INDEXED.fullmatch, rest)) else "order"
    shared = "name" if all(name in own for name in rest) else shared
    return {name: stated.get(name, shared) for name in names}


def _follow(kind: str, path: str, slots: Sequence[Slot]) -> int:
    for at, slot in enumerate(slots):
        if path in slot.paths:
            return at
    paths = [slot.paths[0] for slot in slots]
    raise LoadError(f"the config has {kind} '{path}', but the model's {kind}s are {paths}")


def _check_position(
    kind: str, name: str, position: int, slots: Sequence[Slot], any_case: bool
) -> None:
    own = [slot.name or slot.field for slot in slots]
    if position >= len(own):
        listed = f": {own}" if all(own) else ""
        raise LoadError(
            f"{kind} '{name}' stands for the model's {kind} number {position}, counting "
            f"from 0, but the model has only {len(own)}{listed}"
        )
    spellings = (name, name.lower()) if any_case else (name,)
    named = [at for at, each in enumerate(own) if each in spellings]
    if named and position not in named:
        raise LoadError(
            f"{kind} '{name}' would be matched by its position to '{own[position] or position}', "
            f"but by its name to the model's {kind} number {named[0]}, counting from 0; list "
            f"the {kind}s as the model does, {own}, or name each as NAME__<index>"
        )


def _refuse_other_key(name: str, position: int, own: Sequence[str | None]) -> None:
    """A key is its author's name for a result, so another name in its place is a mistake."""
    keys = [key for key in own if key]
    if name not in keys and keys and (position >= len(own) or own[position]):
        raise LoadError(
            f"the config has output '{name}', but the keys of the model's result are "
            f"{keys}{suggestion(name, keys)}"
        )
