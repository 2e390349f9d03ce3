"""Opens the kinds of file that torch saves. Their names do not tell them apart."""

import contextlib
import inspect
import pickle
import warnings
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from inferlane.core.errors import LoadError
from inferlane.runtimes.namespaces import Namespace
from inferlane.runtimes.tensors.files import refuse_placeholder
from inferlane.runtimes.tensors.module import Port
from inferlane.runtimes.torch import state
from inferlane.runtimes.torch.tensors import DATATYPES


@dataclass
class Program:
    call: Callable[[dict[str, Any]], Any]  # takes the arguments by name
    arguments: list[str]
    required: list[str]
    state: state.StateUse
    takes_dict: bool = False  # one Dict[str, Tensor] that holds every input
    inputs: list[Port] | None = None
    outputs: list[Port] | None = None  # named only where the model returns a dict


def load(file: Path, device: torch.device | None) -> Program:
    """`device` None leaves the weights where they were saved."""
    if file.suffix == ".py":
        return _from_source(file, device)
    names = []
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        names = archive.namelist()
    if any("/aotinductor/" in f"/{name}" for name in names):
        return _aot_inductor(file, device)
    if any(name.endswith(("archive_format", "serialized_exported_program.json")) for name in names):
        return _exported(file, device)
    if any(name.endswith("constants.pkl") for name in names):
        return _torchscript(file, device)
    if (source := file.with_name("model.py")).exists():
        return _from_source(source, device, file)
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
    return Program(
        lambda arguments: module.forward(**arguments),
        [argument.name for argument in declared],
        [argument.name for argument in declared if not argument.has_default_value()],
        state.of_script(module),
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
    # An argument that was not a tensor at export is part of the program, and must be repeated.
    leaves = [
        spec.arg.value if hasattr(spec.arg, "value") else _Input(spec.arg.name)
        for spec in signature.input_specs
        if spec.kind == torch.export.graph_signature.InputKind.USER_INPUT
    ]
    names = [leaf.name for leaf in leaves if isinstance(leaf, _Input)]
    returned = [examples.get(n) if isinstance(n, str) else n for n in signature.user_outputs]
    results = pytree.tree_unflatten(returned, program.call_spec.out_spec)
    return Program(
        _caller(program.module(), leaves, program.call_spec.in_spec),
        names,
        names,
        state.of_export(program),
        inputs=[_port(name, examples[name]) for name in names],
        outputs=[_port(key or "", example) for key, example in flatten(results)],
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
    layout = pytree.tree_unflatten(range(in_spec.num_leaves), in_spec)
    keywords = {index: key for key, index in flatten(layout[1]) if key}
    names = [keywords.get(index, f"INPUT__{index}") for index in range(in_spec.num_leaves)]
    # A package does not tell whether it has state, but it never returns its own memory.
    use = state.StateUse(writes=True, exposes=False)
    return Program(_caller(compiled, [_Input(n) for n in names], in_spec), names, names, use)


def _from_source(file: Path, device: torch.device | None, weights: Path | None = None) -> Program:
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
    module = module.to(device).eval()
    declared = [
        argument
        for argument in inspect.signature(module.forward).parameters.values()
        if argument.kind in (argument.POSITIONAL_OR_KEYWORD, argument.KEYWORD_ONLY)
    ]
    return Program(
        lambda arguments: module(**arguments),
        [argument.name for argument in declared],
        [argument.name for argument in declared if argument.default is argument.empty],
        state.UNKNOWN,
    )


def flatten(result: Any) -> list[tuple[str | None, Any]]:
    """A model's results in order, each with its key if a dict gave it one."""
    if isinstance(result, dict):
        return [
            (str(key) if value is leaf else inner, leaf)
            for key, value in result.items()
            for inner, leaf in flatten(value)
        ]
    is_text = isinstance(result, list) and all(isinstance(item, str) for item in result)
    if isinstance(result, tuple | list) and not is_text:
        return [pair for item in result for pair in flatten(item)]
    return [(None, result)]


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
