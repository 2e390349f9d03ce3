"""Decides which models fit together, and which must leave for others."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple


class Limits(NamedTuple):
    """0 means no limit."""

    models: int = 0
    nbytes: int = 0
    idle_seconds: float = 0.0


class Size(NamedTuple):
    nbytes: int = 0
    calls_models: bool = False


Sizes = Mapping[str, Size]


def fits(present: Sizes, needed: Sizes, limits: Limits) -> bool:
    """Whether the needed models may be loaded beside those that are present.

    Models that call others leave one place free. Otherwise each could hold a place while it waits
    for a model that has none. Memory is only an estimate, so it never keeps a lone model out.
    """
    together = {**needed, **present}
    if limits.models:
        callers = {name for name, size in together.items() if size.calls_models}
        adds_a_caller = any(size.calls_models for n, size in needed.items() if n not in present)
        if len(together) > limits.models:
            return False
        if adds_a_caller and len(callers) >= limits.models and not callers <= needed.keys():
            return False
    nbytes = sum(size.nbytes for size in together.values())
    return not limits.nbytes or nbytes <= limits.nbytes or len(together) == len(needed)


def choose_victims(
    present: Sizes, needed: Sizes, idle: Iterable[str], limits: Limits
) -> list[str] | None:
    """The idle models that must leave, or None if that would not be enough.

    `idle` starts with the one that was used least recently, and is read only as far as needed.
    """
    staying, victims, candidates = dict(present), [], iter(idle)
    while not fits(staying, needed, limits):
        if (name := next(candidates, None)) is None:
            return None
        if name not in needed:
            victims.append(name)
            del staying[name]
    for name in reversed(victims[:-1]):  # a later victim may have made room enough by itself
        if fits({**staying, name: present[name]}, needed, limits):
            staying[name] = present[name]
            victims.remove(name)
    return victims
