"""A front end's copy of the scheduler's models."""

import itertools
from collections.abc import Callable, Collection, Iterable
from typing import cast

from inferlane.core.request import Call, Deliver, Demand, Request, Servable
from inferlane.core.spec import ModelSpec
from inferlane.server.api.control_plane import ControlPlane
from inferlane.server.front_ends.link import Link
from inferlane.server.front_ends.remote_calls import RemoteCalls
from inferlane.server.front_ends.snapshots import Snapshot
from inferlane.server.repository.directory import Directory
from inferlane.server.repository.lifecycle.listing import Listing, Served
from inferlane.server.scheduling.validation.inputs import InputChecker
from inferlane_protocol.model_config_pb2 import ModelConfig


class RemoteModel:
    """As much of `Servable` as transports use, for one load of a model in the scheduler."""

    def __init__(
        self, model_id: int, spec: ModelSpec, calls: RemoteCalls, control: ControlPlane
    ) -> None:
        self.spec = spec
        self._id = model_id
        self._calls = calls
        self._control = control
        self._inputs = InputChecker(spec)
        # The cache knows a request as it was sent, and the checks rewrite it. An observed request
        # that fails a check needs its span and log line.
        self._checks_here = not (spec.cached or calls.are_observed)

    def submit(self, request: Request, deliver: Deliver) -> Call:
        # The scheduler checks the others. It has the data that is in shared memory, and it may give
        # a sequence to an earlier load.
        if self._checks_here and not (request.extensions or request.header.correlation_id):
            request.accepted = self._inputs.accept(request)[:]
        return self._calls.submit(self._id, request, deliver)

    async def is_ready(self) -> bool:
        return await self._control.is_model_ready(self.spec.name, self.spec.version)


class Mirror(Directory):
    """Readiness is not copied, since a model's own `is_ready` announces no change."""

    def __init__(
        self, link: Link, calls: RemoteCalls, control: ControlPlane, *, on_demand: bool
    ) -> None:
        super().__init__(on_demand=on_demand)
        self._link = link
        self._hold_numbers = itertools.count(1)
        self._calls = calls
        self._control = control
        self._on_disk: Collection[str] = ()
        self._by_id: dict[int, Served] = {}
        self._listings: dict[str, Listing] = {}
        self._default: dict[str, Servable] = {}

    def update(self, snapshot: Snapshot) -> None:
        self.started, self.leaving, self.closing, self.is_paused = snapshot[:4]
        self.initial, self._on_disk = snapshot.initial, snapshot.on_disk
        known, self._by_id, self._listings, self._default = self._by_id, {}, {}, {}
        for model_id, (spec, config) in snapshot.added.items():
            model = RemoteModel(model_id, spec, self._calls, self._control)
            known[model_id] = Served(cast(Servable, model), ModelConfig.FromString(config))
        for name, model_ids, *state in snapshot.listed:
            versions = {version: known[model_id] for version, model_id in model_ids.items()}
            split = versions.pop("", None)
            self._listings[name] = Listing._make((name, versions, split, *state))
            for model_id in model_ids.values():
                self._by_id[model_id] = known[model_id]
                self._default[name] = known[model_id].servable  # the last one stays
        self._announce()

    @property
    def on_disk(self) -> Collection[str]:
        return self._on_disk

    def listing(self, name: str) -> Listing | None:
        return self._listings.get(name)

    def listings(self) -> Iterable[Listing]:
        return self._listings.values()

    def must_wait(self, name: str, demand: Demand) -> bool:
        # The scheduler may be evicting the model right now. A lone request would still finish on
        # that load, but a new sequence would be lost with it, so its START takes a hold.
        starts_sequence = self.on_demand and demand.is_new_work and self._has_sequences(name)
        return starts_sequence or super().must_wait(name, demand)

    def find(self, name: str, version: str) -> Servable:
        if not version and (default := self._default.get(name)):
            return default
        return self.served(name, version).servable

    async def is_ready(self) -> bool:
        return await self._control.is_ready()

    async def is_model_ready(self, name: str, version: str) -> bool:
        return await self._control.is_model_ready(name, version)

    async def wait_for(self, name: str, demand: Demand) -> Callable[[], None]:
        number = next(self._hold_numbers)

        def release() -> None:
            self._link.tell("release", number)

        try:
            await self._link.ask("hold", number, name, demand)
        except BaseException:
            release()
            raise
        return release
