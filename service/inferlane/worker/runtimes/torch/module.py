"""A torch model of any format, behind `Module`."""

import logging
import math
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from inferlane.core.arrays import Array
from inferlane.core.datatypes import BYTES
from inferlane.core.errors import Code, InferenceError, LoadError, invalid
from inferlane.worker.devices.base import Stream
from inferlane.worker.devices.cuda_graphs import CudaGraphPool
from inferlane.worker.runtimes.base import Config, Instance, NamedArrays, Services, parameter
from inferlane.worker.runtimes.tensors.files import load_once
from inferlane.worker.runtimes.tensors.graphs import GraphedModule
from inferlane.worker.runtimes.tensors.module import (
    Signature,
    TensorInfo,
    warn_of_unused_parameters,
)
from inferlane.worker.runtimes.tensors.signature import check_tensor, model_dims, sequence_names
from inferlane.worker.runtimes.torch import formats, naming, nesting, storages
from inferlane.worker.runtimes.torch.naming import Slot
from inferlane.worker.runtimes.torch.program import Argument, Program
from inferlane.worker.runtimes.torch.tensors import from_torch, to_torch

_USED = (
    "DISABLE_OPTIMIZED_EXECUTION",
    "ENABLE_WEIGHT_SHARING",
    "INFERENCE_MODE",
    "INTRA_OP_THREAD_COUNT",
)
_DEFAULT_THREADS = torch.get_num_threads()  # before any model has set it


def open_module(instance: Instance, services: Services) -> GraphedModule:
    return GraphedModule(TorchModule(instance, services), instance, services, CudaGraphPool)


class TorchModule:
    takes_device_tensors = True

    _program: Program

    def __init__(self, instance: Instance, services: Services) -> None:
        self._instance = instance
        self._services = services
        self._arguments: dict[str, Argument] = {}
        self._dict_argument: str | None = None
        self._threads: int | None = None
        self._this_thread = threading.local()

    def describe(self, config: Config) -> Signature | None:
        program = self._load(config)
        if program.inputs is None or program.outputs is None or program.results is None:
            return None
        return Signature(
            _renamed("input", program.inputs, _slots(program.arguments(())), config),
            _renamed("output", program.outputs, program.results, config),
        )

    def prepare(self, config: Config) -> None:
        program = self._load(config)
        for level, text in program.notes:
            self._services.log(level, text)
        self._batched = config["max_batch_size"] > 0
        self._added = sequence_names(config)
        self._match_inputs(config)
        self._outputs = _names("output", config)
        self._log_matching("output", self._outputs, program.results)
        self._text_shapes = {tensor["name"]: model_dims(tensor) for tensor in config["output"]}
        self._inference_mode = _flag(config, "INFERENCE_MODE") is not False
        self._optimized = not _flag(config, "DISABLE_OPTIMIZED_EXECUTION")
        if threads := parameter(config, "INTRA_OP_THREAD_COUNT"):
            if not (threads.isascii() and threads.isdigit() and int(threads)):
                raise LoadError(f"INTRA_OP_THREAD_COUNT must be 1 or more, got '{threads}'")
            self._threads = int(threads)
        elif self._services.shares_worker:  # its environment may have been set for another model
            instance = self._instance
            self._threads = _DEFAULT_THREADS if instance.user_set_threads else instance.threads
        warn_of_unused_parameters(config, _USED, self._services)

    def why_not_capturable(self) -> str | None:
        if not hasattr(torch._C, "_cuda_endAllocateToPool"):  # it cleans up after a failed capture
            return f"that needs torch 2.8 or later, but this is torch {torch.__version__}"
        return self._program.why_not_capturable()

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
                slots = tuple([slot for slot, _ in results])
                matches = naming.match("output", self._outputs, slots, self._added)
            except LoadError as error:
                raise InferenceError(Code.INTERNAL, str(error)) from None
            values = [(name, results[matches[name].position][1]) for name in outputs]
            return [(name, self._output(name, value, rows, stream)) for name, value in values]

    def _match_inputs(self, config: Config) -> None:
        program, names = self._program, _names("input", config)
        declared = program.arguments(names)
        if program.takes_dict:
            self._dict_argument = declared[0].name
            self._services.log(logging.INFO, f"inputs: each is a key of {self._dict_argument}")
            return
        matches = naming.match("input", names, _slots(declared), self._added)
        self._arguments = {name: declared[match.position] for name, match in matches.items()}
        given = self._arguments.values()
        if missing := [a.name for a in declared if not a.has_default and a not in given]:
            raise LoadError(f"the model takes the arguments {missing}, which the config lacks")
        self._log_matching("input", names, _slots(declared))
        for tensor, argument in zip(config["input"], given, strict=True):
            if info := program.compiled_for.get(argument.name):
                info = info._replace(name=tensor["name"], shape=info.shape or None)
                try:
                    check_tensor("input", tensor, info, self._batched)
                except LoadError as error:
                    text = f"{error}. A request that does not fit the model is refused"
                    self._services.log(logging.WARNING, text)

    def _log_matching(
        self, kind: str, names: tuple[str, ...], slots: tuple[Slot, ...] | None
    ) -> None:
        text, doubtful = naming.explain(kind, names, slots, self._added)
        self._services.log(logging.WARNING if doubtful else logging.INFO, text)

    def _size_thread_pool(self) -> None:
        """torch's count is per thread, and a thread's first use resets it to the last one set."""
        if self._threads and not hasattr(self._this_thread, "sized"):
            self._this_thread.sized = True
            torch.get_num_threads()  # trigger that first use now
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
            return self._services.devices.receive(array)  # KIND_MODEL: the model chose its GPU
        return array

    def _load(self, config: Config) -> Program:
        if not hasattr(self, "_program"):
            instance = self._instance
            file = Path(instance.file)
            devices = {"CPU": "cpu", "GPU": f"cuda:{instance.device_id}"}
            device = torch.device(devices[instance.kind]) if instance.kind in devices else None
            forced = _flag(config, "ENABLE_WEIGHT_SHARING")

            def load() -> Program:
                return formats.load(file, device)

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


def _names(kind: str, config: Config) -> tuple[str, ...]:
    return tuple(tensor["name"] for tensor in config[kind])


def _slots(arguments: Sequence[Argument]) -> tuple[Slot, ...]:
    return tuple(Slot(argument.name, argument.paths) for argument in arguments)


def _renamed(
    kind: str, infos: list[TensorInfo], slots: tuple[Slot, ...], config: Config
) -> list[TensorInfo]:
    names = _names(kind, config)
    own = [info.name or f"{kind.upper()}__{at}" for at, info in enumerate(infos)]
    matches = naming.match(kind, names, slots, sequence_names(config))
    positions = {name: match.position for name, match in matches.items()}
    renamed = [infos[at]._replace(name=name) for name, at in positions.items()]
    if kind == "input" or not names:
        rest = [at for at in range(len(infos)) if at not in positions.values()]
        renamed += [infos[at]._replace(name=own[at]) for at in rest if infos[at].datatype]
    for info in renamed:
        if not info.datatype:
            raise LoadError(f"{kind} '{info.name}' is not a tensor of a type that can be served")
    return renamed


def _flag(config: Config, key: str) -> bool | None:
    value = parameter(config, key)
    if value is not None and value.lower() not in ("true", "false", "1", "0", "on", "off"):
        raise LoadError(f"parameter {key} must be true or false, got '{value}'")
    return None if value is None else value.lower() in ("true", "1", "on")
