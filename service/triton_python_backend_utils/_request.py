"""`InferenceRequest`: what a model receives, and what it builds to call another model."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Any, Literal, Protocol, overload

import numpy as np

from inferlane.core.request import SEQUENCE_END, SEQUENCE_START, Parameter
from triton_python_backend_utils import _host, _parameters
from triton_python_backend_utils._errors import TritonModelException, as_text
from triton_python_backend_utils._response import (
    InferenceResponse,
    InferenceResponseSender,
    ResponseIterator,
)
from triton_python_backend_utils._tensor import Tensor, tensor_list

if TYPE_CHECKING:
    import asyncio

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = SEQUENCE_START
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = SEQUENCE_END
TRITONSERVER_REQUEST_RELEASE_ALL = 1
TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = 2


class MemoryType(IntEnum):
    TRITONSERVER_MEMORY_GPU = 0
    TRITONSERVER_MEMORY_CPU = 1


TRITONSERVER_MEMORY_GPU = MemoryType.TRITONSERVER_MEMORY_GPU
TRITONSERVER_MEMORY_CPU = MemoryType.TRITONSERVER_MEMORY_CPU


@dataclass(frozen=True, slots=True)
class PreferredMemory:
    """Where a caller wants the outputs of its call."""

    preferred_memory_type: MemoryType
    preferred_device_id: int = 0


class InferenceTrace:
    __slots__ = ()

    def get_context(self, mode: str = "text") -> str | None:
        """None, which is Triton's answer while tracing is off."""
        return None


_REQUIRED: Any = object()
_NO_ID, _ZERO, _NEWEST = "", 0, -1
_INT64 = range(-(1 << 63), 1 << 63)
_UINT64 = range(1 << 64)

# An event loop holds its tasks only weakly. Without this set, the garbage collector could end a
# call that the model keeps no reference to, along with the task that awaits it.
_awaited: "set[asyncio.Future[Any]]" = set()


class _Sender(InferenceResponseSender, Protocol):
    def _set_reschedule(self, wanted: bool) -> bool:
        """Set whether the request is rescheduled. Returns whether the model may do that."""


class InferenceRequest:
    __slots__ = (
        "__weakref__",
        "_correlation_id",
        "_flags",
        "_id",
        "_inputs",
        "_model_name",
        "_model_version",
        "_outputs",
        "_parameters",
        "_preferred_memory",
        "_sender",
        "_timeout",
    )

    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Sequence[Tensor] = _REQUIRED,
        requested_output_names: Iterable[str] = _REQUIRED,
        model_name: str = _REQUIRED,
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: PreferredMemory | None = None,
        trace: InferenceTrace | None = None,
        parameters: dict[str, Parameter] | str | None = None,
    ) -> None:
        if inputs is _REQUIRED or requested_output_names is _REQUIRED or model_name is _REQUIRED:
            raise TypeError("InferenceRequest needs model_name, inputs and requested_output_names")
        if type(requested_output_names) is not list and (
            not isinstance(requested_output_names, Iterable)
            or isinstance(requested_output_names, str | bytes)
        ):
            raise TypeError("requested_output_names must be a list of names")
        if preferred_memory is not None and not isinstance(preferred_memory, PreferredMemory):
            raise TypeError("preferred_memory must be a PreferredMemory")
        # Most arguments are left at their defaults, which need no check.
        self._id = request_id if request_id is _NO_ID else as_text("request_id", request_id)
        self._correlation_id = 0 if correlation_id is _ZERO else _correlation_id(correlation_id)
        self._inputs = tensor_list("inputs", inputs)
        self._outputs = tuple([as_text("an output name", name) for name in requested_output_names])
        self._model_name = as_text("model_name", model_name)
        self._model_version = (
            _NEWEST
            if model_version is _NEWEST
            else _integer("model_version", model_version, _INT64)
        )
        self._flags = 0 if flags is _ZERO else _integer("flags", flags)
        self._timeout = 0 if timeout is _ZERO else _integer("timeout", timeout)
        self._preferred_memory = preferred_memory
        self._parameters = {} if parameters is None else _parameters.checked(parameters)
        self._sender: _Sender | None = None

    def inputs(self) -> list[Tensor]:
        return list(self._inputs)

    def request_id(self) -> str:
        return self._id

    def correlation_id(self) -> int | str:
        return self._correlation_id

    def flags(self) -> int:
        return self._flags

    def set_flags(self, flags: int) -> None:
        self._flags = _integer("flags", flags)

    def timeout(self) -> int:
        """In microseconds; 0 if there is none."""
        return self._timeout

    def parameters(self) -> str:
        """The parameters as JSON text."""
        return _parameters.to_json(self._parameters)

    def requested_output_names(self) -> set[str]:
        return set(self._outputs)

    def trace(self) -> InferenceTrace:
        return InferenceTrace()

    def get_response_sender(self) -> InferenceResponseSender:
        if self._sender is None:
            raise TritonModelException("only a request given to `execute` has a response sender")
        return self._sender

    def is_cancelled(self) -> bool:
        return self._sender is not None and self._sender.is_cancelled()

    def set_release_flags(self, flags: int) -> None:
        again = _integer("flags", flags) == TRITONSERVER_REQUEST_RELEASE_RESCHEDULE
        if not (self._sender and self._sender._set_reschedule(again)) and again:
            raise TritonModelException(
                "Request is released with TRITONSERVER_REQUEST_RELEASE_RESCHEDULE, while the "
                "model is not configured to handle such a release flag. It needs "
                "sequence_batching { iterative_sequence: true }"
            )

    @overload
    def exec(self, decoupled: Literal[False] = False) -> InferenceResponse: ...
    @overload
    def exec(self, decoupled: Literal[True]) -> ResponseIterator: ...
    @overload
    def exec(self, decoupled: bool) -> InferenceResponse | ResponseIterator: ...
    def exec(self, decoupled: bool = False) -> InferenceResponse | ResponseIterator:
        """Call the model. A failure comes back in the response and is not raised."""
        call = _host.require("exec()").call(self, bool(decoupled), not decoupled)
        return ResponseIterator(call) if decoupled else next(call)

    def async_exec(self, decoupled: bool = False) -> "asyncio.Future[Any]":
        """Like `exec`. The call starts at once, whenever its result is awaited."""
        import asyncio  # most workers never need it, and it is slow to import

        loop = asyncio.get_running_loop()
        call = _host.require("async_exec()").call(self, bool(decoupled))

        async def result() -> InferenceResponse | ResponseIterator:
            await call.arrival()
            return ResponseIterator(call) if decoupled else next(call)

        def forget(task: "asyncio.Future[Any]") -> None:
            _awaited.discard(task)
            if task.cancelled():  # perhaps before its first step
                call.cancel()

        task = loop.create_task(result())
        _awaited.add(task)
        task.add_done_callback(forget)
        return task

    def __repr__(self) -> str:
        return f"InferenceRequest({self._model_name!r}, id={self._id!r}, {self._inputs!r})"


def _integer(argument: str, value: Any, allowed: range = _UINT64) -> int:
    if type(value) is int and value in allowed:
        return value
    if (
        isinstance(value, np.ndarray | np.generic)
        and value.size == 1
        and value.dtype.kind in "biuf"
    ):
        value = int(value.item())  # Triton takes these, so models pass input tensors as they are
    try:
        number = int(operator.index(value))
    except TypeError:
        raise TypeError(f"{argument} must be an int, got {type(value).__name__}") from None
    if number not in allowed:
        raise TypeError(f"{argument} must be from {allowed[0]} to {allowed[-1]}, got {number}")
    return number


def _correlation_id(value: object) -> int | str:
    if isinstance(value, str):
        return as_text("correlation_id", value)
    return _integer("correlation_id", value)


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    for tensor in inference_request.inputs():
        if tensor.name() == name:
            return tensor
    return None
