"""Requests, responses and the one interface that answers them."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol, TypeAlias

from inferlane.core.errors import InferenceError
from inferlane.core.origin import Origin
from inferlane.core.spec import ModelSpec, Shape
from inferlane.core.statistics import Backlog, Phases, Statistics
from inferlane.core.window import RESPONSE_OVERHEAD

Parameter: TypeAlias = bool | int | float | str
# Pairs and not a dict, so that they can be part of a cache's key. The last of equal keys counts.
TensorParameters: TypeAlias = tuple[tuple[str, Parameter], ...]
# A call's gRPC metadata or HTTP headers, with names in lower case.
Metadata: TypeAlias = tuple[tuple[str, str], ...]

SEQUENCE_START = 1
SEQUENCE_END = 2
PEER = ":peer"  # the caller's address, in metadata; no client can send such a name


class Handle(Protocol):
    """Tensor bytes outside the front end's heap. They are freed with the last reference."""

    @property
    def nbytes(self) -> int: ...

    def view(self) -> memoryview:
        """The bytes. The view is valid only while the handle is alive."""


def part_of(message: bytes, start: int, end: int) -> bytes | memoryview:
    """A small part is copied, so that it does not keep a large message alive."""
    if end - start < max(64 << 10, len(message) // 8):
        return message[start:end]
    return memoryview(message)[start:end]


@dataclass(slots=True)
class Tensor:
    """A tensor in transit. The front end routes it without looking inside."""

    name: str
    datatype: str
    shape: Shape
    data: bytes | memoryview | Handle
    # Somebody else reads the same memory, so a model must be given a copy.
    shared: bool = False
    parameters: TensorParameters = ()

    @property
    def nbytes(self) -> int:
        data = self.data
        return len(data) if isinstance(data, bytes) else data.nbytes

    def content(self) -> bytes | memoryview:
        data = self.data
        return data if isinstance(data, (bytes, memoryview)) else data.view()


class RequestHeader(NamedTuple):
    """A request without its tensors. It holds only built-in types, so it can go to a worker."""

    id: str = ""
    outputs: tuple[str, ...] = ()  # empty means all
    parameters: dict[str, Parameter] = {}  # noqa: RUF012 (requests share it, and none changes it)
    correlation_id: int | str = 0
    flags: int = 0
    timeout_us: int = 0
    priority: int = 0  # 1 is the highest; 0 is the model's default
    metadata: Metadata = ()  # only for a model that reads it
    keep: tuple[str, ...] = ()  # the outputs that stay in the worker, for their next consumer
    # The outputs that may stay on a GPU for a consumer in another worker, each with that GPU.
    export: tuple[tuple[str, int], ...] = ()

    @property
    def nbytes(self) -> int:
        """What it counts for in a queue."""
        if not self.parameters:
            return len(self.id)
        return len(self.id) + sum([len(k) + len(str(v)) for k, v in self.parameters.items()])

    def for_step(
        self, outputs: tuple[str, ...], keep: tuple[str, ...], export: tuple[tuple[str, int], ...]
    ) -> "RequestHeader":
        """Like `_replace`, which takes several times as long."""
        return tuple.__new__(RequestHeader, (self.id, outputs, *self[2:-2], keep, export))

    def stays(self, output: str, device_id: int) -> bool:
        """Whether an output on this device needs no download."""
        return output in self.keep or (output, device_id) in self.export


@dataclass(slots=True)
class Request:
    inputs: list[Tensor]
    header: RequestHeader = RequestHeader()  # noqa: RUF009 (it is immutable)
    # For a BLS call: the `execute` that may be blocked until this request is answered.
    waiter: object = None
    # The worker that must run it, because its inputs are there.
    worker: Hashable | None = None
    # For an ensemble's step: where the ensemble adds up the times of its steps.
    spent: Phases | None = None
    origin: Origin | None = None  # only for a request that starts a sequence on a stream
    trace: "Trace | None" = None  # only if the server has spans or logs by request
    # What a front end in another process has found by its checks, so that they are not repeated.
    accepted: Any = None
    # Its use of shared memory, which such a front end leaves to the scheduler.
    extensions: Any = None

    @property
    def nbytes(self) -> int:
        """What it counts for in a queue."""
        nbytes = self.header.nbytes
        for tensor in self.inputs:
            nbytes += tensor.nbytes
        return nbytes

    def amend(self, **fields: Any) -> None:
        """Change some fields of the header."""
        self.header = self.header._replace(**fields)


@dataclass(slots=True)
class Response:
    """One answer. With neither outputs nor an error, it only marks the end of a stream."""

    outputs: Sequence[Tensor] | None = None
    parameters: Mapping[str, Parameter] | None = None
    error: InferenceError | None = None
    final: bool = True
    version: str = ""  # the one that answered, if weights chose it

    @property
    def cost(self) -> int:
        """What it takes of a `Window`."""
        cost = RESPONSE_OVERHEAD
        for tensor in self.outputs or ():
            cost += tensor.nbytes
        return cost


Deliver: TypeAlias = Callable[[Response], None]


class Pauser(Enum):
    """The consumer whose `Window` has closed."""

    CLIENT = auto()  # a request that is still queued then stays there
    MODEL = auto()  # a later step or a BLS caller, which may need the instance that it pauses


class Call(Protocol):
    """The caller's handle on an accepted request. Each method is harmless once it has ended."""

    def cancel(self) -> None:
        """Drop queued work and tell running work. Nothing more is delivered."""

    def set_paused(self, by: Pauser | None) -> None:
        """Pause the producer, or resume it with None. What is on its way still arrives."""


class Servable(Protocol):
    """A model or an ensemble, as clients, ensembles and BLS callers all see it.

    It delivers by callback because a task or a future per hop is a measurable part of the
    cost of a request.
    """

    spec: ModelSpec
    statistics: Statistics
    workers: frozenset[Hashable]  # the shared ones that could each run a whole request
    models: frozenset[Hashable]  # the model itself, or every model inside an ensemble

    def submit(self, request: Request, deliver: Deliver) -> Call:
        """Accept the request, or raise InferenceError to refuse it.

        Unless cancelled, an accepted request gets its responses in order, the last one marked
        final, and none before this method returns. A servable that is not decoupled delivers
        exactly one. One that stands for a model in another process may deliver a `Refusal`.
        """

    async def is_ready(self) -> bool: ...

    @property
    def is_up(self) -> bool:
        """The part of `is_ready` that is known without asking the model."""
        return True

    @property
    def is_idle(self) -> bool:
        """Whether it has no request and no open sequence."""

    def backlog(self) -> Backlog:
        return Backlog(0, 0)  # an ensemble's requests wait in its members

    def input_gpu(self) -> int | None:
        """The GPU on which it can read every input from another worker, if there is one."""
        return None

    def take_over_from(self, predecessor: "Servable") -> None:
        """Replace an earlier load of the model, which goes on serving its open sequences."""
        return

    def give_up_sequence(self, start: Request) -> None:
        """Another version has accepted this START, so an open sequence with its id is over."""
        return

    def begin_closing(self) -> None:
        """The server is stopping, so idle sequences must give their slots to waiting ones."""
        return

    async def drained(self) -> None:
        """Wait until its requests have ended, and its sequences too if it has a successor."""


def common_gpu(gpus: Iterable[int | None]) -> int | None:
    distinct = set(gpus)
    return distinct.pop() if len(distinct) == 1 else None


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
        """Stands in for `model.submit`. `also` has the other requests of the caller's batch."""


class Demand(NamedTuple):
    """What a caller brings to a model that may have to be loaded for it."""

    nbytes: int = 0
    timeout_us: int = 0
    is_new_work: bool = True  # and so may be kept back, for a loaded model to fall idle
    caller: str = ""  # the model that asks, if one does
    names_sequence: bool = False  # it continues a sequence, if its model has any

    @classmethod
    def of(cls, request: Request) -> "Demand":
        header = request.header
        continues = header.correlation_id and not header.flags & SEQUENCE_START
        return cls(request.nbytes, header.timeout_us, not continues, names_sequence=bool(continues))


OnReady: TypeAlias = Callable[[InferenceError | None], None]


class Catalog(Protocol):
    on_demand: bool  # whether a model loads when it is called

    def hold(self, name: str, demand: Demand, on_ready: OnReady) -> Call:
        """Load the model on demand, and keep it loaded until the result is cancelled.

        `on_ready` is called once, perhaps before this returns. Raises InferenceError to refuse.
        """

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
