"""The server's side of `triton_python_backend_utils`, for one instance."""

import contextlib
import threading
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from inferlane.core.arrays import DeviceArray
from inferlane.runtimes.base import Incoming, Instance, NamedArrays, Outgoing, Services
from inferlane.runtimes.namespaces import letting_others_load
from triton_python_backend_utils import (
    TRITONSERVER_MEMORY_GPU,
    InferenceRequest,
    InferenceResponse,
    Tensor,
    TritonError,
)


@dataclass(slots=True)
class Serving:
    """The batch on whose behalf a piece of model code runs."""

    call_ids: list[int]
    holds_lane: bool
    task: object = None  # the asyncio task of a decoupled `execute`


serving: ContextVar[Serving | None] = ContextVar("inferlane_serving", default=None)


def current_task() -> object:
    import asyncio  # most workers never need it, and it is slow to import

    try:
        return asyncio.current_task() or object()
    except RuntimeError:  # this thread has no loop
        return object()


class ModelHost:
    def __init__(self, instance: Instance, services: Services) -> None:
        self._services = services
        self.model_dir = str(Path(instance.folder, instance.version))
        self.load_model = letting_others_load(services.load_model)
        self.unload_model = letting_others_load(services.unload_model)
        self.declare_family = services.declare_family
        self.takes_device_tensors = False
        self.executing: int | None = None  # the thread that is in `execute`
        self.lasting_threads: frozenset[threading.Thread] = frozenset()

    def log(self, level: int, message: str) -> None:
        self._services.log(level, message, self._parents(serving.get()) or ())

    @letting_others_load
    def is_model_ready(self, name: str, version: str) -> bool:
        return self._services.is_model_ready(name, version)

    def call(self, request: InferenceRequest, streaming: bool) -> "_Answers":
        batch = serving.get()
        call = Outgoing(
            request._model_name,
            "" if request._model_version == -1 else str(request._model_version),
            request._id,
            self.hand_over(request._inputs),
            request._outputs,
            dict(request._parameters),
            request._correlation_id,
            request._flags,
            request._timeout,
            streaming,
            self._parents(batch),
            batch.holds_lane if batch else self._execute_waits(),
        )
        if preferred := request._preferred_memory:
            on_device = preferred.preferred_memory_type == TRITONSERVER_MEMORY_GPU
        else:
            on_device = self.takes_device_tensors
        return _Answers(self._services.call(call), self._services, on_device)

    def _execute_waits(self) -> bool:
        from inferlane.runtimes.triton_python.waiting import is_awaited_by  # slow to import

        return self.executing is not None and is_awaited_by(self.executing)

    def _parents(self, batch: Serving | None) -> list[int] | None:
        """None where it cannot be told: a task inherits its context, and may serve others too."""
        if batch is None:
            # A thread as old as the model serves no one request, so no client may cancel its calls.
            return [] if threading.current_thread() in self.lasting_threads else None
        return batch.call_ids if batch.holds_lane or batch.task is current_task() else None

    def hand_over(self, tensors: list[Tensor]) -> NamedArrays:
        """The tensors' arrays, ordered after the device work that this thread has queued."""
        arrays = [(tensor._name, tensor._array) for tensor in tensors]
        for index, (name, array) in enumerate(arrays):
            if isinstance(array, DeviceArray):
                arrays[index] = (name, self._services.devices.receive(array))
        return arrays

    def import_device_tensor(self, source: Any) -> DeviceArray:
        return self._services.devices.receive(source)

    def export_device_tensor(self, array: DeviceArray, stream: int | None) -> Any:
        return self._services.devices.lend(array, stream)


class _Answers:
    __slots__ = ("_ended", "_incoming", "_on_device", "_services")

    def __init__(self, incoming: Incoming, services: Services, on_device: bool) -> None:
        self._incoming = incoming
        self._services = services
        self._on_device = on_device
        self._ended = False

    def __iter__(self) -> "_Answers":
        return self

    @letting_others_load
    def __next__(self) -> InferenceResponse:
        if self._ended:
            raise StopIteration
        outputs, parameters, error, self._ended = self._incoming.take()
        devices = self._services.devices
        place = devices.join_in_place if self._on_device else devices.join_on_host
        failure = TritonError(error.message, error.code.for_models) if error else None
        response = InferenceResponse((), failure)
        response._tensors = [Tensor._wrap(name, place([array])) for name, array in outputs]
        response._parameters = parameters
        return response

    async def arrival(self) -> None:
        import asyncio  # most workers never need it, and it is slow to import

        loop = asyncio.get_running_loop()
        arrived = asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the model has closed its loop
                loop.call_soon_threadsafe(arrived.set)

        self._incoming.on_arrival(wake)
        try:
            await arrived.wait()
        except asyncio.CancelledError:
            self.cancel()
            raise

    def cancel(self) -> None:
        self._incoming.cancel()
