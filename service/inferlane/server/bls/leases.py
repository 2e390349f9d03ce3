"""The leases that one worker holds on the instances that it calls."""

import contextlib
from typing import NamedTuple

from inferlane.core.errors import InferenceError
from inferlane.core.request import Catalog, Servable
from inferlane.ipc import messages as m
from inferlane.server.bls.wait_graph import CallingBatch, WaitGraph
from inferlane.server.pool.channel import Channel
from inferlane.server.scheduling.executor import Executor
from inferlane.server.scheduling.lease import InstanceLease
from inferlane.server.scheduling.model import ScheduledModel


class Grant(NamedTuple):
    lease: InstanceLease
    callee: ScheduledModel
    holder: Executor


class Leases:
    def __init__(self, channel: Channel, catalog: Catalog, waits: WaitGraph) -> None:
        self._channel = channel
        self._catalog = catalog
        self._waits = waits
        # The last for each model and version. Reports may still come after it has been revoked.
        self._grants: dict[tuple[str, str], Grant] = {}

    def ask(self, message: m.AskLease, holder: Executor | None) -> None:
        lease = None
        with contextlib.suppress(OSError):  # the calls then go through the front end
            lease = holder and self._grant(message.model, message.version, holder)
        self._channel.send(m.Answer(message.question_id, lease.link[:] if lease else None, None))

    def last(self, model: str, version: str) -> Grant:
        return self._grants[model, version]

    def review(self) -> None:
        """Revoke those whose name now means another load, or none."""
        for key, grant in self._grants.items():
            if self._find(*key) is not grant.callee:
                grant.lease.revoke()

    def close(self) -> None:
        for lease, _, _ in self._grants.values():
            lease.revoke()
            lease.job.cancel()

    def _grant(self, model: str, version: str, holder: Executor) -> InstanceLease | None:
        if earlier := self._grants.get((model, version)):
            earlier.lease.revoke()
        callee = self._find(model, version)
        if self._catalog.on_demand:  # a direct call would not keep its callee loaded
            return None
        if not (isinstance(callee, ScheduledModel) and holder.may_hold_lease):
            return None
        if (lease := callee.lend(holder)) is None:
            return None

        def note_wait() -> None:
            if holder.batches:
                waiter = CallingBatch(self._waits, holder, holder.batches[0], is_certain=True)
                waiter.wait_for(lease.job, model, callee.dispatcher)

        lease.on_adopt = note_wait
        self._grants[model, version] = Grant(lease, callee, holder)
        lease.connect()
        return lease

    def _find(self, model: str, version: str) -> Servable | None:
        try:
            return self._catalog.find(model, version)
        except InferenceError:
            return None
