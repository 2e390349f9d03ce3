"""What this package needs from the server that runs the model, if one does."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

from inferlane.core.arrays import DeviceArray
from inferlane.core.errors import InferenceError
from inferlane.core.model_metrics import FamilyHandle, Kind
from triton_python_backend_utils._errors import TritonModelException

# Requests and responses call the host, so this module cannot import their classes.
_Response = TypeVar("_Response", covariant=True)


class BlsCall(Protocol[_Response]):
    """A call that a model made to another. `next` gives its responses."""

    def __next__(self) -> _Response: ...

    async def arrival(self) -> None:
        """Wait until `next` would not block."""

    def cancel(self) -> None: ...


class Host(Protocol):
    model_dir: str

    def log(self, level: int, message: str) -> None: ...

    def call(self, request: Any, streaming: bool, blocks: bool = False) -> BlsCall[Any]:
        """Send an `InferenceRequest`. If it `blocks`, this may itself wait for the response."""

    def is_model_ready(self, name: str, version: str) -> bool: ...

    def load_model(self, name: str, config: str, files: Mapping[str, bytes]) -> None: ...

    def unload_model(self, name: str, dependents: bool) -> None: ...

    def declare_family(self, name: str, description: str, kind: Kind) -> FamilyHandle: ...

    def import_device_tensor(self, source: Any) -> DeviceArray:
        """Take a CUDA tensor, as an object with `__dlpack__` or an already adopted capsule."""

    def export_device_tensor(self, array: DeviceArray, /) -> Any:
        """A capsule that is safe to use on any stream."""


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
