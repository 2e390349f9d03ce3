"""A model's checked configuration, in the form that the request path reads."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeAlias

from inferlane.core.hosting import HOSTED, Plan

Shape: TypeAlias = tuple[int, ...]
InstanceKind: TypeAlias = Literal["CPU", "GPU", "MODEL"]

PYTHON = "python"
DEFAULT_QUEUE_BYTES = 192 << 20


@dataclass(frozen=True, slots=True)
class TensorSpec:
    name: str
    datatype: str
    dims: Shape  # without the batch dimension; -1 matches any size
    reshape: Shape | None = None  # what the model sees in place of `dims`
    optional: bool = False
    ragged: bool = False
    labels: tuple[bytes, ...] = ()


@dataclass(frozen=True, slots=True)
class BatchPolicy:
    max_rows: int
    preferred_rows: frozenset[int] = frozenset()
    max_delay: float = 0.0


@dataclass(frozen=True, slots=True)
class LevelPolicy:
    """The rules for the requests of one priority."""

    max_waiting: int = 0  # 0 means no limit of the model's own
    timeout_us: int = 0
    allow_timeout_override: bool = False
    delays: bool = False  # a request that times out goes to the back, and is not refused


@dataclass(frozen=True, slots=True)
class QueuePolicy:
    max_bytes: int = DEFAULT_QUEUE_BYTES
    levels: int = 0  # of priority
    default_level: int = 0
    default: LevelPolicy = LevelPolicy()
    by_level: Mapping[int, LevelPolicy] = field(default_factory=dict)
    preserve_ordering: bool = False


@dataclass(frozen=True, slots=True)
class ControlSpec:
    """An input that the server adds, to tell the model about a request's sequence."""

    name: str
    kind: Literal["START", "END", "READY", "CORRID"]
    datatype: str
    false_true: tuple[bytes, ...] = ()


@dataclass(frozen=True, slots=True)
class StateSpec:
    """An output that the server hands back as an input of the sequence's next request."""

    input: str
    output: str
    datatype: str
    dims: Shape
    initial_dims: Shape
    initial: bytes


@dataclass(frozen=True, slots=True)
class SequencePolicy:
    slots: int  # of each instance
    direct: bool  # a request's place in its batch is its sequence's slot
    max_idle: float
    min_utilization: float = 0.0
    controls: tuple[ControlSpec, ...] = ()
    states: tuple[StateSpec, ...] = ()
    iterative: bool = False


@dataclass(frozen=True, slots=True)
class InstanceSpec:
    name: str
    kind: InstanceKind
    device_id: int = 0


@dataclass(frozen=True, slots=True)
class StepSpec:
    model: str
    version: str  # "" for the newest
    inputs: Mapping[str, str]  # the member's input -> the ensemble's tensor
    outputs: Mapping[str, str]  # the member's output -> the ensemble's tensor


@dataclass(frozen=True, slots=True)
class ModelSpec:
    name: str
    version: str
    platform: str
    backend: str = ""
    folder: Path = Path()  # the model's, as the operator spelled it
    file: Path = Path()  # what the runtime opens
    max_batch_size: int = 0
    inputs: Mapping[str, TensorSpec] = field(default_factory=dict)
    outputs: Mapping[str, TensorSpec] = field(default_factory=dict)
    decoupled: bool = False
    batching: BatchPolicy | None = None
    queue: QueuePolicy = field(default_factory=QueuePolicy)
    sequences: SequencePolicy | None = None
    cached: bool = False
    instances: tuple[InstanceSpec, ...] = ()
    steps: tuple[StepSpec, ...] = ()
    max_inflight_steps: int = 0
    worker_group: str = ""
    environment: Path | None = None  # a Python environment of its own: a folder or an archive
    merge_requests: bool = False
    isolate_failures: bool = False
    execute_timeout: float = 0.0
    config_json: str = "{}"  # as Triton hands it to a model
    plan: Plan | None = None  # of a hosted model
    # Then `inputs` or `outputs` are only what it publishes.
    takes_any_input: bool = False
    gives_any_output: bool = False
    reads_headers: bool = False

    def input(self, name: str) -> TensorSpec:
        """With no datatype if anything will do, like `output`."""
        return TensorSpec(name, "", ()) if self.takes_any_input else self.inputs[name]

    def output(self, name: str) -> TensorSpec:
        return TensorSpec(name, "", ()) if self.gives_any_output else self.outputs[name]

    def full_shape(self, tensor: TensorSpec) -> Shape:
        return (-1, *tensor.dims) if self.max_batch_size else tensor.dims

    def has_streams(self, instance: InstanceSpec) -> bool:
        """Whether the instance runs on streams of ours. Python models keep the default one."""
        return instance.kind == "GPU" and self.backend not in (PYTHON, *HOSTED)


def fits(shape: Shape, pattern: Shape) -> bool:
    return shape == pattern or (
        len(shape) == len(pattern)
        and all(want in (-1, got) for got, want in zip(shape, pattern, strict=True))
    )


def translate(shape: Shape, source: Shape, target: Shape) -> Shape:
    """Rewrite a shape that fits `source` as `target`, whose wildcards match in order."""
    sizes = (got for got, want in zip(shape, source, strict=True) if want == -1)
    return tuple(next(sizes) if want == -1 else want for want in target)


def show(shape: Shape) -> str:
    return f"[{','.join(map(str, shape))}]"
