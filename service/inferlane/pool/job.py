"""A request that a model has accepted, and the batch in which it runs."""

import itertools
import time
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Protocol

from inferlane.core.errors import InferenceError
from inferlane.core.request import Deliver, Pauser, Request, Response
from inferlane.core.statistics import Failure
from inferlane.ipc.messages import WINDOW_BYTES, Cancel, Credit, Times

if TYPE_CHECKING:
    import asyncio

    from inferlane.pool.channel import Channel
    from inferlane.pool.lane import Lane

_ids = itertools.count(1)


class JobOwner(Protocol):
    def on_response(self, job: "Job", response: Response) -> None: ...

    def withdraw(self, job: "Job") -> None:
        """Forget a job that was cancelled while it waited."""

    def run_again(self, jobs: "list[Job]") -> None:
        """Take back a batch, to run before all that waits."""

    def lanes_for(self, job: "Job") -> "Sequence[Lane]": ...

    def on_parked(self, job: "Job", parked: bool) -> None:
        """A job whose client reads nothing need not begin."""


class Dependent(Protocol):
    def on_parent_cancelled(self, job: "Job") -> None: ...


class Job:
    """Implements `Call`."""

    __slots__ = (
        "arrived",
        "batch",
        "batch_key",
        "cancelled",
        "channel",
        "credits",
        "deliver",
        "dependents",
        "failure",
        "held",
        "hidden",
        "id",
        "level",
        "nbytes",
        "on_blocked",
        "overdraft",
        "owed",
        "owner",
        "paused",
        "request",
        "rescheduled",
        "responses",
        "rows",
        "timer",
        "times",
    )

    def __init__(
        self,
        owner: JobOwner,
        request: Request,
        deliver: Deliver,
        rows: int = 1,
        nbytes: int = 0,
        batch_key: Hashable = None,
    ) -> None:
        self.id = next(_ids)
        self.owner = owner
        self.request = request
        self.deliver: Deliver | None = deliver  # None once cancelled or ended
        self.rows = rows
        self.nbytes = nbytes
        self.batch_key = batch_key  # jobs share a batch only if theirs are equal
        self.arrived = time.monotonic()
        self.hidden: tuple[str, ...] = ()  # outputs that only the server asked for
        self.level = 0  # of priority
        self.times: Times | None = None
        self.failure: Failure | None = None
        self.timer: asyncio.TimerHandle | None = None
        self.channel: Channel | None = None  # while a worker has the job
        self.batch: Batch | None = None  # until its lane is done with it
        self.cancelled = False
        self.rescheduled = False  # by the batch that it is in
        self.paused: Pauser | None = None
        self.overdraft = 0  # bytes that it may send although it is paused
        self.credits = 0  # how many have been sent
        self.on_blocked: Callable[[Job], None] | None = None
        self.held = False  # paused by its own model, whatever its consumer says
        self.owed = 0
        self.responses = 0  # before the final one
        self.dependents: set[Dependent] | None = None

    @property
    def is_blocked(self) -> bool:
        """Whether its producer may be waiting for its consumer."""
        return self.owed >= WINDOW_BYTES // 2 and not self.cancelled

    @property
    def is_parked(self) -> bool:
        return self.paused is Pauser.CLIENT and self.channel is None

    def cancel(self) -> None:
        if self.deliver is None:
            return
        self.deliver = None
        self.cancelled = True
        self.failure = Failure.CANCELED
        if self.channel is None:
            self.owner.withdraw(self)
            return
        self.channel.send(Cancel(self.id))
        for dependent in list(self.dependents or ()):
            dependent.on_parent_cancelled(self)

    def pause(self, by: Pauser = Pauser.CLIENT) -> None:
        self.paused = by
        if self.channel is None and self.deliver:
            self.owner.on_parked(self, by is Pauser.CLIENT)
        self.acknowledge(0)

    def resume(self) -> None:
        if self.paused is Pauser.CLIENT:
            self.owner.on_parked(self, False)
        self.paused, self.overdraft = None, 0
        self.acknowledge(0)

    def acknowledge(self, cost: int) -> None:
        """Reopen the producer's window, half at a time so that credits stay rare."""
        self.owed += cost
        if self.owed < WINDOW_BYTES // 2 or self.channel is None:
            return
        if self.paused is Pauser.CLIENT:
            return
        if self.paused or self.held:
            if self.overdraft <= 0:
                if self.on_blocked:
                    self.on_blocked(self)
                return
            self.overdraft -= self.owed
        self.channel.send(Credit(self.id, self.owed))
        self.owed = 0
        self.credits += 1

    def fail(self, error: InferenceError, reason: Failure = Failure.OTHER) -> None:
        self.failure = self.failure or reason
        self.owner.on_response(self, Response(error=error))


class Batch:
    __slots__ = ("awaited", "jobs", "lane")

    def __init__(self, lane: "Lane", jobs: list[Job]) -> None:
        self.lane = lane
        self.jobs = jobs
        self.awaited: set[Job] = set()  # the BLS calls on which `execute` is blocked
