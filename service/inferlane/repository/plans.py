"""Applies what a hosted script asks of its server to the model's config."""

import json
import re
from dataclasses import replace

from inferlane.core import hosting
from inferlane.core.errors import ConfigError, LoadError
from inferlane.core.hosting import Plan
from inferlane.core.spec import ModelSpec
from inferlane.repository import settings
from inferlane.repository.config_json import with_completion
from inferlane.repository.defaults import Hardware, fill_instances
from inferlane.repository.source import Source
from inferlane.repository.specs import placement_spec
from inferlane_protocol.model_config_pb2 import ModelConfig, ModelInstanceGroup


def check_hosted(config: ModelConfig) -> None:
    """Raises ConfigError for what a config cannot ask of such a model."""
    is_script = config.default_model_filename.endswith(".py")
    if is_script and config.max_batch_size:
        raise ConfigError(
            "a script batches whole requests, by its own max_batch_size; take this one out, and "
            "write the batch dimension in dims",
            "max_batch_size",
        )
    if config.HasField("sequence_batching"):
        raise ConfigError(f"a {config.backend} model has no sequences", "sequence_batching")
    if settings.text(config, settings.WORKER_GROUP):
        problem = f"a {config.backend} model needs a worker to itself"
        raise ConfigError(problem, "parameters", settings.WORKER_GROUP)


def planned(
    source: Source, version: int, completed_json: str, hardware: Hardware
) -> tuple[Source, ModelSpec]:
    fields = json.loads(completed_json)[hosting.PLAN_KEY]
    plan = Plan(**{**fields, "routes": tuple(map(tuple, fields["routes"]))})
    config = with_completion(source.config, completed_json)
    if not source.names_instances:
        kind = ModelInstanceGroup.KIND_CPU if plan.gpus is None else ModelInstanceGroup.KIND_GPU
        del config.instance_group[:]
        config.instance_group.add(name=config.name, kind=kind, count=plan.workers, gpus=plan.gpus)
        fill_instances(config, hardware)
    spec = replace(
        placement_spec(config, source.folder, version, flat=source.is_flat),
        plan=plan,
        takes_any_input=not source.config.input,
        gives_any_output=not source.config.output,
        reads_headers=plan.reads_headers,
    )
    return replace(source, config=config), spec


def sibling_sources(source: Source, plan: Plan) -> list[Source]:
    """A model for each further API of the script, unless the config has chosen one."""
    if hosting.API_INDEX in source.config.parameters:
        return []
    siblings: list[Source] = []
    for index, label in enumerate(plan.siblings[1:], start=1):
        config = ModelConfig()
        config.CopyFrom(source.config)
        for field in ("input", "output", "model_warmup"):  # they describe the first
            config.ClearField(field)
        if label.startswith("/"):
            label = "_".join([config.name, *re.findall(r"\w+", label)])
        if any(label == other.config.name for other in siblings):
            raise LoadError(f"two of the script's models would both be named '{label}'")
        config.name = label
        config.parameters[hosting.API_INDEX].string_value = str(index)
        siblings.append(replace(source, config=config))
    return siblings
