"""`preserve_ordering`: responses leave in the order in which their requests began to run."""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Callable

from inferlane.core.request import Response
from inferlane.core.window import Window
from inferlane.server.scheduling.job import Job

# Generous, since a model that interleaves its streams on one thread would stall them all.
_WINDOW_BYTES = 32 << 20


class Ordering:
    def __init__(self, review_flow: Callable[[Job], None]) -> None:
        self._review_flow = review_flow
        self._jobs: OrderedDict[Job, tuple[deque[Response], Window]] = OrderedDict()
        self._releasing = False

    def enter(self, jobs: list[Job]) -> None:
        for job in jobs:
            # A model that waits for its BLS call may itself be running the request before it.
            if job.request.waiter is None and job not in self._jobs:
                self._jobs[job] = (deque(), Window(_WINDOW_BYTES))
                job.at_end(self._leave)

    def respond(self, job: Job, response: Response) -> None:
        if job not in self._jobs:
            job.respond(response)
            return
        responses, window = self._jobs[job]
        responses.append(response)
        window.fill(response.cost)
        job.flow.set_out_of_turn(not window.is_open)
        self._release()

    def _leave(self, job: Job) -> None:
        del self._jobs[job]
        if self._jobs and not self._releasing:
            asyncio.get_running_loop().call_soon(self._release)

    def _release(self) -> None:
        if self._releasing:  # a consumer has called back, and the loop below will go on
            return
        self._releasing = True
        try:
            while self._jobs:
                job, (responses, window) = next(iter(self._jobs.items()))
                if not responses:
                    job.flow.set_out_of_turn(False)
                    self._review_flow(job)
                    break
                window.drain(responses[0].cost)
                job.respond(responses.popleft())  # a final one makes the job leave
        finally:
            self._releasing = False
