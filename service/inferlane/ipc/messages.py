"""Everything that the front end and a worker say to each other.

Fields hold only exact built-in types, so a message can be read by another Python version and
reading one never runs code.
"""

from typing import Any, NamedTuple, TypeAlias

from inferlane.core.errors import Code, InferenceError
from inferlane.core.hosting import Headers
from inferlane.core.model_metrics import Labels
from inferlane.core.request import Parameter
from inferlane.core.spec import Shape

# The bytes themselves; (offset, size, token) in the arena; or the token of a tensor that stays
# in its worker. Whoever receives a token from its owner sends it back in `Release`.
Payload: TypeAlias = bytes | tuple[int, int, int] | int
# name, datatype, shape, payload, and whether somebody else reads the same memory
WireTensor: TypeAlias = tuple[str, str, Shape, Payload, bool]
WireError: TypeAlias = tuple[int, str]
# When a request's batch began, on the monotonic clock that processes share; then its `Phases`.
Times: TypeAlias = tuple[float, float, float, float]

# A producer waits while this many bytes of one call's responses are unacknowledged.
WINDOW_BYTES = 1 << 20
# What a response costs beside its tensors, so that tiny ones are bounded too.
RESPONSE_OVERHEAD = 512


def wire_error(error: InferenceError | None) -> WireError | None:
    return None if error is None else (int(error.code), error.message)


def read_error(error: WireError | None) -> InferenceError | None:
    return None if error is None else InferenceError(Code(error[0]), error[1])


def window_cost(tensors: list[WireTensor] | None) -> int:
    """What a response takes from its call's window. Both sides must agree on it."""
    cost = RESPONSE_OVERHEAD
    for _, _, _, payload, _ in tensors or ():
        if isinstance(payload, bytes):
            cost += len(payload)
        else:
            cost += payload[1] if isinstance(payload, tuple) else WINDOW_BYTES // 16
    return cost


# In both directions. Each side numbers the calls and questions that it starts.


class Reply(NamedTuple):
    call_id: int
    outputs: list[WireTensor] | None
    parameters: dict[str, Parameter] | None
    error: WireError | None
    final: bool
    times: Times | None = None  # with a worker's final one


class Cancel(NamedTuple):
    call_id: int


class Release(NamedTuple):
    token: int


class Answer(NamedTuple):
    question_id: int
    value: Any
    error: str | None


# From the front end.


class Open(NamedTuple):
    """Create a lane and read its model's file."""

    question_id: int
    lane_id: int
    instance: dict[str, Any]  # the fields of `runtimes.base.Instance`


class Complete(NamedTuple):
    """Ask what the model's file adds to its config."""

    question_id: int
    lane_id: int
    config_json: str


class Initialize(NamedTuple):
    question_id: int
    lane_id: int
    config_json: str


class Probe(NamedTuple):
    """Ask the model whether it is ready."""

    question_id: int
    lane_id: int


class Finalize(NamedTuple):
    question_id: int
    lane_id: int


class Submit(NamedTuple):
    """One request of the batch that the next `Run` closes."""

    call_id: int
    request_id: str
    inputs: list[WireTensor]
    outputs: tuple[str, ...]
    parameters: dict[str, Parameter]
    correlation_id: int | str
    flags: int
    timeout_us: int
    keep: tuple[str, ...]
    headers: Headers = ()
    arrived: float = 0.0


class Run(NamedTuple):
    lane_id: int


class Credit(NamedTuple):
    """The consumer has taken this much of a call's window."""

    call_id: int
    cost: int


class Verbosity(NamedTuple):
    verbose: bool


class Collect(NamedTuple):
    """Collect garbage, among which may be the sender of a request that is still open."""


class Elsewhere(NamedTuple):
    """A reload has moved the callee of this local `Invoke`; send it again with its bytes."""

    call_id: int


# From a worker.


class Done(NamedTuple):
    """The lane has finished its oldest batch. The batch's calls may stay open."""

    lane_id: int
    input_seconds: float = 0.0
    seconds: float = 0.0  # in all


class Reschedule(NamedTuple):
    """Submit this call again. It stays open meanwhile."""

    call_id: int


class Retry(NamedTuple):
    """Run these calls again as a batch of their own."""

    call_ids: list[int]


class Invoke(NamedTuple):
    """A model calls another (BLS)."""

    call_id: int
    model: str
    version: str
    request_id: str
    inputs: list[WireTensor]
    outputs: tuple[str, ...]
    parameters: dict[str, Parameter]
    correlation_id: int | str
    flags: int
    timeout_us: int
    streaming: bool
    lane_id: int | None  # None in a forked child
    parents: list[int] | None  # the calls it serves; None where the thread does not tell
    holds_lane: bool
    local: bool  # its tensors stay in this worker


class Throttle(NamedTuple):
    """The caller of an `Invoke` has fallen behind, or caught up."""

    call_id: int
    paused: bool


class AskReady(NamedTuple):
    question_id: int
    model: str
    version: str


class AskLocal(NamedTuple):
    """Ask whether this worker could run the model. None means that it is not served."""

    question_id: int
    model: str
    version: str


class Load(NamedTuple):
    question_id: int
    caller: str
    model: str
    config: str
    files: dict[str, bytes]


class Unload(NamedTuple):
    question_id: int
    caller: str
    model: str
    dependents: bool


class DeclareFamily(NamedTuple):
    question_id: int
    family: str
    description: str
    kind: int


class ForgetFamily(NamedTuple):
    declaration: int  # the question that declared it


class OpenSeries(NamedTuple):
    family: str
    labels: Labels
    bounds: tuple[float, ...]


class UpdateSeries(NamedTuple):
    family: str
    labels: Labels
    value: float
    replace: bool


class ReadSeries(NamedTuple):
    question_id: int
    family: str
    labels: Labels


class Log(NamedTuple):
    model: str
    level: int
    text: str
    call_ids: tuple[int, ...] = ()  # the requests that it is about


class Fatal(NamedTuple):
    """The worker is about to exit, for this reason."""

    reason: str


Common: TypeAlias = Reply | Cancel | Release | Answer
ToLane: TypeAlias = Open | Complete | Initialize | Probe | Finalize | Submit | Run
ToWorker: TypeAlias = ToLane | Credit | Verbosity | Collect | Elsewhere
Metering: TypeAlias = DeclareFamily | ForgetFamily | OpenSeries | UpdateSeries | ReadSeries
FromModel: TypeAlias = Invoke | Throttle | AskReady | AskLocal | Load | Unload | Metering | Log
FromWorker: TypeAlias = Done | Reschedule | Retry | Fatal | FromModel
Message: TypeAlias = Common | ToWorker | FromWorker
