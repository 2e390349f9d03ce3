"""Turns one model's folder into served versions."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from inferlane.core.errors import ConfigError, InferenceError, LoadError, suggestion
from inferlane.core.request import Catalog, Servable
from inferlane.core.spec import ModelSpec
from inferlane.pool.cpus import available_cpus
from inferlane.pool.lane import Lane
from inferlane.pool.output import log_for_model
from inferlane.pool.pool import Pool
from inferlane.repository.backends import is_ensemble
from inferlane.repository.config_file import ConfigFile
from inferlane.repository.config_json import with_completion
from inferlane.repository.defaults import Hardware, fill_batching, fill_defaults
from inferlane.repository.discovery import select_versions
from inferlane.repository.settings import check_settings, unknown_settings
from inferlane.repository.specs import full_spec, placement_spec
from inferlane.repository.support import check_backend_support, check_support
from inferlane.repository.warmups import build_warmups
from inferlane.scheduling.ensemble import Ensemble
from inferlane.scheduling.model import ScheduledModel
from inferlane_protocol.model_config_pb2 import ModelConfig


@dataclass(frozen=True)
class LoadOptions:
    hardware: Hardware
    strict_outputs: bool = False
    auto_complete: bool = True
    renamed: bool = False  # the operator names the model, whatever its config says


@dataclass(frozen=True)
class Served:
    servable: Servable
    config: ModelConfig


@dataclass
class Source:
    """A model as it is on disk."""

    folder: Path
    file: ConfigFile
    config: ModelConfig
    versions: list[int]
    lanes: list[Lane] = field(default_factory=list)

    @property
    def members(self) -> list[str]:
        return [step.model_name for step in self.config.ensemble_scheduling.step]

    async def stop(self) -> None:
        lanes, self.lanes = self.lanes, []
        await asyncio.gather(*(lane.stop() for lane in lanes))


@contextlib.contextmanager
def pointing_at(file: ConfigFile) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise file.locate(error) from None
    except OSError as error:
        raise LoadError(f"cannot read {error.filename}: {error.strerror}") from None


def read_source(name: str, folder: Path, options: LoadOptions) -> Source:
    file = ConfigFile.read(folder)
    config = file.parse()
    with pointing_at(file):
        check_support(config)
        versions = select_versions(folder, config)
        if options.renamed:
            config.name = name
        wants_gpu = any(group.kind == group.KIND_GPU for group in config.instance_group)
        fill_defaults(config, name, folder / str(versions[-1]), options.hardware)
        _warn(name, file, [*check_backend_support(config), *unknown_settings(config)])
    if wants_gpu and not options.hardware.gpus:
        log_for_model(name, logging.WARNING, "there is no GPU, so KIND_GPU runs on the CPU")
    return Source(folder, file, config, versions)


def _warn(name: str, file: ConfigFile, warnings: Iterable[ConfigError]) -> None:
    for warning in warnings:
        log_for_model(name, logging.WARNING, file.locate(warning).summary)


class Loader:
    def __init__(
        self, pool: Pool, catalog: Catalog, options: LoadOptions, on_change: Callable[[], None]
    ) -> None:
        self._pool = pool
        self._catalog = catalog
        self._options = options
        self._on_change = on_change
        self._slots = asyncio.Semaphore(max(4, available_cpus()))

    async def load(self, source: Source, known: Iterable[str]) -> dict[str, Served]:
        """All of the model's versions, or LoadError. An ensemble's members must be loaded."""
        served = {}
        with pointing_at(source.file):
            for version in source.versions:
                spec = placement_spec(source.config, source.folder, version)
                if is_ensemble(source.config):
                    served[spec.version] = self._link_ensemble(source, spec, known)
                else:
                    served[spec.version] = await self._start_model(source, spec)
        return served

    async def _start_model(self, source: Source, spec: ModelSpec) -> Served:
        config = source.config
        lanes = self._pool.place(spec)
        source.lanes += lanes
        async with self._slots:
            await _all(lane.open() for lane in lanes)
            if self._options.auto_complete:
                config = with_completion(config, await lanes[0].complete())
                fill_batching(config)
            spec = full_spec(config, spec)
            _warn(spec.name, source.file, check_settings(config, spec))
            warmups = build_warmups(config, spec)
            for lane in lanes:
                lane.spec, lane.warmups = spec, warmups
            await _all(lane.initialize() for lane in lanes)
        model = ScheduledModel(
            spec, lanes, strict_outputs=self._options.strict_outputs, on_change=self._on_change
        )
        await _all(lane.start() for lane in lanes)  # without a slot: it may wait for other models
        return Served(model, config)

    def _link_ensemble(self, source: Source, spec: ModelSpec, known: Iterable[str]) -> Served:
        config = source.config
        spec = full_spec(config, spec)
        _warn(spec.name, source.file, check_settings(config, spec))
        members = []
        for index, step in enumerate(spec.steps):
            where = ("ensemble_scheduling", "step", index)
            if step.model not in known:
                raise ConfigError(
                    f"ensemble '{spec.name}' contains model '{step.model}', which is not in the "
                    f"repository{suggestion(step.model, known)}",
                    *(*where, "model_name"),
                )
            try:
                members.append(self._member(step.model, step.version))
            except InferenceError as error:
                raise ConfigError(
                    f"ensemble '{spec.name}' depends on '{step.model}', which is not available: "
                    f"{error}",
                    *where,
                ) from None
        ensemble = Ensemble(spec, members, strict_outputs=self._options.strict_outputs)
        config.model_transaction_policy.decoupled = ensemble.spec.decoupled  # clients read it
        return Served(ensemble, config)

    def _member(self, name: str, version: str) -> Servable:
        try:
            return self._catalog.find(name, version)
        except InferenceError:
            if version != "0":
                raise
        return self._catalog.find(name, "")  # a step that names no version reads as 0


async def _all(work: Iterable[Awaitable[None]]) -> None:
    """Wait for everything before raising, so that no lane is stopped in mid-step."""
    for result in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
