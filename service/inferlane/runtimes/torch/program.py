"""What every kind of torch file is opened as."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from inferlane.runtimes.tensors.module import Port
from inferlane.runtimes.torch.state import StateUse


@dataclass(frozen=True)
class Argument:
    name: str
    has_default: bool = False
    takes_none: bool = False


@dataclass
class Program:
    call: Callable[[dict[str, Any]], Any]  # takes the arguments by name
    arguments: Callable[[Sequence[str]], list[Argument]]  # `*args` grows to fit a config's inputs
    state: StateUse
    storages: frozenset[int] = frozenset()  # where the module's own tensors are
    takes_dict: bool = False  # one Dict[str, Tensor] that holds every input
    fixed_result: bool = False  # a list in its result has the same length every time
    inputs: list[Port] | None = None
    outputs: list[Port] | None = None  # named only where the model returns a dict
