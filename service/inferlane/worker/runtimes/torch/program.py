"""What every kind of torch file is opened as."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from inferlane.worker.runtimes.tensors.module import TensorInfo
from inferlane.worker.runtimes.torch.naming import Slot
from inferlane.worker.runtimes.torch.state import StateUse


@dataclass(frozen=True)
class Argument:
    name: str
    paths: tuple[str, ...]  # as in a `Slot`
    has_default: bool = False
    takes_none: bool = False


@dataclass
class Program:
    call: Callable[[dict[str, Any]], Any]  # takes the arguments by name
    arguments: Callable[[Sequence[str]], list[Argument]]  # `*args` grows to fit a config's inputs
    state: StateUse
    # Why a CUDA graph cannot stand in for it, or None if one can.
    why_not_capturable: Callable[[], str | None]
    storages: frozenset[int] = frozenset()  # where the module's own tensors are
    takes_dict: bool = False  # one Dict[str, Tensor] that holds every input
    fixed_result: bool = False  # a list in its result has the same length every time
    inputs: list[TensorInfo] | None = None
    outputs: list[TensorInfo] | None = None  # named only where the model returns a dict
    results: tuple[Slot, ...] | None = None  # None if they are not known until it runs
    # The inputs that compiled code takes, by argument. It refuses a request with any others.
    compiled_for: dict[str, TensorInfo] = field(default_factory=dict)
    notes: list[tuple[int, str]] = field(default_factory=list)  # to log at load, with their levels
