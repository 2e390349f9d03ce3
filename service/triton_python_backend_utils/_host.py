"""What this package needs from the server that runs the model, if one does."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

from inferlane.core.arrays import DeviceArray
from inferlane.core.errors import InferenceError
from inferlane.core.model_metrics import FamilyHandle, Kind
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


class Sender(Protocol):
    """`InferenceResponseSender`, with what only this package calls."""

    def send(self, response: "InferenceResponse | None" = None, flags: int = 0) -> None: ...

    def is_cancelled(self) -> bool: ...

    def _ask_again(self, again: bool) -> bool:
        """Whether the model may reschedule its requests."""


class Host(Protocol):
    @property
    def model_dir(self) -> str: ...

    def log(self, level: int, message: str) -> None: ...

    def call(self, request: "InferenceRequest", streaming: bool) -> Answers: ...

    def is_model_ready(self, name: str, version: str) -> bool: ...

    def load_model(self, name: str, config: str, files: Mapping[str, bytes]) -> None: ...

    def unload_model(self, name: str, dependents: bool) -> None: ...

    def declare_family(self, name: str, description: str, kind: Kind) -> FamilyHandle: ...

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


@contextlib.contextmanager
def refusals() -> Iterator[None]:
    try:
        yield
    except InferenceError as error:
        raise TritonModelException(error.message) from None
