"""Turns one model's source into served versions."""

import asyncio
import copy
import functools
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import replace

from inferlane.core.errors import ConfigError, InferenceError, LoadError, suggestion
from inferlane.core.request import Servable
from inferlane.core.spec import TRANSFORMERS, ModelSpec, StepSpec
from inferlane.core.statistics import Statistics
from inferlane.server.model_log import log_for_model
from inferlane.server.pool.instance import Instance
from inferlane.server.pool.launch.cpus import available_cpus
from inferlane.server.pool.launch.imports import heavy_imports
from inferlane.server.pool.pool import Pool
from inferlane.server.pool.supervisor import supervise
from inferlane.server.repository.config.as_json import with_completion
from inferlane.server.repository.config.defaults import fill_batching
from inferlane.server.repository.config.hosted import HOSTED
from inferlane.server.repository.config.settings import check_settings
from inferlane.server.repository.config.specs import full_spec
from inferlane.server.repository.config.warmups import build_warmups
from inferlane.server.repository.discovery import signatures
from inferlane.server.repository.discovery.source import LoadOptions, Source, pointing_at
from inferlane.server.repository.lifecycle import canary
from inferlane.server.repository.lifecycle.entry import Entry, Generation
from inferlane.server.repository.lifecycle.listing import Served
from inferlane.server.repository.lifecycle.retries import Retries, lease
from inferlane.server.scheduling.cache import Cached, ResponseCache
from inferlane.server.scheduling.dispatcher import Options
from inferlane.server.scheduling.ensemble.ensemble import Ensemble
from inferlane.server.scheduling.model import ScheduledModel
from inferlane.server.scheduling.warmup import warm_up

# Only a few models load at once, but a slow or hung one stops counting after this long.
_SLOT_SECONDS = 5.0


class Loader:
    """Each method gives all of a model's versions, or raises LoadError."""

    def __init__(
        self,
        pool: Pool,
        options: LoadOptions,
        on_change: Callable[[], None],
        on_idle: Callable[[str], None] | None,
    ) -> None:
        self.cache = ResponseCache(options.cache_bytes)
        self._pool = pool
        self._options = options
        self._scheduling = Options(
            options.strict_outputs, options.stall_seconds, on_change, on_idle
        )
        self._slots = asyncio.Semaphore(max(4, available_cpus()))
        self._retries = Retries()

    async def start(self, entry: Entry, generation: Generation) -> None:
        """The caller stops the generation's instances if this fails."""
        source = generation.source
        with pointing_at(source.file):
            for version in source.versions:
                first = len(generation.instances)
                try:
                    await self._start_version(entry, generation, version)
                except LoadError as error:
                    if not _can_do_without(entry, generation, str(version), error):
                        raise
                    generation.versions.pop(str(version), None)
                    generation.failed[str(version)] = LoadError(str(error))  # without the frames
                    await generation.stop_instances(first)
        for name, failure in generation.failed.items():
            text = f"version {name} is not ready, so it gets no share of the calls: {failure}"
            log_for_model(entry.name, logging.ERROR, text)
        if split := canary.new_split(generation, source, entry.current):
            await split.is_ready()
            canary.use_split(generation, split)

    async def _start_version(self, entry: Entry, generation: Generation, version: int) -> None:
        source = generation.source
        spec = source.placement(version)
        start = self._start_hosted if spec.backend in HOSTED else self._start
        generation.versions[spec.version] = await start(entry, generation, spec)
        others = signatures.sibling_sources(source, generation.newest.spec.signature)
        await _all(self._start_sibling(generation, other, version) for other in others)

    async def _start_sibling(self, generation: Generation, source: Source, version: int) -> None:
        name = source.config.name
        sibling = generation.siblings.setdefault(name, Generation(source))
        spec = source.placement(version)
        sibling.versions[spec.version] = await self._start_hosted(Entry(name), sibling, spec)

    def link(self, entry: Entry, source: Source, entries: Mapping[str, Entry]) -> Generation:
        """An ensemble, over its members as they are now."""
        generation = Generation(source)
        with pointing_at(source.file):
            for version in source.versions:
                spec = full_spec(source.config, source.placement(version))
                source.warn(check_settings(source.config, spec))
                members = [_member(spec, n, step, entries) for n, step in enumerate(spec.steps)]
                ensemble = Ensemble(
                    spec,
                    members,
                    _statistics(entry, spec),
                    strict_outputs=self._options.strict_outputs,
                    on_idle=self._scheduling.on_idle,
                )
                config = copy.deepcopy(source.config)
                config.model_transaction_policy.decoupled = ensemble.spec.decoupled  # for clients
                check_settings(config, ensemble.spec)
                generation.versions[spec.version] = Served(self._with_cache(ensemble), config)
        canary.use_split(generation, canary.new_split(generation, source, entry.current))
        for name in source.members:
            member = entries[name].current
            assert member
            generation.members[name], generation.linked[name] = member, member.default
            member.users.add(generation)
        return generation

    def is_sound(self, generation: Generation) -> bool:
        """Whether loading it again from the same folder would gain nothing."""
        environment = generation.environment
        if environment and not self._pool.environments.is_current(*environment):
            return False
        return not generation.failed and all(instance.is_up for instance in generation.supervisors)

    async def _placer(
        self, generation: Generation, spec: ModelSpec
    ) -> Callable[[ModelSpec], list[Instance]]:
        """A function that makes instances for the generation, in the model's environment."""
        launcher, imports = None, await asyncio.to_thread(heavy_imports, spec)
        if spec.environment:
            environment = self._pool.environments.use(spec.environment)
            launcher = await generation.holds.enter_async_context(environment)
            generation.environment = (spec.environment, launcher)

        def place(spec: ModelSpec) -> list[Instance]:
            instances = self._pool.place(spec, imports, launcher)
            generation.instances += instances
            return instances

        return place

    async def _start_hosted(self, entry: Entry, generation: Generation, spec: ModelSpec) -> Served:
        """One worker runs the script first, since that says how many there are to be."""
        signatures.check_hosted(generation.source.config)
        place = await self._placer(generation, spec)
        [first] = instances = place(replace(spec, instances=spec.instances[:1]))
        async with lease(self._slots, _SLOT_SECONDS):
            await first.open()
            completed = await first.complete()
        version, hardware = int(spec.version), self._options.hardware
        source, spec = signatures.apply_signature(generation.source, version, completed, hardware)
        if spec.instances != (first.placement,):
            await first.close()
            instances = place(spec)
        return await self._load(entry, generation, source, spec, instances)

    async def _start(self, entry: Entry, generation: Generation, spec: ModelSpec) -> Served:
        place = functools.partial(await self._placer(generation, spec), spec)
        load = functools.partial(self._load, entry, generation, generation.source, spec)
        return await self._retries.run(place, load)

    async def _load(
        self,
        entry: Entry,
        generation: Generation,
        source: Source,
        spec: ModelSpec,
        instances: list[Instance],
    ) -> Served:
        config = source.config
        async with lease(self._slots, _SLOT_SECONDS):
            await _all(instance.open() for instance in instances if not instance.is_open)
            # A text model's tensors follow from its task, so it is always completed.
            is_text = spec.backend == TRANSFORMERS
            if is_text or (self._options.auto_complete and spec.backend not in HOSTED):
                completed = await instances[0].complete()
                config = with_completion(config, completed)
                if is_text:
                    spec = replace(spec, signature=signatures.read_signature(completed))
                fill_batching(config)
            spec = full_spec(config, spec)
            source.warn(check_settings(config, spec))
            warm = functools.partial(warm_up, build_warmups(config, spec))
            await _all(instance.initialize(spec) for instance in instances)
        model = ScheduledModel(spec, instances, _statistics(entry, spec), self._scheduling)

        async def start(instance: Instance) -> None:
            await warm(instance)  # without a slot, since it may wait for other models
            instance.mark_up()
            supervisor = supervise(instance, warm, model.statistics)
            generation.supervisors[instance] = asyncio.create_task(supervisor)

        await _all(map(start, instances))
        return Served(self._with_cache(model), config)

    def _with_cache(self, servable: Servable) -> Servable:
        return Cached(servable, self.cache) if servable.spec.cached else servable


def _can_do_without(entry: Entry, generation: Generation, version: str, error: LoadError) -> bool:
    """Whether the model's other versions can take this one's share.

    A reload fails as a whole, since the earlier load then serves on, unless that lacks it too.
    """
    others = {v for v, weight in generation.source.weights.items() if weight} - {version}
    is_first_load = entry.current is None or version in entry.current.failed
    return is_first_load and bool(others - generation.failed.keys()) and type(error) is LoadError


def _statistics(entry: Entry, spec: ModelSpec) -> Statistics:
    """They run on through a reload, during which two generations count."""
    return entry.statistics.setdefault(spec.version, Statistics())


def _member(spec: ModelSpec, index: int, step: StepSpec, entries: Mapping[str, Entry]) -> Servable:
    where = ("ensemble_scheduling", "step", index)
    if (entry := entries.get(step.model)) is None:
        raise ConfigError(
            f"ensemble '{spec.name}' contains model '{step.model}', which is not in the "
            f"repository{suggestion(step.model, entries)}",
            *(*where, "model_name"),
        )
    if entry.current and (entry.name == spec.name or entry.current.contains(spec.name)):
        raise ConfigError(
            f"ensembles contain each other: '{spec.name}' is a member of '{step.model}'",
            *(*where, "model_name"),
        )
    # A step that names no version reads as 0.
    unnamed = step.version == "0" and entry.current and "0" not in entry.current.versions
    try:
        return entry.listing().served("" if unnamed else step.version).servable
    except InferenceError as error:
        problem = f"ensemble '{spec.name}' depends on '{step.model}', which is not available"
        raise ConfigError(f"{problem}: {error}", *where) from None


async def _all(work: Iterable[Awaitable[None]]) -> None:
    """Wait for everything before raising, so that no instance is stopped in mid-step."""
    for result in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
