"""A torch model of any format, behind `Module`."""

import logging
import math
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from inferlane.core.arrays import Array
from inferlane.core.datatypes import BYTES
from inferlane.core.errors import Code, InferenceError, LoadError, invalid
from inferlane.devices.base import Stream
from inferlane.runtimes.base import Config, Instance, NamedArrays, Services
from inferlane.runtimes.tensors.files import load_once
from inferlane.runtimes.tensors.module import Port, Signature, parameter
from inferlane.runtimes.torch import formats, naming, nesting, storages
from inferlane.runtimes.torch.program import Argument, Program
from inferlane.runtimes.torch.tensors import from_torch, to_torch

_USED = (
    "DISABLE_OPTIMIZED_EXECUTION",
    "ENABLE_WEIGHT_SHARING",
    "INFERENCE_MODE",
    "INTRA_OP_THREAD_COUNT",
)
_DEFAULT_THREADS = torch.get_num_threads()  # before any model has set it


class TorchModule:
    takes_device_tensors = True

    _program: Program

    def __init__(self, instance: Instance, services: Services) -> None:
        self._instance = instance
        self._services = services
        self._arguments: dict[str, Argument] = {}
        self._dict_argument: str | None = None
        self._outputs: list[str] = []
        self._text_shapes: dict[str, tuple[int, ...]] = {}
        self._inference_mode = self._optimized = True
        self._batched = False
        self._threads: int | None = None
        self._this_thread = threading.local()

    def describe(self, config: Config) -> Signature | None:
        program = self._load(config)
        if program.inputs is None or program.outputs is None:
            return None
        return Signature(
            _renamed("input", program.inputs, config), _renamed("output", program.outputs, config)
        )

    def prepare(self, config: Config) -> None:
        program = self._load(config)
        names = [tensor["name"] for tensor in config["input"]]
        declared = program.arguments(names)
        if program.takes_dict:
            self._dict_argument = declared[0].name
        else:
            positions = naming.match("input", names, [argument.name for argument in declared])
            self._arguments = {name: declared[at] for name, at in positions.items()}
            given = self._arguments.values()
            if missing := [a.name for a in declared if not a.has_default and a not in given]:
                raise LoadError(f"the model takes the arguments {missing}, which the config lacks")
        self._outputs = [tensor["name"] for tensor in config["output"]]
        self._batched = config["max_batch_size"] > 0
        for tensor in config["output"]:
            dims = tensor["reshape"]["shape"] if "reshape" in tensor else tensor["dims"]
            self._text_shapes[tensor["name"]] = tuple(dims)
        self._inference_mode = _flag(config, "INFERENCE_MODE") is not False
        self._optimized = not _flag(config, "DISABLE_OPTIMIZED_EXECUTION")
        if threads := parameter(config, "INTRA_OP_THREAD_COUNT"):
            if not (threads.isascii() and threads.isdigit() and int(threads)):
                raise LoadError(f"INTRA_OP_THREAD_COUNT must be 1 or more, got '{threads}'")
            self._threads = int(threads)
        elif self._services.shares_worker:  # where the environment may be another model's
            instance = self._instance
            self._threads = _DEFAULT_THREADS if instance.user_set_threads else instance.threads
        for key in config["parameters"]:
            if key not in _USED and not key.startswith("inferlane."):
                self._services.log(logging.WARNING, f"parameter {key} has no effect")

    def run(
        self, inputs: Mapping[str, Array], outputs: tuple[str, ...], stream: Stream | None
    ) -> NamedArrays:
        program = self._program
        self._size_thread_pool()
        arguments = self._bind({name: to_torch(name, array) for name, array in inputs.items()})
        rows = next((array.shape[0] for array in inputs.values()), 1) if self._batched else None
        # Both modes belong to the thread, and the one that runs the model may not have loaded it.
        mode = torch.inference_mode() if self._inference_mode else torch.no_grad()
        with mode, torch.jit.optimized_execution(self._optimized):  # type: ignore[attr-defined]
            results = nesting.flatten(program.call(arguments), fixed=program.fixed_result)
            try:
                positions = naming.match("output", self._outputs, [key for key, _ in results])
            except LoadError as error:
                raise InferenceError(Code.INTERNAL, str(error)) from None
            return [(n, self._output(n, results[positions[n]][1], rows, stream)) for n in outputs]

    def _size_thread_pool(self) -> None:
        """The count belongs to the thread, which on first use takes the last that anyone set."""
        if self._threads and not hasattr(self._this_thread, "sized"):
            self._this_thread.sized = True
            torch.get_num_threads()  # is that first use
            torch.set_num_threads(self._threads)

    def _bind(self, values: dict[str, Any]) -> dict[str, Any]:
        if self._dict_argument:
            return {self._dict_argument: values}
        arguments = {}
        for name, argument in self._arguments.items():
            if name in values or (argument.takes_none and not argument.has_default):
                arguments[argument.name] = values.get(name)
            elif not argument.has_default:
                raise invalid(f"input '{name}' is optional in the config, but the model needs it")
        return arguments

    def _output(self, name: str, value: Any, rows: int | None, stream: Stream | None) -> Array:
        program = self._program
        is_own = isinstance(value, torch.Tensor) and storages.address(value) in program.storages
        array = from_torch(name, value, copy=is_own or program.state.exposes)
        if array.datatype == BYTES:
            return _shaped(name, array, self._text_shapes[name], rows)
        if stream is None and isinstance(value, torch.Tensor) and value.is_cuda:
            return self._services.devices.receive(array)  # KIND_MODEL: it placed itself
        return array

    def _load(self, config: Config) -> Program:
        if not hasattr(self, "_program"):
            instance = self._instance
            file = Path(instance.file)
            devices = {"CPU": "cpu", "GPU": f"cuda:{instance.device_id}"}
            device = torch.device(devices[instance.kind]) if instance.kind in devices else None
            forced = _flag(config, "ENABLE_WEIGHT_SHARING")

            def load() -> Program:
                program = formats.load(file, device)
                if instance.kind == "GPU":  # lanes read the weights on streams of their own
                    torch.cuda.current_stream(device).synchronize()
                return program

            def share(program: Program) -> bool:
                return not program.state.writes if forced is None else forced

            self._program = load_once(file, device, load, share)
        return self._program


def _shaped(name: str, flat: Array, dims: tuple[int, ...], rows: int | None) -> Array:
    """A List[str] in the shape that the config gives it."""
    shape = dims if rows is None else (rows, *dims)
    if shape.count(-1) > 1:
        return flat
    count, known = flat.shape[0], math.prod(size for size in shape if size != -1)
    shape = tuple(count // max(known, 1) if size == -1 else size for size in shape)
    if math.prod(shape) != count:
        each = "" if rows is None else f" for each of {rows} rows"
        message = f"output '{name}' has {count} strings, which do not fill {list(dims)}{each}"
        raise InferenceError(Code.INTERNAL, message)
    return flat.reshaped(shape)


def _renamed(kind: str, ports: list[Port], config: Config) -> list[Port]:
    names = [tensor["name"] for tensor in config[kind]]
    own = [port.name or f"{kind.upper()}__{at}" for at, port in enumerate(ports)]
    positions = naming.match(kind, names, [port.name or None for port in ports])
    renamed = [ports[at]._replace(name=name) for name, at in positions.items()]
    if kind == "input" or not names:
        rest = [at for at in range(len(ports)) if at not in positions.values()]
        renamed += [ports[at]._replace(name=own[at]) for at in rest if ports[at].datatype]
    for port in renamed:
        if not port.datatype:
            raise LoadError(f"{kind} '{port.name}' is not a tensor of a type that can be served")
    return renamed


def _flag(config: Config, key: str) -> bool | None:
    value = parameter(config, key)
    if value is not None and value.lower() not in ("true", "false", "1", "0", "on", "off"):
        raise LoadError(f"parameter {key} must be true or false, got '{value}'")
    return None if value is None else value.lower() in ("true", "1", "on")
