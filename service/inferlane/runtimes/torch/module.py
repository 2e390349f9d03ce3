"""A torch model of any format, behind `Module`."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from inferlane.core.arrays import Array
from inferlane.core.datatypes import BYTES
from inferlane.core.errors import Code, InferenceError, LoadError
from inferlane.devices.base import Stream
from inferlane.runtimes.base import Config, Instance, NamedArrays, Services
from inferlane.runtimes.tensors.files import load_once
from inferlane.runtimes.tensors.module import Port, Signature, parameter
from inferlane.runtimes.torch import formats, naming
from inferlane.runtimes.torch.tensors import from_torch, to_torch

_USED = (
    "DISABLE_OPTIMIZED_EXECUTION",
    "ENABLE_WEIGHT_SHARING",
    "INFERENCE_MODE",
    "INTRA_OP_THREAD_COUNT",
)


class TorchModule:
    takes_device_tensors = True

    _program: formats.Program

    def __init__(self, instance: Instance, services: Services) -> None:
        self._instance = instance
        self._services = services
        self._arguments: dict[str, str] = {}
        self._outputs: list[str] = []
        self._text_shapes: dict[str, tuple[int, ...]] = {}
        self._inference_mode = self._optimized = True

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
        if not program.takes_dict:
            positions = naming.match("input", names, program.arguments)
            self._arguments = {name: program.arguments[at] for name, at in positions.items()}
            if missing := [a for a in program.required if a not in self._arguments.values()]:
                raise LoadError(f"the model takes the arguments {missing}, which the config lacks")
        self._outputs = [tensor["name"] for tensor in config["output"]]
        batch = (-1,) if config["max_batch_size"] else ()
        for tensor in config["output"]:
            dims = tensor["reshape"]["shape"] if "reshape" in tensor else tensor["dims"]
            self._text_shapes[tensor["name"]] = (*batch, *dims)
        self._inference_mode = _flag(config, "INFERENCE_MODE") is not False
        self._optimized = not _flag(config, "DISABLE_OPTIMIZED_EXECUTION")
        if threads := parameter(config, "INTRA_OP_THREAD_COUNT"):
            if not (threads.isascii() and threads.isdigit() and int(threads)):
                raise LoadError(f"INTRA_OP_THREAD_COUNT must be 1 or more, got '{threads}'")
            torch.set_num_threads(int(threads))
        elif self._services.shares_worker and not self._instance.user_set_threads:
            torch.set_num_threads(self._instance.threads)  # the environment was another model's
        for key in config["parameters"]:
            if key not in _USED and not key.startswith("inferlane."):
                self._services.log(logging.WARNING, f"parameter {key} has no effect")

    def run(
        self, inputs: Mapping[str, Array], outputs: tuple[str, ...], stream: Stream | None
    ) -> NamedArrays:
        program = self._program
        values = {name: to_torch(array) for name, array in inputs.items()}
        if program.takes_dict:
            arguments = {program.arguments[0]: values}
        else:
            arguments = {self._arguments[name]: value for name, value in values.items()}
        # Both modes belong to the thread, and the one that runs the model may not have loaded it.
        mode = torch.inference_mode() if self._inference_mode else torch.no_grad()
        with mode, torch.jit.optimized_execution(self._optimized):  # type: ignore[attr-defined]
            results = formats.flatten(program.call(arguments))
            try:
                positions = naming.match("output", self._outputs, [key for key, _ in results])
            except LoadError as error:
                raise InferenceError(Code.INTERNAL, str(error)) from None
            return [(n, self._output(n, results[positions[n]][1], stream)) for n in outputs]

    def _output(self, name: str, value: Any, stream: Stream | None) -> Array:
        array = from_torch(name, value, copy=self._program.state.exposes)
        if array.datatype == BYTES and self._text_shapes[name].count(-1) <= 1:
            return array.reshaped(self._text_shapes[name])  # a List[str] is flat
        if stream is None and isinstance(value, torch.Tensor) and value.is_cuda:
            return self._services.devices.receive(array)  # KIND_MODEL: it placed itself
        return array

    def _load(self, config: Config) -> formats.Program:
        if not hasattr(self, "_program"):
            instance = self._instance
            file = Path(instance.file)
            devices = {"CPU": "cpu", "GPU": f"cuda:{instance.device_id}"}
            device = torch.device(devices[instance.kind]) if instance.kind in devices else None
            forced = _flag(config, "ENABLE_WEIGHT_SHARING")

            def load() -> formats.Program:
                program = formats.load(file, device)
                if instance.kind == "GPU":  # lanes read the weights on streams of their own
                    torch.cuda.current_stream(device).synchronize()
                return program

            def share(program: formats.Program) -> bool:
                return not program.state.writes if forced is None else forced

            self._program = load_once(file, device, load, share)
        return self._program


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
