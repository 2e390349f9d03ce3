"""Opens the kinds of file that torch saves. Their names do not tell them apart."""

import contextlib
import math
import warnings
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from inferlane.core.errors import LoadError
from inferlane.runtimes.tensors.module import Port
from inferlane.runtimes.torch import nesting, source, state, storages
from inferlane.runtimes.torch.program import Argument, Program
from inferlane.runtimes.torch.tensors import DATATYPES


def load(file: Path, device: torch.device | None) -> Program:
    """`device` None leaves the weights where they were saved."""
    if file.suffix == ".py":
        return source.load(file, device)
    names = []
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        names = archive.namelist()
    if any("/aotinductor/" in f"/{name}" for name in names):
        return _aot_inductor(file, device)
    if any(name.endswith(("archive_format", "serialized_exported_program.json")) for name in names):
        return _exported(file, device)
    if any(name.endswith("constants.pkl") for name in names):
        return _torchscript(file, device)
    if (code := file.with_name("model.py")).exists():
        return source.load(code, device, file)
    if any(name.endswith("data.pkl") for name in names):
        raise LoadError(
            f"{file} was written by torch.save, so it holds a state dict or a pickled module and "
            "not a program. Save the model with torch.export.save or torch.jit.save, or put its "
            "class in a model.py beside a state dict"
        )
    raise LoadError(f"{file} is not TorchScript, a torch.export file or an AOTInductor package")


def _torchscript(file: Path, device: torch.device | None) -> Program:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # deprecated, which whoever serves the file cannot mend
        module = torch.jit.load(file, map_location=device).eval()  # type: ignore[no-untyped-call]
    if not hasattr(module, "forward"):
        raise LoadError(f"the module in {file} has no forward method")
    declared = module.forward.schema.arguments[1:]
    arguments = [
        Argument(a.name, a.has_default_value(), isinstance(a.type, torch.OptionalType))
        for a in declared
    ]
    return Program(
        lambda arguments: module.forward(**arguments),
        lambda _: arguments,
        state.of_script(module),
        storages.of_script(module),
        takes_dict=len(declared) == 1 and isinstance(declared[0].type, torch.DictType),
    )


def _exported(file: Path, device: torch.device | None) -> Program:
    from torch.export.passes import move_to_device_pass

    with file.open("rb") as stream:  # by name, torch insists on the suffix .pt2
        program = torch.export.load(stream)
    if device is not None:
        program = move_to_device_pass(program, device)
    signature = program.graph_signature
    examples = {node.name: node.meta.get("val") for node in program.graph.nodes}
    in_spec = program.call_spec.in_spec
    given = [
        spec.arg
        for spec in signature.input_specs
        if spec.kind == torch.export.graph_signature.InputKind.USER_INPUT
    ]
    # The graph's own names will not do: export lowercases them and joins keys to them.
    call = program.module_call_graph[0].signature
    names = nesting.argument_names(in_spec, (call and call.forward_arg_names) or ())
    leaves: list[object] = []
    inputs = []
    for argument, name in zip(given, names, strict=True):
        if hasattr(argument, "value"):  # not a tensor at export, so it must be repeated as it was
            leaves.append(argument.value)
        else:
            example = examples[argument.name]
            port = _port(name or argument.name, example)
            inputs.append(port._replace(max_rows=_max_rows(example, program.range_constraints)))
            leaves.append(_Input(port.name))
    returned = [examples.get(n) if isinstance(n, str) else n for n in signature.user_outputs]
    results = pytree.tree_unflatten(returned, program.call_spec.out_spec)
    module = program.module()
    return Program(
        _caller(module, leaves, in_spec),
        lambda _: [Argument(port.name) for port in inputs],
        state.of_export(program),
        storages.of_module(module),
        fixed_result=True,
        inputs=inputs,
        outputs=[_port(key or "", value) for key, value in nesting.flatten(results, fixed=True)],
    )


def _aot_inductor(file: Path, device: torch.device | None) -> Program:
    from torch.export.pt2_archive._package import AOTICompiledModel

    # Not `aoti_load_package`: to name this CPU it compiles test programs, for a minute or more.
    index = device.index if device and device.type == "cuda" else -1
    compiled: Any = AOTICompiledModel(
        torch._C._aoti.AOTIModelPackageLoader(str(file), "model", False, 1, index)
    )
    built_for = compiled.get_metadata().get("AOTI_DEVICE_KEY")
    if device is not None and built_for not in (None, device.type):
        kind = "KIND_GPU" if built_for == "cuda" else "KIND_CPU"
        raise LoadError(f"{file} was compiled for {built_for}; give its instance_group kind {kind}")
    in_spec = pytree.treespec_loads(compiled.loader.get_call_spec()[0])
    names = [name or f"INPUT__{at}" for at, name in enumerate(nesting.argument_names(in_spec, ()))]
    return Program(
        _caller(compiled, [_Input(name) for name in names], in_spec),
        lambda _: [Argument(name) for name in names],
        # A package does not tell whether it has state, but it never returns its own memory.
        state.StateUse(writes=True, exposes=False),
        fixed_result=True,
    )


@dataclass(frozen=True)
class _Input:
    name: str


def _caller(
    module: Callable[..., Any], leaves: Sequence[object], in_spec: Any
) -> Callable[[dict[str, Any]], Any]:
    def call(arguments: dict[str, Any]) -> Any:
        values = [arguments[leaf.name] if isinstance(leaf, _Input) else leaf for leaf in leaves]
        positional, keywords = pytree.tree_unflatten(values, in_spec)
        return module(*positional, **keywords)

    return call


def _port(name: str, example: object) -> Port:
    if not isinstance(example, torch.Tensor) or example.dtype not in DATATYPES:
        return Port(name, "", None)
    shape = tuple(size if isinstance(size, int) else -1 for size in example.shape)
    return Port(name, DATATYPES[example.dtype], shape)


def _max_rows(example: object, ranges: dict[Any, Any]) -> int | None:
    rows: Any = example.shape[0] if isinstance(example, torch.Tensor) and example.dim() else None
    bounds = ranges.get(rows.node.expr) if isinstance(rows, torch.SymInt) else None
    return int(bounds.upper) if bounds is not None and math.isfinite(bounds.upper) else None
