"""What a lane and a runtime expect of each other."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol, TypeAlias

from inferlane.core.arrays import Array
from inferlane.core.errors import InferenceError
from inferlane.core.hosting import Headers
from inferlane.core.model_metrics import FamilyHandle, Kind
from inferlane.core.request import Parameter
from inferlane.core.spec import InstanceKind
from inferlane.devices.registry import Devices

Config: TypeAlias = dict[str, Any]
NamedArrays: TypeAlias = list[tuple[str, Array]]


class Instance(NamedTuple):
    """Which copy of which model a lane runs, and where."""

    model: str
    version: str
    backend: str
    folder: str
    file: str
    name: str
    kind: InstanceKind
    device_id: int
    threads: int  # its share of the CPUs
    user_set_threads: bool
    merge_requests: bool
    isolate_failures: bool


class Merging(Enum):
    """When the requests of a batch are given to a model as one."""

    NEVER = auto()
    IF_ALIKE = auto()  # the model can see their parameters and requested outputs
    ALWAYS = auto()


class Header(Protocol):
    """A request without its tensors."""

    @property
    def request_id(self) -> str: ...
    @property
    def outputs(self) -> tuple[str, ...]: ...
    @property
    def parameters(self) -> dict[str, Parameter]: ...
    @property
    def correlation_id(self) -> int | str: ...
    @property
    def flags(self) -> int: ...
    @property
    def timeout_us(self) -> int: ...
    @property
    def keep(self) -> tuple[str, ...]:
        """The outputs whose consumer is in this worker."""

    @property
    def headers(self) -> Headers: ...
    @property
    def arrived(self) -> float:
        """When the front end accepted it, on the monotonic clock."""


class Task(Protocol):
    """A request that a runtime must answer. It may do so later, from any thread."""

    @property
    def header(self) -> Header: ...

    @property
    def call_ids(self) -> list[int]: ...

    @property
    def keepsake(self) -> object:
        """What `reschedule` was given, the last time that the request ran."""

    def take_inputs(self) -> NamedArrays:
        """The inputs, private to the runtime. The task lets go of them."""

    def respond(
        self,
        outputs: NamedArrays | None,
        parameters: dict[str, Parameter] | None = None,
        error: InferenceError | None = None,
        *,
        final: bool = True,
        flush: bool = True,
    ) -> None:
        """Send a response; ignored once the task has ended.

        Without `flush` it leaves with the end of the batch. The outputs may be overwritten as
        soon as this returns, except those in `header.keep`, which change hands.
        """

    def reschedule(self, keepsake: object) -> None:
        """Have the request run again, unless it has ended. Call it before `execute` returns."""

    def abandon(self, error: InferenceError) -> None:
        """End with an error without waiting for any lock, as a finalizer must."""

    def is_cancelled(self) -> bool: ...


class LoneTask(Task, Protocol):
    """What a runtime that never merges is given."""

    def has_room(self) -> bool:
        """Whether `respond` would return without waiting for the consumer."""

    def on_cancel(self, callback: Callable[[], object]) -> None:
        """It is called on another thread, or at once if the request is cancelled already."""


class Runtime(Protocol):
    """One instance of a model. Constructing it reads the model's file."""

    def complete(self, config: Config) -> Config:
        """The config with what the model's file adds to it."""

    def initialize(self, config: Config) -> None: ...

    @property
    def probe(self) -> Callable[[], bool] | None:
        """The model's own readiness check. It runs beside `execute`, on another thread."""

    @property
    def merging(self) -> Merging: ...

    def place(self, parts: Sequence[Array]) -> Array:
        """Join the parts by rows, in private memory of the kind that the model takes."""

    def execute(self, tasks: Sequence[Task]) -> None:
        """Run a batch. An exception fails every task of it that has not ended."""

    def when_finished(self, callback: Callable[[], None]) -> None:
        """Call back once the last batch no longer occupies this instance."""

    def finalize(self) -> None: ...


class Outgoing(NamedTuple):
    """A call from a model to another."""

    model: str
    version: str
    request_id: str
    inputs: NamedArrays
    outputs: tuple[str, ...]
    parameters: dict[str, Parameter]
    correlation_id: int | str
    flags: int
    timeout_us: int
    streaming: bool
    parents: list[int] | None
    holds_lane: bool


class Received(NamedTuple):
    outputs: NamedArrays
    parameters: dict[str, Parameter] | None
    error: InferenceError | None
    final: bool


class Incoming(Protocol):
    """The responses to an `Outgoing` call. Dropping it discards the rest of them."""

    def take(self) -> Received:
        """Wait for the next response. There is none after the final one."""

    def on_arrival(self, callback: Callable[[], None]) -> None:
        """Call back, perhaps on another thread and perhaps twice, once `take` would not wait."""

    def cancel(self) -> None: ...


class Services(Protocol):
    """What the worker offers the model of one lane. Works from any thread or forked child."""

    @property
    def devices(self) -> Devices: ...

    @property
    def shares_worker(self) -> bool: ...

    def log(self, level: int, text: str, call_ids: Sequence[int] = ()) -> None: ...

    def call(self, call: Outgoing) -> Incoming: ...

    def is_model_ready(self, name: str, version: str) -> bool: ...

    def load_model(self, name: str, config: str, files: Mapping[str, bytes]) -> None:
        """Like the next two, it raises InferenceError if the server refuses."""

    def unload_model(self, name: str, dependents: bool) -> None: ...

    def declare_family(self, name: str, description: str, kind: Kind) -> FamilyHandle: ...


RuntimeFactory: TypeAlias = Callable[[Instance, Services], Runtime]
