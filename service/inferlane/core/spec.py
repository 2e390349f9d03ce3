"""A model's checked configuration, in the form that the request path reads."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from inferlane.core.padding import Padding
from inferlane.core.signature import Signature

Shape: TypeAlias = tuple[int, ...]
InstanceKind: TypeAlias = Literal["CPU", "GPU", "MODEL"]

PYTHON, PYTORCH, ONNX, TRANSFORMERS = "python", "pytorch", "onnxruntime", "transformers"
FOREST, TENSORFLOW = "fil", "tensorflow"
PADDING_BACKENDS = (PYTHON, PYTORCH, ONNX, TENSORFLOW)
DEFAULT_MAX_BATCH_SIZE = 4
DEFAULT_BACKEND_DIRECTORY = Path("/opt/tritonserver/backends")
DEFAULT_QUEUE_BYTES = 192 << 20
DEFAULT_STUCK_TIMEOUT = 20.0
DEFAULT_BATCH_TOKENS = {"CPU": 2048, "GPU": 16384}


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
class LengthPolicy:
    """Batching by length."""

    max_tokens: int = 0  # 0 for the default of the instance's kind
    padding: Padding | None = None  # None for a text model, whose runtime pads its own tokens

    def budget(self, kind: InstanceKind) -> int:
        return self.max_tokens or DEFAULT_BATCH_TOKENS["GPU" if kind == "GPU" else "CPU"]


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
    ends_with_stream: bool = False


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
    runs_backend_script: bool = False  # a Python model whose `file` is under --backend-directory
    default_max_batch_size: int = DEFAULT_MAX_BATCH_SIZE  # for auto-complete to give a SavedModel
    max_batch_size: int = 0
    inputs: Mapping[str, TensorSpec] = field(default_factory=dict)
    outputs: Mapping[str, TensorSpec] = field(default_factory=dict)
    decoupled: bool = False
    batching: BatchPolicy | None = None
    lengths: LengthPolicy | None = None  # only beside `batching`
    queue: QueuePolicy = field(default_factory=QueuePolicy)
    sequences: SequencePolicy | None = None
    cached: bool = False
    instances: tuple[InstanceSpec, ...] = ()
    steps: tuple[StepSpec, ...] = ()
    max_inflight_steps: int = 0
    worker_group: str = ""
    environment: Path | None = None  # a Python environment of its own: a folder or an archive
    pads: bool = False  # known before the config is complete, unlike `padding`
    merge_requests: bool = False
    isolate_failures: bool = False
    # In seconds; 0 means no limit.
    execute_timeout: float = 0.0
    load_timeout: float | None = None  # None for the server's, like the next
    finalize_timeout: float | None = None
    stuck_timeout: float = DEFAULT_STUCK_TIMEOUT
    config_json: str = "{}"  # as Triton hands it to a model
    signature: Signature = Signature()  # noqa: RUF009 (it is immutable)

    @property
    def padding(self) -> Padding | None:
        return self.lengths.padding if self.lengths else None

    @property
    def counts_tokens(self) -> bool:
        return bool(self.signature.task or self.lengths)

    def input(self, name: str) -> TensorSpec:
        """Its datatype is empty if the model takes any input. `output` is alike."""
        return TensorSpec(name, "", ()) if self.signature.takes_any_input else self.inputs[name]

    def output(self, name: str) -> TensorSpec:
        return TensorSpec(name, "", ()) if self.signature.gives_any_output else self.outputs[name]

    def full_shape(self, tensor: TensorSpec) -> Shape:
        return (-1, *tensor.dims) if self.max_batch_size else tensor.dims

    def is_padded_scalar(self, tensor: TensorSpec, shape: Shape) -> bool:
        """Whether this is an ONNX scalar with the dims [1] of Triton's auto-complete."""
        is_scalar = self.backend == ONNX and not tensor.dims and tensor.reshape is None
        return is_scalar and fits(shape, (*self.full_shape(tensor), 1))

    def has_streams(self, instance: InstanceSpec) -> bool:
        """Whether the instance runs on streams of ours. Python models keep the default one."""
        return instance.kind == "GPU" and self.backend in (PYTORCH, ONNX)

    def takes_device_tensors(self, instance: InstanceSpec) -> bool:
        if instance.kind != "GPU" or self.backend != PYTHON:
            return self.has_streams(instance)
        parameters = json.loads(self.config_json).get("parameters", {})
        return bool(parameters.get("FORCE_CPU_ONLY_INPUT_TENSORS", {}).get("string_value") == "no")


class Timeouts(NamedTuple):
    """In seconds; 0 means no limit."""

    load: float = 3600.0  # for each step, in which a model may download its weights
    finalize: float = 30.0

    def for_model(self, spec: ModelSpec) -> "Timeouts":
        return Timeouts(
            self.load if spec.load_timeout is None else spec.load_timeout,
            self.finalize if spec.finalize_timeout is None else spec.finalize_timeout,
        )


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
