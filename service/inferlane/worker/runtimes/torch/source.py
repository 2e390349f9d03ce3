"""A `torch.nn.Module` that is defined in a model.py, with its state dict beside it."""

import inspect
import logging
import os
import pickle
import re
from collections.abc import Sequence
from inspect import Parameter
from pathlib import Path
from typing import Any

import torch

from inferlane.core.errors import LoadError
from inferlane.worker.runtimes.namespaces import Namespace
from inferlane.worker.runtimes.tensors.files import refuse_placeholder
from inferlane.worker.runtimes.torch import state
from inferlane.worker.runtimes.torch.program import Argument, Program


def load(file: Path, device: torch.device | None, weights: Path | None = None) -> Program:
    source = Namespace(file, file.parent.parent).import_model()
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
    # Triton reads the first. A link to nothing counts, so that it fails the load.
    candidates = file.with_suffix(".pt"), file.with_name("model.pt")
    weights = weights or next(filter(os.path.lexists, candidates), None)
    label, notes = f"{classes[0].__name__} of {file.name}", []
    if weights:
        notes.append((logging.INFO, f"{label} has the weights in {weights.name}"))
        refuse_placeholder(weights)
        try:
            module.load_state_dict(torch.load(weights, map_location="cpu", weights_only=True))
        except pickle.UnpicklingError:
            raise LoadError(
                f"{weights} holds more than weights, and loading it would run its code; "
                "save module.state_dict() in its place"
            ) from None
    elif module.state_dict():
        missing = f"there is no {candidates[0].name}, so {label} is untrained"
        notes.append((logging.WARNING, f"{missing}, unless it loads its own weights"))
    forward = _Forward(module.to(device).eval())
    obstacle = f"a replay would skip the Python code of {file.name}; save it with torch.export"
    return Program(forward.call, forward.arguments, state.UNKNOWN, lambda: obstacle, notes=notes)


class _Forward:
    """Calls a module with arguments by name. The items of `*args` are named `*0`, `*1` and on."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        declared = inspect.signature(module.forward).parameters.values()
        self._kinds = {parameter.kind for parameter in declared}
        self._positional = [p for p in declared if p.kind < Parameter.VAR_POSITIONAL]
        self._keywords = [p for p in declared if p.kind == Parameter.KEYWORD_ONLY]

    def arguments(self, inputs: Sequence[str]) -> list[Argument]:
        positional = [_argument(p, f"ARGS[{at}]") for at, p in enumerate(self._positional)]
        keywords = [_argument(p) for p in self._keywords]
        if Parameter.VAR_KEYWORD in self._kinds:
            known = {path for a in positional + keywords for path in a.paths}
            stated = [re.fullmatch(r"KWARGS\[(.*)\]", name) for name in inputs if name not in known]
            keywords += [Argument(m[1], (m[0],), has_default=True) for m in stated if m]
        unnamed = [n for n in inputs if all(n not in (a.name, *a.paths) for a in keywords)]
        spare = len(unnamed) - len(positional)
        if Parameter.VAR_POSITIONAL in self._kinds:
            paths = [f"ARGS[{len(positional) + at}]" for at in range(spare)]
            positional += [Argument(f"*{at}", (p,), takes_none=True) for at, p in enumerate(paths)]
        elif Parameter.VAR_KEYWORD in self._kinds and spare > 0:
            others = [n for n in unnamed if all(n not in (a.name, *a.paths) for a in positional)]
            keywords += [Argument(name, (f"KWARGS[{name}]",), has_default=True) for name in others]
        return positional + keywords

    def call(self, arguments: dict[str, Any]) -> Any:
        if "*0" not in arguments and Parameter.POSITIONAL_ONLY not in self._kinds:
            return self._module(**arguments)
        keywords = dict(arguments)
        positional = [keywords.pop(p.name, p.default) for p in self._positional]
        spare = sum(name.startswith("*") for name in keywords)
        positional += [keywords.pop(f"*{at}") for at in range(spare)]
        return self._module(*positional, **keywords)


def _argument(parameter: Parameter, *paths: str) -> Argument:
    name, has_default = parameter.name, parameter.default is not parameter.empty
    return Argument(name, (*paths, f"KWARGS[{name}]"), has_default, takes_none=True)
