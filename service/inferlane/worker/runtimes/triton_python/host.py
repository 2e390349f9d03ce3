"""The server's side of `triton_python_backend_utils`, for one instance."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from inferlane.core.arrays import Array, DeviceArray
from inferlane.core.request import RequestHeader
from inferlane.worker.runtimes.base import BlsCall, BlsResponses, Instance, NamedArrays, Services
from inferlane.worker.runtimes.namespaces import letting_others_load
from triton_python_backend_utils import (
    TRITONSERVER_MEMORY_GPU,
    InferenceRequest,
    InferenceResponse,
    Tensor,
    TritonError,
)


@dataclass(slots=True)
class RunningBatch:
    """The batch on whose behalf a piece of model code runs."""

    call_ids: list[int]
    holds_lane: bool
    task: object = None  # the asyncio task of a decoupled `execute`


running_batch: ContextVar[RunningBatch | None] = ContextVar("inferlane_batch", default=None)


def current_task() -> object:
    import asyncio  # most workers never need it, and it is slow to import

    try:
        return asyncio.current_task() or object()
    except RuntimeError:  # this thread has no loop
        return object()


class ModelHost:
    def __init__(self, instance: Instance, services: Services) -> None:
        self._services = services
        self._gpu = instance.device_id if instance.kind == "GPU" else None
        self.model_dir = str(Path(instance.folder, instance.version))
        self.is_model_ready = letting_others_load(services.is_model_ready)
        self.load_model = letting_others_load(services.load_model)
        self.unload_model = letting_others_load(services.unload_model)
        self.declare_family = services.declare_family
        self.import_device_tensor = services.devices.receive
        self.export_device_tensor = services.devices.lend
        self.takes_device_tensors = False
        self.threads_from_load: frozenset[threading.Thread] = frozenset()

    def log(self, level: int, message: str) -> None:
        self._services.log(level, message, self._parents(running_batch.get()) or ())

    def call(
        self, request: InferenceRequest, streaming: bool, blocks: bool = False
    ) -> "_ResponseStream":
        batch = running_batch.get()
        header = RequestHeader(
            request._id,
            request._outputs,
            dict(request._parameters),
            request._correlation_id,
            request._flags,
            request._timeout,
        )
        call = BlsCall(
            request._model_name,
            "" if request._model_version == -1 else str(request._model_version),
            header,
            self.arrays_of(request._inputs),
            streaming,
            self._parents(batch),
            batch is not None and batch.holds_lane,
            None,
            blocks,
        )
        if preferred := request._preferred_memory:
            on_device = preferred.preferred_memory_type == TRITONSERVER_MEMORY_GPU
        else:
            on_device = self.takes_device_tensors
        if on_device:
            call = call._replace(gpu=preferred.preferred_device_id if preferred else self._gpu)
        devices = self._services.devices
        place = devices.join_in_place if on_device else devices.join_on_host
        return _ResponseStream(self._services.call(call), place)

    def _parents(self, batch: RunningBatch | None) -> list[int] | None:
        """The requests that the calling code works for, or None if that is unknown."""
        if batch is None:
            # A thread started by the load serves all requests, so no client may cancel its calls.
            return [] if threading.current_thread() in self.threads_from_load else None
        # A task that `execute` started inherits its context, but may serve other requests too.
        return batch.call_ids if batch.holds_lane or batch.task is current_task() else None

    def arrays_of(self, tensors: list[Tensor]) -> NamedArrays:
        """The tensors' arrays, ordered after the device work that this thread has queued."""
        arrays: NamedArrays = []
        for tensor in tensors:
            array = tensor._array
            if type(array) is DeviceArray:
                array = self._services.devices.receive(array)
            arrays.append((tensor._name, array))
        return arrays


@dataclass(slots=True, eq=False)
class _ResponseStream:
    _responses: BlsResponses
    _place: Callable[[Sequence[Array]], Array]  # puts an output where the caller wants it
    _ended: bool = False

    @letting_others_load
    def __next__(self) -> InferenceResponse:
        if self._ended:
            raise StopIteration
        outputs, parameters, error, self._ended = self._responses.take()
        failure = TritonError(error.message, error.code.for_models) if error else None
        response = object.__new__(InferenceResponse)  # the constructor's checks are for models
        response._error, response._parameters, response._tensors = failure, parameters, []
        for name, array in outputs:
            response._tensors.append(Tensor._wrap(name, self._place([array])))
        return response

    async def arrival(self) -> None:
        import asyncio  # most workers never need it, and it is slow to import

        loop = asyncio.get_running_loop()
        arrived = asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the model has closed its loop
                loop.call_soon_threadsafe(arrived.set)

        self._responses.on_arrival(wake)
        try:
            await arrived.wait()
        except asyncio.CancelledError:
            self.cancel()
            raise

    def cancel(self) -> None:
        self._responses.cancel()
