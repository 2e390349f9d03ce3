"""The valid config fields that inferlane does not act on: named in a warning, or refused."""

from collections.abc import Iterator
from typing import Any

from inferlane.core.errors import ConfigError
from inferlane.core.spec import FOREST, ONNX, PYTORCH, TENSORFLOW, TRANSFORMERS
from inferlane.server.repository.config.backends import is_ensemble, runtime_of
from inferlane_protocol.model_config_pb2 import ModelConfig

# Ignoring these would change answers.
_REFUSED = {
    "model_repository_agents": "the model's files would be used unchecked and unchanged",
}

_IGNORED = (
    "batch_input",
    "batch_output",
    "cc_model_filenames",
    "ensemble_scheduling.step.model_namespace",
    "input.is_non_linear_format_io",
    "input.is_shape_tensor",
    "instance_group.host_policy",
    "instance_group.passive",
    "instance_group.profile",
    "instance_group.rate_limiter",
    "instance_group.secondary_devices",
    "model_metrics",
    "model_operations",
    "optimization.cuda",
    "optimization.eager_batching",
    "optimization.execution_accelerators",
    "optimization.gather_kernel_buffer_threshold",
    "optimization.graph",
    "optimization.priority",
    "output.is_non_linear_format_io",
    "output.is_shape_tensor",
    "runtime",
)


# The backends of tensor formats batch only by stacking rows, and give one response to a request.
_REFUSED_WHEN_STACKING = {
    "batch_input": "the model would lack an input",
    "batch_output": "outputs would be split wrongly",
    "input.allow_ragged_batch": "the model would not get the flattened input that it expects",
    "model_transaction_policy.decoupled": "clients would expect a stream",
}
_REFUSED_FOR_TEXT = {
    "batch_input": "the model would lack an input",
    "batch_output": "outputs would be split wrongly",
    "sequence_batching": "clients would expect the model to remember earlier requests",
}
_REFUSED_BY_BACKEND = {
    **dict.fromkeys((FOREST, ONNX, PYTORCH, TENSORFLOW), _REFUSED_WHEN_STACKING),
    TRANSFORMERS: _REFUSED_FOR_TEXT,
}
_SUPPORTED = {
    ONNX: ("optimization.graph", "optimization.execution_accelerators"),
    PYTORCH: ("runtime",),
}
_IGNORED_BESIDE_GRAPHS = (
    "optimization.cuda.busy_wait_events",
    "optimization.cuda.graph_spec",
    "optimization.cuda.output_copy_stream",
)


def check_backend_support(config: ModelConfig) -> list[ConfigError]:
    """Raises for what the model's backend refuses, and returns the warnings."""
    for field, consequence in _REFUSED_BY_BACKEND.get(config.backend, {}).items():
        if path := next(_uses(config, field.split(".")), None):
            raise ConfigError(
                f"{field} is not supported by the {config.backend} backend, and without it "
                f"{consequence}",
                *path,
            )
    ignored = [field for field in _IGNORED if field not in _SUPPORTED.get(config.backend, ())]
    if runtime_of(config) != config.backend and config.runtime == "model.py":
        ignored.remove("runtime")
    warnings = []
    on_gpu = [group.kind == group.KIND_GPU for group in config.instance_group]
    if config.backend == FOREST and any(on_gpu):
        warnings.append(ConfigError("a forest runs on the CPU, even as KIND_GPU", "instance_group"))
    if config.backend == PYTORCH and any(on_gpu):
        ignored.remove("optimization.cuda")
        ignored += _IGNORED_BESIDE_GRAPHS
        if config.optimization.cuda.graphs and not all(on_gpu):
            problem = "optimization.cuda.graphs has no effect on instances that are not KIND_GPU"
            warnings.append(ConfigError(problem, "optimization", "cuda", "graphs"))
    return warnings + [
        ConfigError(f"{field} is not supported and has no effect", *path)
        for field in ([*ignored, "model_warmup"] if is_ensemble(config) else ignored)
        if (path := next(_uses(config, field.split(".")), None))
    ]


def check_support(config: ModelConfig) -> None:
    """Raises for what no backend supports."""
    for field, consequence in _REFUSED.items():
        if any(_uses(config, [field])):
            raise ConfigError(f"{field} is not supported, and without it {consequence}", field)


def _uses(message: Any, names: list[str]) -> Iterator[tuple[str | int, ...]]:
    """The paths at which a field is set."""
    for field, value in message.ListFields():
        if field.name != names[0]:
            continue
        if len(names) == 1:
            yield (field.name,)
        elif field.is_repeated:
            for index, item in enumerate(value):
                yield from ((field.name, index, *path) for path in _uses(item, names[1:]))
        else:
            yield from ((field.name, *path) for path in _uses(value, names[1:]))
