"""Requests, responses and the one interface that answers them."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol, TypeAlias

from inferlane.core.errors import InferenceError
from inferlane.core.hosting import Headers
from inferlane.core.spec import ModelSpec, Shape
from inferlane.core.statistics import Backlog, Phases, Statistics

Parameter: TypeAlias = bool | int | float | str

SEQUENCE_START = 1
SEQUENCE_END = 2


class Handle(Protocol):
    """Tensor bytes outside the front end's heap. They are freed with the last reference."""

    @property
    def nbytes(self) -> int: ...

    def view(self) -> memoryview:
        """The bytes. The view is valid only while the handle is alive."""


class Part:
    """Implements `Handle` for a stretch of the message in which a tensor came."""

    __slots__ = ("_memory", "nbytes")

    def __init__(self, memory: memoryview) -> None:
        self._memory = memory
        self.nbytes = len(memory)

    def view(self) -> memoryview:
        return self._memory


def part_of(message: bytes, start: int, end: int) -> "bytes | Part":
    """A copy if it is small, which must not keep a large message alive."""
    if end - start < max(64 << 10, len(message) // 8):
        return message[start:end]
    return Part(memoryview(message)[start:end])


@dataclass(slots=True)
class Tensor:
    """A tensor in transit. The front end routes it without looking inside."""

    name: str
    datatype: str
    shape: Shape
    data: bytes | Handle
    # Somebody else reads the same memory, so a model must be given a copy.
    shared: bool = False
    # Within an ensemble, what tells a hosted model that this is a list, or JSON.
    hints: tuple[tuple[str, Parameter], ...] = ()

    @property
    def nbytes(self) -> int:
        data = self.data
        return len(data) if isinstance(data, bytes) else data.nbytes

    def content(self) -> bytes | memoryview:
        data = self.data
        return data if isinstance(data, bytes) else data.view()


@dataclass(slots=True)
class Request:
    inputs: list[Tensor]
    outputs: tuple[str, ...] = ()  # empty means all
    id: str = ""
    parameters: dict[str, Parameter] = field(default_factory=dict)  # shared; never changed
    correlation_id: int | str = 0
    flags: int = 0
    timeout_us: int = 0
    priority: int = 0  # 1 is the highest; 0 is the model's default
    # The lane that can do nothing else until this request is answered.
    waiter: Hashable | None = None
    # The worker that must run it, and the outputs that may stay there for the next consumer.
    home: Hashable | None = None
    keep: tuple[str, ...] = ()
    # Where the ensemble that it is a step of sums up its steps' times.
    spent: Phases | None = None
    headers: Headers = ()  # only for a model that reads them
    trace: "Trace | None" = None  # only if the server has spans or logs by request


@dataclass(slots=True)
class Response:
    """One answer. With neither outputs nor an error, it only marks the end of a stream."""

    outputs: Sequence[Tensor] | None = None
    parameters: Mapping[str, Parameter] | None = None
    error: InferenceError | None = None
    final: bool = True


Deliver: TypeAlias = Callable[[Response], None]


class Pauser(Enum):
    CLIENT = auto()
    MODEL = auto()  # which may itself be waiting for the instance that it pauses


class Call(Protocol):
    """The caller's hold on an accepted request. Each method is harmless once it has ended."""

    def cancel(self) -> None:
        """Drop queued work and tell running work. Nothing more is delivered."""

    def pause(self, by: Pauser = Pauser.CLIENT) -> None:
        """Slow the producer down. A bounded number of responses may still arrive."""

    def resume(self) -> None: ...


class Servable(Protocol):
    """A model or an ensemble, as clients, ensembles and BLS callers all see it.

    It delivers by callback because a task or a future per hop is a measurable part of the
    cost of a request.
    """

    @property
    def spec(self) -> ModelSpec: ...

    @property
    def homes(self) -> frozenset[Hashable]:
        """The shared workers that could each run a whole request."""

    @property
    def leaves(self) -> frozenset[Hashable]:
        """The models that it comes down to."""

    @property
    def statistics(self) -> Statistics: ...

    def submit(self, request: Request, deliver: Deliver) -> Call:
        """Accept the request, or raise InferenceError to refuse it.

        Unless cancelled, an accepted request gets its responses in order, the last one marked
        final, and none before this method returns. A servable that is not decoupled delivers
        exactly one.
        """

    async def is_ready(self) -> bool: ...

    def backlog(self) -> Backlog: ...

    def succeed(self, predecessor: "Servable") -> None:
        """Take over from an earlier load of the model, which keeps the sequences that it began."""

    def begin_closing(self) -> None:
        """Clients can send no more, so nothing that is accepted may wait for them to."""

    async def drained(self) -> None:
        """Wait until it has no request, and no sequence that a successor would send it."""


class Trace(Protocol):
    """Follows a client's request into the requests that are made for it."""

    request_id: str
    trace_id: str

    def follow(
        self,
        kind: str,
        model: Servable,
        request: Request,
        deliver: Deliver,
        also: Sequence["Trace"] = (),
    ) -> Call:
        """`model.submit`. It is `also` made for the others in a batch."""


class Catalog(Protocol):
    def find(self, name: str, version: str) -> Servable:
        """The given version, or the newest for "". Raises InferenceError if it is not served."""

    async def is_model_ready(self, name: str, version: str) -> bool: ...

    async def wait_until_loaded(self, name: str, waiter: str) -> None:
        """Wait for the model's load to end either way, unless that itself waits for `waiter`."""

    async def load(
        self,
        name: str,
        config: str = "",
        files: Mapping[str, bytes] | None = None,
        *,
        caller: str = "",
    ) -> None:
        """Raises InferenceError, like `unload`. `caller` is the model that asks, if one does."""

    async def unload(self, name: str, dependents: bool = False, *, caller: str = "") -> None: ...
