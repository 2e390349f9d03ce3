"""A `torch.nn.Module` that is defined in a model.py, with its state dict beside it."""

import inspect
import pickle
from collections.abc import Sequence
from inspect import Parameter
from pathlib import Path
from typing import Any

import torch

from inferlane.core.errors import LoadError
from inferlane.runtimes.namespaces import Namespace
from inferlane.runtimes.tensors.files import refuse_placeholder
from inferlane.runtimes.torch import state
from inferlane.runtimes.torch.program import Argument, Program


def load(file: Path, device: torch.device | None, weights: Path | None = None) -> Program:
    source = Namespace(file).import_model()
    classes = [
        value
        for value in vars(source).values()
        if inspect.isclass(value)
        and issubclass(value, torch.nn.Module)
        and value.__module__ == source.__name__
    ]
    if len(classes) != 1:
        raise LoadError(
            f"{file} must define exactly one torch.nn.Module, but has "
            f"{[cls.__name__ for cls in classes]}; import any others from a file beside it"
        )
    module = classes[0]()
    if (weights := weights or file.with_name("model.pt")).exists():
        refuse_placeholder(weights)
        try:
            module.load_state_dict(torch.load(weights, map_location="cpu", weights_only=True))
        except pickle.UnpicklingError:
            raise LoadError(
                f"{weights} holds more than weights, and loading it would run its code; "
                "save module.state_dict() in its place"
            ) from None
    forward = _Forward(module.to(device).eval())
    return Program(forward.call, forward.arguments, state.UNKNOWN)


class _Forward:
    """Calls a module with arguments by name. The items of `*args` are named `*0`, `*1` and on."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        declared = inspect.signature(module.forward).parameters.values()
        self._kinds = {parameter.kind for parameter in declared}
        self._positional = [p for p in declared if p.kind < Parameter.VAR_POSITIONAL]
        self._keywords = [p for p in declared if p.kind == Parameter.KEYWORD_ONLY]

    def arguments(self, inputs: Sequence[str]) -> list[Argument]:
        positional, keywords = (
            [Argument(p.name, p.default is not p.empty, takes_none=True) for p in parameters]
            for parameters in (self._positional, self._keywords)
        )
        unnamed = [name for name in inputs if all(name != a.name for a in keywords)]
        spare = len(unnamed) - len(positional)
        if Parameter.VAR_POSITIONAL in self._kinds:
            positional += [Argument(f"*{at}", takes_none=True) for at in range(spare)]
        elif Parameter.VAR_KEYWORD in self._kinds and spare > 0:
            others = [name for name in unnamed if all(name != a.name for a in positional)]
            keywords += [Argument(name, has_default=True) for name in others]
        return positional + keywords

    def call(self, arguments: dict[str, Any]) -> Any:
        if "*0" not in arguments and Parameter.POSITIONAL_ONLY not in self._kinds:
            return self._module(**arguments)
        keywords = dict(arguments)
        positional = [keywords.pop(p.name, p.default) for p in self._positional]
        spare = sum(name.startswith("*") for name in keywords)
        positional += [keywords.pop(f"*{at}") for at in range(spare)]
        return self._module(*positional, **keywords)
