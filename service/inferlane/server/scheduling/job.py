"""An accepted request, from its admission to its one ending."""

import itertools
import time
from collections.abc import Callable, Hashable
from enum import Enum, auto

from inferlane.core.errors import Code, InferenceError
from inferlane.core.request import Deliver, Pauser, Request, Response
from inferlane.core.statistics import Failure
from inferlane.ipc.messages import Times
from inferlane.server.scheduling.flow import Flow

_ids = itertools.count(1)


class JobState(Enum):
    QUEUED = auto()
    RUNNING = auto()
    ENDED = auto()


QUEUED, RUNNING, ENDED = JobState  # a member is slow to look up in its class


class Job:
    """The state of one request to a model or an ensemble. Implements `Call`.

        QUEUED --start--> RUNNING --requeue--> QUEUED
        either --a final response, fail, cancel or refuse--> ENDED

    Only its own methods change its state, and every ending goes through `_end`, exactly once.
    Whatever holds something for the request, such as room in a queue, a sequence's slot or a BLS
    call, registers its release with `at_end`. So an ending frees all of it at once, whatever the
    cause, and before the caller hears of it. After that, every method does nothing.

    A release must not answer another job at once, because that job's caller may be this one's too.
    """

    def __init__(
        self,
        request: Request,
        deliver: Deliver | None = None,
        rows: int = 1,
        batch_key: Hashable = None,
        on_pause: "Callable[[Job], None] | None" = None,
        length: int = 0,
    ) -> None:
        self.id = next(_ids)
        self.request = request
        self.rows = rows
        self.has_inputs = bool(request.inputs)
        self.length = length  # of each row, if its model pads
        self.nbytes = request.nbytes
        self.batch_key = batch_key  # jobs share a batch only if theirs are equal
        self.arrived = time.monotonic()
        self.state = QUEUED
        self.flow = Flow()
        self.times: Times | None = None  # as its worker measured them
        self.failure: Failure | None = None
        self.cancelled = False
        self._deliver = deliver
        self._on_pause = on_pause
        self._releases: list[Callable[[Job], None]] = []

    def at_end(self, release: "Callable[[Job], None]") -> None:
        """Releases run in the order in which they were registered."""
        assert self.state is not ENDED
        self._releases.append(release)

    def forget(self, release: "Callable[[Job], None]") -> None:
        """Undo `at_end`."""
        if self.state is not ENDED:
            self._releases.remove(release)

    def start(self) -> None:
        if self.state is QUEUED:
            self.state = RUNNING

    def requeue(self) -> None:
        if self.state is RUNNING:
            self.state = QUEUED

    def describe(self, rows: int, arrived: float) -> None:
        """For a lease's job, which is made before anything is known of its request."""
        self.rows, self.arrived, self.has_inputs = rows, arrived, True

    def resize(self, nbytes: int) -> None:
        """For a lease's job too, before it is admitted."""
        self.nbytes = nbytes

    def note_times(self, times: Times | None) -> None:
        self.times = times

    def set_paused(self, by: Pauser | None) -> None:
        if self.flow.set_paused(by) and self._on_pause:
            self._on_pause(self)

    def blame(self, failure: Failure) -> None:
        """Say how the error that it is about to get counts. By default it is the model's fault."""
        if self.state is not ENDED:
            self.failure = self.failure or failure

    def respond(self, response: Response) -> None:
        if self.state is ENDED:
            return
        deliver = self._deliver
        if error := response.error:
            self.blame(Failure.CANCELED if error.code is Code.CANCELLED else Failure.BACKEND)
        if response.final:
            self._end()
        if deliver:
            deliver(response)

    def fail(self, error: InferenceError, failure: Failure = Failure.OTHER) -> None:
        self.blame(failure)
        self.respond(Response(error=error))

    def cancel(self, error: InferenceError | None = None) -> None:
        """A caller that cancels is told nothing. When the server cancels, it gives the error."""
        if self.state is ENDED:
            return
        deliver, self.cancelled, self.failure = self._deliver, True, Failure.CANCELED
        self._end()
        if error and deliver:
            deliver(Response(error=error))

    def refuse(self) -> None:
        """End it in silence, because `submit` is about to raise."""
        if self.state is not ENDED:
            self.failure = Failure.OTHER
            self._end()

    def _end(self) -> None:
        releases, self._releases = self._releases, []
        self.state, self._deliver, self._on_pause = ENDED, None, None
        for release in releases:
            release(self)
        self.request.inputs = []  # frees their buffers, whoever still refers to the job
