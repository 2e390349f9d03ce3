"""Everything that the front end and a worker say to each other.

Fields hold only exact built-in types, so a message can be read by another Python version and
reading one never runs code.
"""

from typing import Any, NamedTuple, TypeAlias, TypedDict

from inferlane.core.errors import Code, InferenceError, printable
from inferlane.core.model_metrics import Labels
from inferlane.core.request import Parameter, TensorParameters
from inferlane.core.spec import Shape
from inferlane.core.window import RESPONSE_OVERHEAD
from inferlane.ipc.front_end_messages import FrontEndMessage

IPC_HANDLE_BYTES = 64


class Export(NamedTuple):
    """Where a worker has put a device tensor for others to read."""

    exporter: int  # the worker's number, which tells whether it is alive
    device_id: int
    memory: bytes  # an IPC handle, like `event`
    offset: int
    event: bytes  # the tensor is there once this has passed


class CudaRegion(NamedTuple):
    """A client's CUDA shared memory."""

    id: int
    device_id: int
    handle: bytes
    byte_size: int


class OnDevice(TypedDict):
    """A tensor on a GPU, in another process than its reader."""

    token: int
    nbytes: int
    export: tuple[Any, ...] | None  # the fields of an `Export`, or else the reader sends `Fetch`


# The bytes themselves; (offset, size, token) in the arena; the token of a tensor that stays in its
# worker; or `OnDevice`. Whoever receives a token from its owner sends it back in `Release`.
Payload: TypeAlias = bytes | tuple[int, int, int] | int | OnDevice
# name, datatype, shape, payload, whether somebody else reads the same memory, and parameters
WireTensor: TypeAlias = tuple[str, str, Shape, Payload, bool, TensorParameters]
WireHeader: TypeAlias = tuple[Any, ...]  # the fields of a `RequestHeader`
# call id, header, inputs, and when the server accepted it, on the monotonic clock
WireRequest: TypeAlias = tuple[int, WireHeader, list[WireTensor], float]
WireError: TypeAlias = tuple[int, str]
# When a request's batch began, on the monotonic clock that processes share; then its `Phases`.
Times: TypeAlias = tuple[float, float, float, float]

# The size of the window between a worker and the server, for the responses to one request.
WINDOW_BYTES = 1 << 20


def wire_error(error: InferenceError | None) -> WireError | None:
    return None if error is None else (int(Code(error.code)), printable(error.message))


def read_error(error: WireError | None) -> InferenceError | None:
    return None if error is None else InferenceError(Code(error[0]), error[1])


def window_cost(tensors: list[WireTensor] | None) -> int:
    """What a response takes from its call's window. Both sides must agree on it."""
    cost = RESPONSE_OVERHEAD
    for _, _, _, payload, _, _ in tensors or ():
        if isinstance(payload, bytes):
            cost += len(payload)
        elif isinstance(payload, dict):
            cost += payload["nbytes"]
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
    lane_id: int = 0  # from a worker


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
    padding: tuple[Any, ...] | None = None  # the fields of a `Padding`


class Probe(NamedTuple):
    """Ask the model whether it is ready."""

    question_id: int
    lane_id: int


class Finalize(NamedTuple):
    question_id: int
    lane_id: int


class Run(NamedTuple):
    """Run these requests as one batch."""

    lane_id: int
    requests: list[WireRequest]


class AbortSequence(NamedTuple):
    """The model will get no more of this sequence, although it has not seen its END."""

    lane_id: int
    sequence_id: int | str
    reason: str


class Credit(NamedTuple):
    """The consumer has taken this much of a call's window."""

    call_id: int
    cost: int


class Verbosity(NamedTuple):
    verbose: bool


class Elsewhere(NamedTuple):
    """A reload has moved the callee of this local `Invoke`; send it again with its bytes."""

    call_id: int


class Lend(NamedTuple):
    """Serve the link that waits on the fork socket."""

    link: tuple[Any, ...]  # the fields of a `LinkSpec`, as in the next


class Recall(NamedTuple):
    """The link has been shut down. Its calls count as one batch, which ends with `Done`."""

    link: tuple[Any, ...]


class Download(NamedTuple):
    """Ask for an exported tensor as a `Payload` in host memory."""

    question_id: int
    token: int


class OpenRegion(NamedTuple):
    question_id: int
    region: tuple[Any, ...]  # the fields of a `CudaRegion`, as in the next two


class ReadRegion(NamedTuple):
    """Ask for a `Payload`, which may be an export if the region is on this GPU."""

    question_id: int
    region: tuple[Any, ...]
    offset: int
    size: int
    gpu: int | None


class WriteRegion(NamedTuple):
    question_id: int
    region: tuple[Any, ...]
    offset: int
    tensor: WireTensor


class CloseRegion(NamedTuple):
    question_id: int
    region_id: int


# From a worker.


class Done(NamedTuple):
    """The lane has finished its oldest batch. The batch's calls may stay open."""

    lane_id: int
    input_seconds: float = 0.0
    seconds: float = 0.0  # in all


class Reschedule(NamedTuple):
    """Submit this call again. It stays open meanwhile."""

    lane_id: int
    call_id: int


class Retry(NamedTuple):
    """Run these calls again as a batch of their own."""

    lane_id: int
    call_ids: list[int]


class ReportUsage(NamedTuple):
    lane_id: int
    usage: tuple[Any, ...]  # the fields of a `Usage`


class HandOver(NamedTuple):
    """The lane's link has ended with this call open, so its reply will go to the front end."""

    lane_id: int
    rows: int
    arrived: float


class Invoke(NamedTuple):
    """A model calls another (BLS)."""

    call_id: int
    model: str
    version: str
    header: WireHeader
    inputs: list[WireTensor]
    streaming: bool
    lane_id: int  # 0 in a forked child
    parents: list[int] | None  # the calls it serves; None where the thread does not tell
    holds_lane: bool  # `execute` itself made the call, and waits for it
    local: bool  # its tensors stay in this worker
    gpu: int | None  # where the caller wants the outputs; None for the host


class Abort(NamedTuple):
    """A call cannot be sent again after `Elsewhere`. Answer it with this error."""

    call_id: int
    error: str


class Throttle(NamedTuple):
    """The caller of an `Invoke` has fallen behind, or caught up."""

    call_id: int
    paused: bool


class AskLease(NamedTuple):
    """Ask for the fields of a `LinkSpec`, or None. Link and ledger wait on the fork socket."""

    question_id: int
    lane_id: int
    model: str
    version: str


class CallBegan(NamedTuple):
    """On a lease's ledger: a call is about to go over the link."""

    nbytes: int


class ReadLedger(NamedTuple):
    """Make room in the ledger of the worker's lease on this model."""

    model: str
    version: str


class Called(NamedTuple):
    """A call over a link has succeeded. It goes on the lease's ledger, unless that has ended."""

    model: str
    version: str
    rows: int
    arrived: float
    times: Times


class Resume(NamedTuple):
    """A link has ended with this call open. Answer it like an `Invoke`."""

    call_id: int
    model: str
    version: str
    rows: int
    arrived: float
    parents: list[int] | None


class AskReady(NamedTuple):
    question_id: int
    model: str
    version: str


class AskLocal(NamedTuple):
    """Ask whether this worker could run the model. None means that it is not served."""

    question_id: int
    model: str
    version: str


class AskGpu(NamedTuple):
    """Ask for `Servable.input_gpu`, in a list that is empty if the model is not served."""

    question_id: int
    model: str
    version: str


class Fetch(NamedTuple):
    """Ask for another `Payload` in place of an `OnDevice` that the worker cannot open."""

    question_id: int
    token: int


class IpcFailed(NamedTuple):
    reason: str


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
    lane_id: int = 0  # which has them


class Fatal(NamedTuple):
    """The worker is about to exit, for this reason."""

    reason: str


Common: TypeAlias = Reply | Cancel | Release | Answer
Loading: TypeAlias = Open | Complete | Initialize | Finalize
ToLane: TypeAlias = Loading | Probe | Run | AbortSequence | Lend | Recall
ToCopier: TypeAlias = Download | OpenRegion | ReadRegion | WriteRegion | CloseRegion
ToWorker: TypeAlias = ToLane | ToCopier | Credit | Verbosity | Elsewhere
Metering: TypeAlias = DeclareFamily | ForgetFamily | OpenSeries | UpdateSeries | ReadSeries
Calling: TypeAlias = Invoke | Abort | Throttle | AskLocal | AskGpu | Fetch
Leasing: TypeAlias = AskLease | CallBegan | Called | ReadLedger | Resume
FromModel: TypeAlias = Calling | Leasing | AskReady | Load | Unload | Metering | Log
FromLane: TypeAlias = Reply | Done | Reschedule | Retry | ReportUsage | HandOver
FromWorker: TypeAlias = FromLane | Fatal | IpcFailed | FromModel
Message: TypeAlias = Common | ToWorker | FromWorker | FrontEndMessage
