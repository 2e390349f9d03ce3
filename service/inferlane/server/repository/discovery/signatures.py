"""Applies the signature that a hosted model's runtime reports to the model's config."""

import copy
import json
import re
from dataclasses import replace

from inferlane.core.errors import ConfigError, LoadError
from inferlane.core.signature import SIGNATURE_KEY, Signature
from inferlane.core.spec import ModelSpec
from inferlane.server.repository.config import settings
from inferlane.server.repository.config.as_json import with_completion
from inferlane.server.repository.config.defaults import Hardware, fill_instances
from inferlane.server.repository.config.hosted import API_INDEX
from inferlane.server.repository.discovery.source import Source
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


def read_signature(completed_json: str) -> Signature:
    fields = json.loads(completed_json)[SIGNATURE_KEY]
    return Signature(**{**fields, "routes": tuple(map(tuple, fields["routes"]))})


def apply_signature(
    source: Source, version: int, completed_json: str, hardware: Hardware
) -> tuple[Source, ModelSpec]:
    signature = read_signature(completed_json)
    config = with_completion(source.config, completed_json)
    if not source.names_instances:
        count, gpus = signature.workers, signature.gpus
        kind = ModelInstanceGroup.KIND_CPU if gpus is None else ModelInstanceGroup.KIND_GPU
        del config.instance_group[:]
        config.instance_group.add(name=config.name, kind=kind, count=count, gpus=gpus)
        fill_instances(config, hardware)
    source = replace(source, config=config)
    return source, replace(source.placement(version), signature=signature)


def sibling_sources(source: Source, signature: Signature) -> list[Source]:
    """A model for each further API of the script, unless the config has chosen one."""
    if API_INDEX in source.config.parameters:
        return []
    siblings: list[Source] = []
    for index, label in enumerate(signature.siblings[1:], start=1):
        config = copy.deepcopy(source.config)
        for field in ("input", "output", "model_warmup"):  # they describe the first
            config.ClearField(field)
        if label.startswith("/"):
            label = "_".join([config.name, *re.findall(r"\w+", label)])
        if any(label == other.config.name for other in siblings):
            raise LoadError(f"two of the script's models would both be named '{label}'")
        config.name = label
        config.parameters[API_INDEX].string_value = str(index)
        siblings.append(replace(source, config=config))
    return siblings
