"""`preserve_ordering`: responses leave in the order in which their requests began to run."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable

from inferlane.core.request import Response
from inferlane.ipc.messages import RESPONSE_OVERHEAD
from inferlane.pool.job import Job

# Generous, since a model that interleaves its streams on one thread would stall them all.
_MAX_HELD_BYTES = 32 << 20


class _Held:
    __slots__ = ("nbytes", "responses")

    def __init__(self) -> None:
        self.responses: deque[Response] = deque()
        self.nbytes = 0


class Ordering:
    """Implements `Dependent`."""

    def __init__(self, release: Callable[[Job, Response], None]) -> None:
        self._release = release
        self._jobs: OrderedDict[Job, _Held] = OrderedDict()
        self._releasing = False

    def enter(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            # A model that waits for this call may itself be running the request before it.
            if job.request.waiter is None and not job.cancelled:
                self._jobs.setdefault(job, _Held())
                job.dependents = job.dependents or set()
                job.dependents.add(self)

    def on_parent_cancelled(self, job: Job) -> None:
        """Nobody will see its responses, so no other has to wait while the model finishes it."""
        self.leave(job)

    def leave(self, job: Job) -> None:
        if self._jobs.pop(job, None):
            self._release_due()

    def pass_on(self, job: Job, response: Response) -> None:
        if (held := self._jobs.get(job)) is None:
            self._release(job, response)
            return
        held.responses.append(response)
        held.nbytes += RESPONSE_OVERHEAD + sum(tensor.nbytes for tensor in response.outputs or ())
        job.held = held.nbytes > _MAX_HELD_BYTES
        self._release_due()

    def _release_due(self) -> None:
        if self._releasing:  # a consumer called back; the loop below will see to it
            return
        self._releasing = True
        try:
            while self._jobs:
                job, held = next(iter(self._jobs.items()))
                if not held.responses:
                    held.nbytes, job.held = 0, False
                    job.acknowledge(0)
                    break
                self._release(job, held.responses.popleft())  # a final one makes the job leave
        finally:
            self._releasing = False
