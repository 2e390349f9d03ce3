"""Gives a load of a model its version weights, at first and whenever they alone have changed."""

import asyncio
from dataclasses import replace

from inferlane.core.spec import ModelSpec
from inferlane.server.repository.config.version_weights import weights_error, with_weights_of
from inferlane.server.repository.discovery.source import Source, pointing_at
from inferlane.server.repository.lifecycle.entry import Generation
from inferlane.server.repository.lifecycle.listing import Served
from inferlane.server.scheduling.split import Split


def new_split(generation: Generation, source: Source, old: Generation | None) -> Split | None:
    """For the source's weights. `old` is what serves now. Raises LoadError."""
    versions = {version: served.servable for version, served in generation.versions.items()}
    # Once the weights are taken out, the split still keeps the open sequences on their versions.
    newest = generation.newest.spec
    may_have_sequences = old is generation or (newest.sequences and len(versions) > 1)
    if not (source.weights or (old and old.split and may_have_sequences)):
        return None
    weights = source.weights or {newest.version: 1.0}
    specs = [servable.spec for version, servable in versions.items() if version in weights]
    with pointing_at(source.file):
        if not any(weights[spec.version] for spec in specs):
            raise weights_error("gives a share only to versions that have failed to load")
        for spec in specs[1:]:
            if _interface(spec) != _interface(specs[0]):
                raise weights_error(
                    f"names versions {specs[0].version} and {spec.version}, whose inputs, outputs "
                    "or batching differ, so a call could not go to either"
                )
    return Split(versions, weights)


def use_split(generation: Generation, split: Split | None) -> None:
    if split is None:
        return
    if generation.split:
        split.take_over_from(generation.split.servable)
    generation.split = Served(split, generation.versions[split.spec.version].config)
    if generation.watcher:
        generation.watcher.cancel()
    generation.watcher = asyncio.create_task(split.watch())


def differs_only_in_weights(generation: Generation, source: Source) -> bool:
    """Of the config. A client's override may be the completed config that it was given."""
    old = generation.source
    configs = (old.config, *(served.config for served in generation.versions.values()))
    return (
        bool(source.weights or old.weights)
        and (source.folder, source.versions) == (old.folder, old.versions)
        and any(with_weights_of(source.config, config) == source.config for config in configs)
    )


async def change_weights(generation: Generation, source: Source) -> None:
    """Raises LoadError, and then changes nothing."""
    if split := new_split(generation, source, generation):
        await split.is_ready()
    generation.source = replace(
        source, config=with_weights_of(source.config, generation.source.config)
    )
    generation.versions = {
        version: Served(servable, with_weights_of(source.config, config))
        for version, (servable, config) in generation.versions.items()
    }
    use_split(generation, split)


def _interface(spec: ModelSpec) -> object:
    return spec.inputs, spec.outputs, spec.max_batch_size, spec.decoupled, spec.signature
