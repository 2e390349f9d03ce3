"""Opens the kinds of file that torch saves. Their names do not tell them apart."""

import contextlib
import logging
import math
import os
import warnings
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.torch_version import TorchVersion
from torch.utils import _pytree as pytree

from inferlane.core.errors import LoadError
from inferlane.worker.runtimes.tensors.module import TensorInfo
from inferlane.worker.runtimes.torch import compiled, effects, nesting, source, state, storages
from inferlane.worker.runtimes.torch.program import Argument, Program
from inferlane.worker.runtimes.torch.tensors import DATATYPES


def load(file: Path, device: torch.device | None) -> Program:
    """`device` None leaves the weights where they were saved."""
    if file.suffix == ".py":
        return source.load(file, device)
    names = []
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        names = archive.namelist()
    if any("/aotinductor/" in f"/{name}" for name in names):
        _require_torch("2.8", file, "an AOTInductor package")
        return _aot_inductor(file, device)
    if any(name.endswith(("archive_format", "serialized_exported_program.json")) for name in names):
        _require_torch("2.6", file, "a torch.export file")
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


def _require_torch(lowest: str, file: Path, kind: str) -> None:
    # By release alone, since a vendor's 2.8.0a0 would count as older than 2.8.
    if TorchVersion(".".join(torch.__version__.split(".")[:2])) < lowest:
        raise LoadError(
            f"{file} is {kind}, which needs torch {lowest} or later, but this is torch "
            f"{torch.__version__}; upgrade it, or save the model as TorchScript"
        )


def _torchscript(file: Path, device: torch.device | None) -> Program:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the operator cannot act on TorchScript's deprecation
        module = torch.jit.load(file, map_location=device).eval()  # type: ignore[no-untyped-call]
    if not hasattr(module, "forward"):
        raise LoadError(f"the module in {file} has no forward method")
    declared = module.forward.schema.arguments[1:]
    arguments = [
        Argument(
            a.name,
            (f"ARGS[{at}]", f"KWARGS[{a.name}]"),
            a.has_default_value(),
            isinstance(a.type, torch.OptionalType),
        )
        for at, a in enumerate(declared)
    ]
    return Program(
        lambda arguments: module.forward(**arguments),
        lambda _: arguments,
        state.of_script(module),
        lambda: effects.of_script(module) or _if_stateful(state.of_script(module)),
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
    slots = nesting.argument_slots(in_spec, (call and call.forward_arg_names) or ())
    leaves: list[object] = []
    inputs = []
    for argument, slot in zip(given, slots, strict=True):
        if hasattr(argument, "value"):  # not a tensor at export, so it must be repeated as it was
            leaves.append(argument.value)
        else:
            example = examples[argument.name]
            info = _info(slot.name or argument.name, example)
            inputs.append(info._replace(max_rows=_max_rows(example, program.range_constraints)))
            leaves.append(Argument(info.name, slot.paths))
    returned = [examples.get(n) if isinstance(n, str) else n for n in signature.user_outputs]
    results = _results(returned, program.call_spec.out_spec)
    module, use = program.module(), state.of_export(program)
    obstacle = effects.of_export(program) or _if_stateful(use)
    return Program(
        _caller(module, leaves, in_spec),
        lambda _: [leaf for leaf in leaves if isinstance(leaf, Argument)],
        use,
        lambda: obstacle,
        storages.of_module(module),
        fixed_result=True,
        inputs=inputs,
        outputs=[_info(slot.name or "", value) for slot, value in results],
        results=tuple(slot for slot, _ in results),
    )


def _aot_inductor(file: Path, device: torch.device | None) -> Program:
    from torch.export.pt2_archive._package import AOTICompiledModel

    # Not `aoti_load_package`: to name this CPU it compiles test programs, for a minute or more.
    index = device.index if device and device.type == "cuda" else -1
    package: Any = AOTICompiledModel(
        torch._C._aoti.AOTIModelPackageLoader(str(file), "model", False, 1, index)
    )
    built_for = package.get_metadata().get("AOTI_DEVICE_KEY")
    if device is not None and built_for not in (None, device.type):
        kind = "KIND_GPU" if built_for == "cuda" else "KIND_CPU"
        raise LoadError(f"{file} was compiled for {built_for}; give its instance_group kind {kind}")
    in_spec, out_spec = map(pytree.treespec_loads, package.loader.get_call_spec())
    arguments = [
        Argument(slot.name or f"INPUT__{at}", slot.paths)
        for at, slot in enumerate(nesting.argument_slots(in_spec, ()))
    ]
    call, notes = _caller(package, arguments, in_spec), []
    inputs = compiled.read_inputs(file, [argument.name for argument in arguments])
    if not inputs:
        os.environ.setdefault("AOTI_RUNTIME_CHECK_INPUTS", "1")
        text = "does not list its inputs, so torch checks them, and may refuse a size of 0 or 1"
        notes.append((logging.WARNING, f"{file.name} {text}"))
    return Program(
        lambda values: call(compiled.conform(inputs, values)),
        lambda _: arguments,
        # A package does not tell whether it has state, but it never returns its own memory.
        state.StateUse(writes=True, exposes=False),
        lambda: "an AOTInductor package waits for its own events; save it with torch.export.save",
        fixed_result=True,
        results=tuple(slot for slot, _ in _results(range(out_spec.num_leaves), out_spec)),
        compiled_for={each.info.name: each.info for each in inputs},
        notes=notes,
    )


def _if_stateful(use: state.StateUse) -> str | None:
    return "it may change its own attributes or buffers" if use.writes else None


def _results(leaves: Sequence[object], out_spec: Any) -> list[nesting.Item]:
    return nesting.flatten(pytree.tree_unflatten(leaves, out_spec), fixed=True)


def _caller(
    module: Callable[..., Any], leaves: Sequence[object], in_spec: Any
) -> Callable[[dict[str, Any]], Any]:
    def call(arguments: dict[str, Any]) -> Any:
        values = [arguments[leaf.name] if isinstance(leaf, Argument) else leaf for leaf in leaves]
        positional, keywords = pytree.tree_unflatten(values, in_spec)
        return module(*positional, **keywords)

    return call


def _info(name: str, example: object) -> TensorInfo:
    if not isinstance(example, torch.Tensor) or example.dtype not in DATATYPES:
        return TensorInfo(name, "", None)
    shape = tuple(size if isinstance(size, int) else -1 for size in example.shape)
    return TensorInfo(name, DATATYPES[example.dtype], shape)


def _max_rows(example: object, ranges: dict[Any, Any]) -> int | None:
    rows: Any = example.shape[0] if isinstance(example, torch.Tensor) and example.dim() else None
    bounds = ranges.get(rows.node.expr) if isinstance(rows, torch.SymInt) else None
    return int(bounds.upper) if bounds is not None and math.isfinite(bounds.upper) else None
