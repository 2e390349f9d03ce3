"""Fills in what a config leaves out, as Triton does, since models and clients read the result."""

from dataclasses import dataclass
from pathlib import Path

from inferlane.core.errors import ConfigError
from inferlane.server.repository.config.backends import (
    ENSEMBLE,
    can_use_gpu,
    choose_backend,
    default_file,
    default_platform,
    is_ensemble,
    runtime_of,
)
from inferlane_protocol.model_config_pb2 import ModelConfig, ModelInstanceGroup

_DEFAULT_IDLE_MICROSECONDS = 1_000_000


@dataclass(frozen=True)
class Hardware:
    gpus: int
    cpu_fallback: bool


def fill_defaults(
    config: ModelConfig, name: str, version_folder: Path, hardware: Hardware, backends: Path
) -> None:
    if config.name not in ("", name):
        raise ConfigError(
            f"the config names the model '{config.name}', but its folder is '{name}'; "
            "make them equal, or leave the name out",
            "name",
        )
    config.name = name
    if not config.version_policy.WhichOneof("policy_choice"):
        config.version_policy.latest.num_versions = 1
    if is_ensemble(config):
        config.platform = ENSEMBLE
        return
    backend = choose_backend(config, version_folder, backends)
    config.backend = backend.name
    file = config.default_model_filename or default_file(backend, config, version_folder)
    config.default_model_filename = file
    config.platform = config.platform or default_platform(backend, version_folder / file)
    for side in ("input_pinned_memory", "output_pinned_memory"):
        if not config.optimization.HasField(side):
            getattr(config.optimization, side).enable = True
    if not config.instance_group:
        config.instance_group.add(name=name)
    fill_instances(config, hardware)
    fill_batching(config)


def fill_instances(config: ModelConfig, hardware: Hardware) -> None:
    for index, group in enumerate(config.instance_group):
        group.name = group.name or f"{config.name}_{index}"
        if group.kind == group.KIND_AUTO and hardware.gpus and not can_use_gpu(runtime_of(config)):
            group.kind = group.KIND_CPU
            del group.gpus[:]
        _fill_group(group, index, hardware)


def fill_batching(config: ModelConfig) -> None:
    batching = config.dynamic_batching
    if config.HasField("dynamic_batching") and config.max_batch_size > 0:
        batching.preferred_batch_size[:] = batching.preferred_batch_size or [config.max_batch_size]
    if config.HasField("sequence_batching"):
        sequences = config.sequence_batching
        sequences.max_sequence_idle_microseconds = (
            sequences.max_sequence_idle_microseconds or _DEFAULT_IDLE_MICROSECONDS
        )
        if sequences.HasField("oldest") and config.max_batch_size > 0:
            sizes = sequences.oldest.preferred_batch_size
            sizes[:] = sizes or [config.max_batch_size]


def _fill_group(group: ModelInstanceGroup, index: int, hardware: Hardware) -> None:
    where = ("instance_group", index)
    if group.count < 0:
        raise ConfigError(f"count must be at least 1, got {group.count}", *where, "count")
    group.count = group.count or 1
    absent = [gpu for gpu in group.gpus if not 0 <= gpu < hardware.gpus]
    if group.kind == group.KIND_AUTO:
        group.kind = group.KIND_GPU if hardware.gpus and not absent else group.KIND_CPU
    elif group.kind == group.KIND_GPU and not hardware.gpus:
        if not hardware.cpu_fallback:
            raise ConfigError(
                f"instance group {group.name} has kind KIND_GPU but no GPUs are available; "
                "start the server with --cpu-fallback to run it on the CPU",
                *(*where, "kind"),
            )
        group.kind = group.KIND_CPU
    elif group.kind == group.KIND_GPU and absent:
        raise ConfigError(
            f"instance group {group.name} asks for GPU {absent[0]}, but the GPUs here are "
            f"{list(range(hardware.gpus))}",
            *(*where, "gpus"),
        )
    elif group.kind != group.KIND_GPU and group.gpus:
        raise ConfigError("gpus may be given only with kind KIND_GPU", *where, "gpus")
    if group.kind == group.KIND_GPU:
        group.gpus[:] = list(group.gpus) or range(hardware.gpus)
    else:
        del group.gpus[:]
