"""Turns one model's source into served versions."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from dataclasses import replace

from inferlane.core.errors import ConfigError, InferenceError, suggestion
from inferlane.core.hosting import HOSTED
from inferlane.core.request import Servable
from inferlane.core.spec import ModelSpec, StepSpec
from inferlane.core.statistics import Statistics
from inferlane.pool.cpus import available_cpus
from inferlane.pool.lane import Lane
from inferlane.pool.pool import Pool
from inferlane.pool.process import Launcher
from inferlane.repository import plans
from inferlane.repository.config_json import with_completion
from inferlane.repository.defaults import fill_batching
from inferlane.repository.entry import Entry, Generation, Served
from inferlane.repository.retries import Retries
from inferlane.repository.settings import check_settings
from inferlane.repository.source import LoadOptions, Source, pointing_at
from inferlane.repository.specs import full_spec, placement_spec
from inferlane.repository.warmups import build_warmups
from inferlane.scheduling.cache import Cached, ResponseCache
from inferlane.scheduling.ensemble import Ensemble
from inferlane.scheduling.model import ScheduledModel


class Loader:
    """Each method gives all of a model's versions, or raises LoadError."""

    def __init__(self, pool: Pool, options: LoadOptions, on_change: Callable[[], None]) -> None:
        self.cache = ResponseCache(options.cache_bytes)
        self._pool = pool
        self._options = options
        self._on_change = on_change
        self._slots = asyncio.Semaphore(max(4, available_cpus()))
        self._retries = Retries()

    async def start(self, entry: Entry, generation: Generation) -> None:
        """The caller stops the generation's lanes if this fails."""
        source = generation.source
        with pointing_at(source.file):
            for version in source.versions:
                spec = placement_spec(source.config, source.folder, version, flat=source.is_flat)
                start = self._start_hosted if spec.backend in HOSTED else self._start
                generation.versions[spec.version] = await start(entry, generation, spec)
                plan = generation.newest.spec.plan
                others = plans.sibling_sources(source, plan) if plan else ()
                await _all(self._start_sibling(generation, other, version) for other in others)

    async def _start_sibling(self, generation: Generation, source: Source, version: int) -> None:
        name = source.config.name
        sibling = generation.siblings.setdefault(name, Generation(source))
        spec = placement_spec(source.config, source.folder, version, flat=source.is_flat)
        sibling.versions[spec.version] = await self._start_hosted(Entry(name), sibling, spec)

    def link(self, entry: Entry, source: Source, entries: Mapping[str, Entry]) -> Generation:
        """An ensemble, over its members as they are now."""
        generation = Generation(source)
        with pointing_at(source.file):
            for version in source.versions:
                spec = full_spec(
                    source.config, placement_spec(source.config, source.folder, version)
                )
                source.warn(check_settings(source.config, spec))
                members = [_member(spec, n, step, entries) for n, step in enumerate(spec.steps)]
                strict = self._options.strict_outputs
                ensemble = Ensemble(spec, members, _statistics(entry, spec), strict_outputs=strict)
                config = type(source.config)()
                config.CopyFrom(source.config)
                config.model_transaction_policy.decoupled = ensemble.spec.decoupled  # for clients
                check_settings(config, ensemble.spec)
                generation.versions[spec.version] = Served(self._with_cache(ensemble), config)
        for name in source.members:
            member = entries[name].current
            assert member
            generation.members[name] = member
            member.users.add(generation)
        return generation

    def is_sound(self, generation: Generation) -> bool:
        """Whether loading it again from the same folder would gain nothing."""
        if generation.environment and not self._pool.environments.is_current(
            *generation.environment
        ):
            return False
        return not any(lane.broken for lane in generation.lanes)

    @contextlib.asynccontextmanager
    async def spare_slot(self) -> AsyncIterator[None]:
        """For a load that a model asks for, perhaps from `initialize` and holding the last slot."""
        self._slots.release()
        try:
            yield
        finally:
            await self._slots.acquire()

    async def _launcher(self, generation: Generation, spec: ModelSpec) -> Launcher | None:
        if not spec.environment:
            return None
        environment = self._pool.environments.use(spec.environment)
        launcher = await generation.holds.enter_async_context(environment)
        generation.environment = (spec.environment, launcher)
        return launcher

    async def _start_hosted(self, entry: Entry, generation: Generation, spec: ModelSpec) -> Served:
        """One worker runs the script first, since that says how many there are to be."""
        plans.check_hosted(generation.source.config)
        launcher = await self._launcher(generation, spec)
        lanes = self._pool.place(replace(spec, instances=spec.instances[:1]), launcher)
        scout, earlier = lanes[0], generation.lanes
        generation.lanes = earlier + lanes
        async with self._slots:
            await scout.open()
            completed = await scout.complete()
        hardware = self._options.hardware
        source, spec = plans.planned(generation.source, int(spec.version), completed, hardware)
        if spec.instances != (scout.instance,):
            await scout.stop()
            lanes = self._pool.place(spec, launcher)
            generation.lanes = earlier + lanes
        return await self._load(entry, source, spec, lanes)

    async def _start(self, entry: Entry, generation: Generation, spec: ModelSpec) -> Served:
        launcher = await self._launcher(generation, spec)
        earlier = generation.lanes  # those of its other versions

        def place() -> list[Lane]:
            lanes = self._pool.place(spec, launcher)
            generation.lanes = earlier + lanes
            return lanes

        return await self._retries.run(
            place, lambda lanes: self._load(entry, generation.source, spec, lanes)
        )

    async def _load(
        self, entry: Entry, source: Source, spec: ModelSpec, lanes: list[Lane]
    ) -> Served:
        config = source.config
        async with self._slots:
            await _all(lane.open() for lane in lanes if not lane.is_open)
            if self._options.auto_complete and not spec.plan:
                config = with_completion(config, await lanes[0].complete())
                fill_batching(config)
            spec = full_spec(config, spec)
            source.warn(check_settings(config, spec))
            warmups = build_warmups(config, spec)
            for lane in lanes:
                lane.spec, lane.warmups = spec, warmups
            await _all(lane.initialize() for lane in lanes)
        model = ScheduledModel(
            spec,
            lanes,
            _statistics(entry, spec),
            strict_outputs=self._options.strict_outputs,
            on_change=self._on_change,
            stall_seconds=self._options.stall_seconds,
        )
        await _all(lane.start() for lane in lanes)  # without a slot: it may wait for other models
        return Served(self._with_cache(model), config)

    def _with_cache(self, servable: Servable) -> Servable:
        return Cached(servable, self.cache) if servable.spec.cached else servable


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
        return entry.served("" if unnamed else step.version).servable
    except InferenceError as error:
        problem = f"ensemble '{spec.name}' depends on '{step.model}', which is not available"
        raise ConfigError(f"{problem}: {error}", *where) from None


async def _all(work: Iterable[Awaitable[None]]) -> None:
    """Wait for everything before raising, so that no lane is stopped in mid-step."""
    for result in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
