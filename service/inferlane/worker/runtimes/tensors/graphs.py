"""Replays a module as a CUDA graph for each set of input shapes that keeps coming."""

import contextlib
import json
import logging
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

from inferlane.core.arrays import Array, DeviceArray
from inferlane.core.errors import describe
from inferlane.core.spec import show
from inferlane.worker.devices.base import Stream
from inferlane.worker.devices.graphs import GraphPool
from inferlane.worker.runtimes.base import Config, Instance, NamedArrays, Services
from inferlane.worker.runtimes.tensors.files import load_once
from inferlane.worker.runtimes.tensors.module import Module, Signature

# torch compiles, tunes and allocates in the first runs of a shape, and that cannot be captured.
WARM_UP_RUNS = 3
MAX_GRAPHS = 64
MAX_BYTES = 1 << 30
_MAX_COUNTED_SHAPES = 4096


class CapturableModule(Module, Protocol):
    def why_not_capturable(self) -> str | None:
        """What a replay would get wrong although the capture succeeds. Asked after `prepare`."""


class _Captured(NamedTuple):
    inputs: dict[str, DeviceArray]
    replay: Callable[[], None]
    outputs: list[tuple[str, DeviceArray]]


class _Refusal:
    """Whether a model has been found not to be capturable. Its lanes share it, and warn once."""

    def __init__(self) -> None:
        self.found = False
        self._lock = threading.Lock()

    def report(self, reason: str, services: Services) -> None:
        with self._lock:
            if not self.found:
                self.found = True
                text = f"the model cannot be captured as a CUDA graph, and runs as usual: {reason}"
                services.log(logging.WARNING, text)


class GraphedModule:
    """One lane's module, with the graphs that the config may ask for.

    A graph reads and writes fixed buffers, which never leave this class. A batch is copied in,
    replayed and copied out on the lane's one stream, so the next replay cannot overwrite what a
    download or a later step still reads. The warm-up runs are requests' own, and a capture runs
    nothing, so each batch is computed exactly once.
    """

    def __init__(
        self,
        module: CapturableModule,
        instance: Instance,
        services: Services,
        open_pool: Callable[[int], GraphPool],
    ) -> None:
        self.takes_device_tensors = module.takes_device_tensors
        self._module = module
        self._instance = instance
        self._services = services
        self._open_pool = open_pool
        self._pool: GraphPool | None = None
        self._graphs: dict[Hashable, _Captured] = {}
        self._runs: Counter[Hashable] = Counter()
        self._has_room = True

    def describe(self, config: Config) -> Signature | None:
        return self._module.describe(config)

    def prepare(self, config: Config) -> None:
        self._module.prepare(config)
        instance = self._instance
        if instance.kind != "GPU" or not config["optimization"].get("cuda", {}).get("graphs"):
            return
        key = json.dumps(config, sort_keys=True)
        self._refusal = load_once(Path(instance.file), key, _Refusal, lambda _: True)
        if reason := self._module.why_not_capturable():
            self._refusal.report(reason, self._services)
        else:
            self._pool = self._open_pool(instance.device_id)

    def run(
        self, inputs: Mapping[str, Array], outputs: tuple[str, ...], stream: Stream | None
    ) -> NamedArrays:
        if self._pool is None or stream is None:
            return self._module.run(inputs, outputs, stream)
        key = (frozenset((name, a.datatype, a.shape) for name, a in inputs.items()), outputs)
        if self._runs[key] >= WARM_UP_RUNS and self._has_room and not self._refusal.found:
            del self._runs[key]
            try:
                self._graphs[key] = self._capture(self._pool, inputs, outputs, stream)
                self._check_room(self._pool)
            except Exception as error:
                self._refusal.report(_cause(error), self._services)
        if graph := self._graphs.get(key):
            return self._replay(graph, inputs, stream)
        results = self._module.run(inputs, outputs, stream)
        if len(self._runs) >= _MAX_COUNTED_SHAPES:
            self._runs.clear()
        self._runs[key] += 1
        return results

    def close(self) -> None:
        """Call it once the lane's stream has run all that was queued."""
        self._graphs.clear()
        if self._pool is not None:
            with contextlib.suppress(RuntimeError):  # a faulted device frees nothing more
                self._pool.close()

    def _capture(
        self, pool: GraphPool, inputs: Mapping[str, Array], outputs: tuple[str, ...], stream: Stream
    ) -> _Captured:
        for name, array in inputs.items():
            _on_device("input", name, array)
        fixed = {name: self._allocate_like(array, stream) for name, array in inputs.items()}
        graph = pool.capture(lambda recorder: self._module.run(fixed, outputs, recorder))
        results = [(name, _on_device("output", name, array)) for name, array in graph.outputs]
        shapes = ", ".join(f"{name} {show(array.shape)}" for name, array in inputs.items())
        self._services.log(logging.INFO, f"captured a CUDA graph for {shapes or 'no inputs'}")
        return _Captured(fixed, graph.replay, results)

    def _check_room(self, pool: GraphPool) -> None:
        inputs = sum(a.nbytes for graph in self._graphs.values() for a in graph.inputs.values())
        size = inputs + pool.reserved_bytes()
        if len(self._graphs) >= MAX_GRAPHS or size >= MAX_BYTES:
            self._has_room = False
            self._services.log(
                logging.INFO,
                f"{self._instance.name} is at its limit with {len(self._graphs)} CUDA graphs in "
                f"{size >> 20} MiB, so other shapes run as usual",
            )

    def _replay(self, graph: _Captured, inputs: Mapping[str, Array], stream: Stream) -> NamedArrays:
        for name, array in inputs.items():
            _copy(stream, graph.inputs[name], array)
        graph.replay()
        return [
            (name, _copy(stream, self._allocate_like(array, stream), array))
            for name, array in graph.outputs
        ]

    def _allocate_like(self, array: Array, stream: Stream) -> DeviceArray:
        device = self._services.devices[self._instance.device_id].device
        return device.allocate(array.datatype, array.shape, stream)


class _OnHost(Exception):
    """A tensor that a replay would neither read nor write."""


def _on_device(kind: str, name: str, array: Array) -> DeviceArray:
    if not isinstance(array, DeviceArray):
        raise _OnHost(f"its {kind} '{name}' is in host memory")
    return array


def _cause(error: Exception) -> str:
    """TorchScript puts a traceback before the error, and CUDA puts advice after it."""
    if isinstance(error, _OnHost):
        return str(error)
    return describe(error).rpartition("RuntimeError: ")[2].strip().partition("\n")[0]


def _copy(stream: Stream, target: DeviceArray, source: Array) -> DeviceArray:
    if source.nbytes:
        stream.copy(target, source)
    return target
