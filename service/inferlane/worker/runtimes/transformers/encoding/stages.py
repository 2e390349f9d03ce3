"""The stages of sentence-transformers that turn a text's hidden states into its embedding."""

import pkgutil
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import safetensors.torch
import torch

from inferlane.core.errors import LoadError
from inferlane.worker.runtimes.transformers.encoding.pooling import Pooling
from inferlane.worker.runtimes.transformers.folder import Stage, read_json, unsupported_stage

Function: TypeAlias = Callable[[torch.Tensor], torch.Tensor]


def read_stages(
    stages: Sequence[Stage], default_mode: str, device: torch.device, trust_remote_code: bool
) -> tuple[Pooling, list[Function]]:
    """The pooling, and the functions that follow it."""
    stages = [stage for stage in stages if stage.kind != "Dropout"]
    if not stages:
        return Pooling({"pooling_mode": default_mode}), []
    if stages[0].kind != "Pooling":
        raise unsupported_stage(stages[0])
    functions: list[Function] = []
    for stage in stages[1:]:
        names = read_json(stage.folder / "config.json")
        tensors = {names.get(f"module_{side}_name") for side in ("input", "output")}
        if stage.kind not in ("Dense", "Normalize") or tensors - {None, "sentence_embedding"}:
            raise unsupported_stage(stage)
        is_dense = stage.kind == "Dense"
        functions.append(
            _dense(stage, device, trust_remote_code) if is_dense else torch.nn.functional.normalize
        )
    return Pooling(_required_config(stages[0])), functions


def activation(import_path: str, trust_remote_code: bool) -> Function:
    """A model's files name it, so only torch's own layers are taken on trust."""
    if trust_remote_code or import_path.startswith("torch.nn."):
        kind = pkgutil.resolve_name(import_path)
        if trust_remote_code or (isinstance(kind, type) and issubclass(kind, torch.nn.Module)):
            function: Function = kind()
            return function
    raise LoadError(
        f"the activation {import_path} is not a layer of torch.nn. If you trust it, serve the "
        "model with --trust-remote-code, or set inferlane.trust_remote_code to true"
    )


def _required_config(stage: Stage) -> dict[str, Any]:
    if not (config := read_json(stage.folder / "config.json")):
        raise LoadError(f"the {stage.kind} stage needs {stage.folder / 'config.json'}")
    return dict(config)


def _dense(stage: Stage, device: torch.device, trust_remote_code: bool) -> Function:
    config = _required_config(stage)
    activate = activation(config.get("activation_function", "torch.nn.Tanh"), trust_remote_code)
    if (file := stage.folder / "model.safetensors").exists():
        saved = safetensors.torch.load_file(file)
    else:
        saved = torch.load(stage.folder / "pytorch_model.bin", "cpu", weights_only=True)
    weights = {name: tensor.to(device, torch.float32, copy=True) for name, tensor in saved.items()}
    linear = torch.nn.functional.linear

    def dense(vectors: torch.Tensor) -> torch.Tensor:
        result = activate(linear(vectors, weights["linear.weight"], weights.get("linear.bias")))
        if not config.get("use_residual"):
            return result
        projection = weights.get("residual.weight")
        return result + (vectors if projection is None else linear(vectors, projection))

    return dense
