"""Checks a config whose defaults are filled, and freezes it as a `ModelSpec`."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from inferlane.core import datatypes
from inferlane.core.errors import ConfigError, LoadError
from inferlane.core.padding import LENGTH_AXIS
from inferlane.core.spec import (
    DEFAULT_STUCK_TIMEOUT,
    FOREST,
    PADDING_BACKENDS,
    TRANSFORMERS,
    BatchPolicy,
    InstanceKind,
    InstanceSpec,
    ModelSpec,
    Shape,
    StepSpec,
    TensorSpec,
    show,
)
from inferlane.server.repository.config import files, settings
from inferlane.server.repository.config.as_json import to_json
from inferlane.server.repository.config.backends import ENSEMBLE, runtime_of
from inferlane.server.repository.config.forests import check_forest
from inferlane.server.repository.config.length_specs import length_policy
from inferlane.server.repository.config.queue_specs import batch_policy, queue_policy
from inferlane.server.repository.config.sequence_specs import sequence_policy
from inferlane.server.repository.config.text_models import check_text_settings
from inferlane_protocol import model_config_pb2 as pb

_KINDS: dict[int, InstanceKind] = {
    pb.ModelInstanceGroup.KIND_CPU: "CPU",
    pb.ModelInstanceGroup.KIND_GPU: "GPU",
    pb.ModelInstanceGroup.KIND_MODEL: "MODEL",
}


def placement_spec(config: pb.ModelConfig, folder: Path, version: int, file: Path) -> ModelSpec:
    """Enough to start the model's workers on `file`. They may then complete its config."""
    spec = ModelSpec(config.name, str(version), config.platform or config.backend, folder=folder)
    if config.platform == ENSEMBLE:
        return spec
    if not file.exists():
        raise LoadError(f"the model's file {file} does not exist")
    if config.backend == TRANSFORMERS:
        check_text_settings(config)
    if config.backend == FOREST:
        check_forest(config)
    runtime = runtime_of(config)
    return replace(
        spec,
        backend=runtime,
        file=file,
        runs_backend_script=runtime != config.backend,
        instances=_instances(config),
        worker_group=settings.text(config, settings.WORKER_GROUP),
        environment=files.environment(settings.text(config, files.ENVIRONMENT), folder),
        pads=LENGTH_AXIS in config.parameters and runtime in PADDING_BACKENDS,
        merge_requests=settings.flag(config, settings.MERGE_REQUESTS),
        isolate_failures=settings.flag(config, settings.ISOLATE_FAILURES),
        load_timeout=settings.seconds(config, settings.LOAD_TIMEOUT, None),
        finalize_timeout=settings.seconds(config, settings.FINALIZE_TIMEOUT, None),
        stuck_timeout=settings.seconds(config, settings.STUCK_TIMEOUT, DEFAULT_STUCK_TIMEOUT),
        config_json=to_json(config),
    )


def full_spec(config: pb.ModelConfig, placement: ModelSpec) -> ModelSpec:
    if config.max_batch_size < 0:
        raise ConfigError("max_batch_size cannot be negative; 0 turns it off", "max_batch_size")
    batching = batch_policy(config)
    if (signature := placement.signature).max_batch > 1:  # each request counts as a row
        batching = BatchPolicy(signature.max_batch, max_delay=signature.batch_delay)
    spec = replace(
        placement,
        max_batch_size=config.max_batch_size,
        inputs=_tensors("input", config.input, placement.folder),
        outputs=_tensors("output", config.output, placement.folder),
        decoupled=config.model_transaction_policy.decoupled,
        batching=batching,
        queue=queue_policy(config),
        sequences=sequence_policy(config, placement.folder),
        execute_timeout=settings.seconds(config, settings.EXECUTE_TIMEOUT, 0.0),
        cached=config.response_cache.enable,
        steps=_steps(config) if config.platform == ENSEMBLE else (),
        max_inflight_steps=config.ensemble_scheduling.max_inflight_requests,
        config_json=to_json(config),
    )
    if (lengths := length_policy(config, spec)) is None:
        return spec
    # Batching by length needs neither `dynamic_batching` nor `inferlane.merge_requests`.
    batching = batching or BatchPolicy(max(config.max_batch_size, 1))
    merges = spec.merge_requests or spec.pads
    return replace(spec, batching=batching, lengths=lengths, merge_requests=merges)


def _instances(config: pb.ModelConfig) -> tuple[InstanceSpec, ...]:
    instances = []
    for index, group in enumerate(config.instance_group):
        if group.kind not in _KINDS:
            raise ConfigError(f"kind {group.kind} is unknown", "instance_group", index, "kind")
        instances += [
            InstanceSpec(f"{group.name}_{number}", _KINDS[group.kind], gpu)
            for number in range(group.count)
            for gpu in group.gpus or [0]
        ]
    return tuple(instances)


def _tensors(
    kind: str, declared: Sequence[pb.ModelInput | pb.ModelOutput], folder: Path
) -> dict[str, TensorSpec]:
    tensors: dict[str, TensorSpec] = {}
    for index, tensor in enumerate(declared):
        label = f"{kind} '{tensor.name}'"
        if not tensor.name:
            raise ConfigError(f"an {kind} has no name", kind, index)
        if tensor.name in tensors:
            raise ConfigError(f"{label} is declared twice", kind, index, "name")
        if tensor.data_type == pb.TYPE_INVALID or tensor.data_type not in pb.DataType.values():
            raise ConfigError(f"{label} needs a data_type, such as TYPE_FP32", kind, index)
        dims = _shape(label, tensor.dims, kind, index, "dims")
        reshape = None
        if tensor.HasField("reshape"):
            reshape = _shape(label, tensor.reshape.shape, kind, index, "reshape")
            if _fixed_runs(dims) != _fixed_runs(reshape):
                raise ConfigError(
                    f"{label} cannot be reshaped from {show(dims)} to {show(reshape)}: both need "
                    "the same number of elements, before and after each -1",
                    *(kind, index, "reshape"),
                )
        labels: tuple[bytes, ...] = ()
        if isinstance(tensor, pb.ModelOutput) and tensor.label_filename:
            labels = files.labels(folder / tensor.label_filename, kind, index, "label_filename")
        tensors[tensor.name] = TensorSpec(
            tensor.name,
            datatypes.from_config_name(pb.DataType.Name(tensor.data_type)),
            dims,
            reshape,
            optional=isinstance(tensor, pb.ModelInput) and tensor.optional,
            ragged=isinstance(tensor, pb.ModelInput) and tensor.allow_ragged_batch,
            labels=labels,
        )
    return tensors


def _shape(label: str, sizes: Sequence[int], *where: str | int) -> Shape:
    shape = tuple(sizes)
    if any(size < 1 and size != -1 for size in shape):
        raise ConfigError(
            f"{label} has the shape {show(shape)}; a dimension must be 1 or more, or -1 for any",
            *where,
        )
    return shape


def _fixed_runs(shape: Shape) -> list[int]:
    """The number of elements between each wildcard and the next."""
    cuts = [-1, *(axis for axis, size in enumerate(shape) if size == -1), len(shape)]
    return [math.prod(shape[start + 1 : end]) for start, end in itertools.pairwise(cuts)]


def _steps(config: pb.ModelConfig) -> tuple[StepSpec, ...]:
    if not config.ensemble_scheduling.step:
        raise ConfigError("an ensemble needs ensemble_scheduling with a step", "platform")
    if not config.output:
        raise ConfigError("an ensemble needs an output", "platform")
    if config.instance_group:
        raise ConfigError("an ensemble has no instances; set it on the members", "instance_group")
    return tuple(
        StepSpec(
            step.model_name,
            "" if step.model_version < 0 else str(step.model_version),
            dict(sorted(step.input_map.items())),
            dict(sorted(step.output_map.items())),
        )
        for step in config.ensemble_scheduling.step
    )
