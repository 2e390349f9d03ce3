"""What a lane and a runtime expect of each other."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol, TypeAlias

from inferlane.core.arrays import Array
from inferlane.core.errors import InferenceError, LoadError
from inferlane.core.model_metrics import FamilyHandle, Kind
from inferlane.core.request import Parameter, RequestHeader, TensorParameters
from inferlane.core.spec import DEFAULT_MAX_BATCH_SIZE, InstanceKind
from inferlane.core.statistics import Usage
from inferlane.worker.devices.registry import Devices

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
    stuck_timeout: float
    is_first: bool = True  # it alone logs what holds for all of the model's instances
    runs_backend_script: bool = False  # `file` is the backend's, and outside `folder`
    default_max_batch_size: int = DEFAULT_MAX_BATCH_SIZE


class Merging(Enum):
    """When the requests of a batch are given to a model as one."""

    NEVER = auto()
    IF_ALIKE = auto()  # the model can see their parameters and requested outputs
    ALWAYS = auto()


class Task(Protocol):
    """A request that a runtime must answer. It may do so later, from any thread."""

    header: RequestHeader
    arrived: float  # when the server accepted it, on the monotonic clock
    call_ids: list[int]
    saved_state: object = None  # what `reschedule` was given, the last time that the request ran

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
        soon as this returns, except those in `header.keep`, which now belong to their next
        consumer. A parameter that cannot be sent ends the task with an error that names it.
        """

    def reschedule(self, saved_state: object) -> None:
        """Have the request run again, unless it has ended. Call it before `execute` returns."""
        raise AssertionError("an iterative model's requests are never merged or run by LocalModel")

    def abandon(self, error: InferenceError) -> None:
        """End with an error without waiting for any lock, as a finalizer must."""

    def is_cancelled(self) -> bool: ...


class LoneTask(Task, Protocol):
    """What a runtime that never merges is given."""

    input_parameters: dict[str, TensorParameters]  # by name, for the inputs that have any

    def has_room(self) -> bool:
        """Whether `respond` would return without waiting for the consumer."""

    def on_cancel(self, callback: Callable[[], object]) -> None:
        """It is called on another thread, or at once if the request is cancelled already."""


class Runtime(ABC):
    """One instance of a model. Constructing it reads the model's file."""

    merging = Merging.NEVER
    picks_outputs = False  # it sends only the requested outputs, so the task need not filter them
    takes_plain_inputs = False  # `place` would not change a lone array in private host memory
    reuses_outputs = True  # the model may write to an output's memory once it has been sent

    def __init__(self, instance: Instance, services: "Services") -> None:
        self._instance = instance
        self._services = services

    @abstractmethod
    def complete(self, config: Config) -> Config:
        """The config with what the model's file adds to it."""

    @abstractmethod
    def initialize(self, config: Config) -> None: ...

    @property
    def probe(self) -> Callable[[], bool] | None:
        """The model's own readiness check. It runs beside `execute`, on another thread."""
        return None

    def place(self, parts: Sequence[Array]) -> Array:
        """Join the parts by rows, in private memory of the kind that the model takes."""
        return self._services.devices.join_on_host(parts)

    @abstractmethod
    def execute(self, tasks: Sequence[Task]) -> None:
        """Run a batch. An exception fails every task of it that has not ended."""

    def abort_sequence(self, sequence_id: int | str, reason: str) -> None:
        """A sequence of which it has run some requests has ended without END."""
        return

    def when_finished(self, callback: Callable[[], None]) -> None:
        """Call back once the last batch no longer occupies this instance."""
        callback()

    @abstractmethod
    def finalize(self) -> None: ...


class BlsCall(NamedTuple):
    """A call from one model to another."""

    model: str
    version: str
    header: RequestHeader
    inputs: NamedArrays
    streaming: bool
    parents: list[int] | None  # the requests that it is made for; None if that is unknown
    holds_lane: bool  # `execute` itself makes the call
    gpu: int | None = None  # where the caller wants the outputs; None for the host
    blocks: bool = False  # the calling thread does nothing else until the one response comes


class Received(NamedTuple):
    """One response to a `BlsCall`."""

    outputs: NamedArrays
    parameters: dict[str, Parameter] | None
    error: InferenceError | None
    final: bool


class BlsResponses(Protocol):
    """The responses to a `BlsCall`. Dropping it discards the rest of them."""

    def take(self) -> Received:
        """Wait for the next response. There is none after the final one."""

    def on_arrival(self, callback: Callable[[], None]) -> None:
        """Call back, perhaps on another thread and perhaps twice, once `take` would not wait."""

    def cancel(self) -> None: ...


class Services(Protocol):
    """What the worker offers the model of one lane. Works from any thread or forked child."""

    devices: Devices
    shares_worker: bool

    def log(self, level: int, text: str, call_ids: Sequence[int] = ()) -> None: ...

    def report_usage(self, usage: Usage, *, flush: bool = False) -> None:
        """For the metrics. Without `flush` it leaves with the lane's next message."""

    def call(self, call: BlsCall) -> BlsResponses: ...

    def is_model_ready(self, name: str, version: str) -> bool: ...

    def load_model(self, name: str, config: str, files: Mapping[str, bytes]) -> None:
        """This method and the next two raise InferenceError if the server refuses."""

    def unload_model(self, name: str, dependents: bool) -> None: ...

    def declare_family(self, name: str, description: str, kind: Kind) -> FamilyHandle: ...


RuntimeFactory: TypeAlias = Callable[[Instance, Services], Runtime]


def parameter(config: Config, key: str) -> str | None:
    value = config["parameters"].get(key)
    return None if value is None else str(value.get("string_value", "")).strip()


def count_parameter(config: Config, key: str) -> int:
    """0 if it is not set. Raises LoadError."""
    value = parameter(config, key) or "0"
    if not (value.isascii() and value.isdigit() and len(value) < 10):
        raise LoadError(f"parameter {key} must be a whole number, got '{value}'")
    return int(value)
