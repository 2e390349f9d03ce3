"""The scheduler's account of its models, from which a front end keeps its mirror."""

import itertools
from collections.abc import Collection
from typing import NamedTuple

from inferlane.core.request import Servable
from inferlane.core.spec import ModelSpec
from inferlane.server.repository.directory import Directory
from inferlane.server.scheduling.split import Split
from inferlane_protocol.model_config_pb2 import ModelConfig


class ListedModel(NamedTuple):
    """A `Listing`, with an id in place of each version."""

    name: str
    model_ids: dict[str, int]  # the split has the version ""
    is_loading: bool
    has_failed: bool
    starting_backend: str


class Snapshot(NamedTuple):
    started: bool
    leaving: bool
    closing: bool
    is_paused: bool
    initial: Collection[str]
    on_disk: Collection[str]
    listed: list[ListedModel]
    added: dict[int, tuple[ModelSpec, bytes]]  # the spec and config of each id, if they are new


class Publisher:
    """Numbers the models for one front end. An id names one load of one version, and no other.

    A front end checks a request and encodes its responses by the spec that it has. So its request
    must run on that very load, even if a reload has replaced it meanwhile. An id therefore stays
    valid until the front end confirms a snapshot without it, and the repository retires a model
    only after every front end has. The exception is a request of a sequence, which the scheduler
    checks itself and sends to `newest_load`.
    """

    def __init__(self, directory: Directory) -> None:
        self.models: dict[int, Servable] = {}
        self._directory = directory
        self._ids: dict[Servable, int] = {}  # those of the last snapshot
        self._configs: dict[int, ModelConfig] = {}
        self._new_ids = itertools.count(1)

    def snapshot(self) -> tuple[Snapshot, list[int]]:
        """Also returns the ids to `forget` once the front end has confirmed it."""
        directory, earlier, self._ids = self._directory, self._ids, {}
        listed, added = [], {}
        for name, numbered, split, *state in directory.listings():
            versions = {**numbered, "": split} if split else numbered
            for model, config in versions.values():
                model_id = self._ids[model] = earlier.pop(model, 0) or next(self._new_ids)
                if self._configs.get(model_id) is not config:  # new weights change it
                    self.models[model_id], self._configs[model_id] = model, config
                    added[model_id] = (model.spec, config.SerializeToString())
            ids = {version: self._ids[served.servable] for version, served in versions.items()}
            listed.append(ListedModel._make((name, ids, *state)))
        flags = (directory.started, directory.leaving, directory.closing, directory.is_paused)
        names = (list(directory.initial), dict.fromkeys(directory.on_disk))
        return Snapshot(*flags, *names, listed, added), list(earlier.values())

    def forget(self, model_ids: list[int]) -> None:
        for model_id in model_ids:
            del self.models[model_id], self._configs[model_id]

    def newest_load(self, model: Servable) -> Servable:
        """Its replacement, if that has the same version and answers in the same way."""
        spec = model.spec
        if model not in self._ids and (listing := self._directory.listing(spec.name)):
            served = (
                listing.split if isinstance(model, Split) else listing.versions.get(spec.version)
            )
            if served and served.servable.spec.decoupled == spec.decoupled:
                return served.servable
        return model
