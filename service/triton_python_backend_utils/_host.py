"""What this package needs from the server that runs the model, if one does."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

from inferlane.core.arrays import DeviceArray
from triton_python_backend_utils._errors import TritonModelException

if TYPE_CHECKING:
    from triton_python_backend_utils._request import InferenceRequest
    from triton_python_backend_utils._response import InferenceResponse


class Answers(Protocol):
    """The responses to a call that a model made."""

    def __iter__(self) -> "Iterator[InferenceResponse]": ...

    def __next__(self) -> "InferenceResponse": ...

    async def arrival(self) -> None:
        """Wait until `next` would not block."""

    def cancel(self) -> None: ...


class Host(Protocol):
    @property
    def model_dir(self) -> str: ...

    def log(self, level: int, message: str) -> None: ...

    def call(self, request: "InferenceRequest", streaming: bool) -> Answers: ...

    def is_model_ready(self, name: str, version: str) -> bool: ...

    def import_device_tensor(self, source: Any) -> DeviceArray:
        """Take a CUDA tensor, as an object with `__dlpack__` or an already adopted capsule."""

    def export_device_tensor(self, array: DeviceArray, stream: int | None) -> Any:
        """A capsule that is safe to use on the stream; None is the thread's current one."""


# Set on the threads that the server starts for a model.
current: ContextVar[Host | None] = ContextVar("inferlane_host", default=None)
# Finds the host on a thread that the model started itself.
fallback: Callable[[], Host | None] | None = None


def find() -> Host | None:
    return current.get() or (fallback() if fallback else None)


def require(feature: str) -> Host:
    if (host := find()) is None:
        raise TritonModelException(f"{feature} works only in a model that a server has loaded")
    return host
