"""Frees an instance whose stream waits for a model that may be waiting for that instance.

Such cycles cannot all be seen: a BLS caller may leave an iterator unread, or two ensembles may use
two models in opposite orders. So when a stream is blocked while its model has other requests, it
first gets more credit, which is usually enough for it to finish. If it is blocked again for the
stall timeout, it is cancelled.
"""

import asyncio
import logging
from collections.abc import Callable

from inferlane.core.errors import Code, InferenceError
from inferlane.core.request import Pauser
from inferlane.server.model_log import log_for_model
from inferlane.server.scheduling.admission import Admission
from inferlane.server.scheduling.job import ENDED, Job

_CHECK_SECONDS = 0.5
_EXTENSION_BYTES = 96 << 20


class StallBreaker:
    def __init__(
        self, model: str, admission: Admission, timeout: float, send_credit: Callable[[Job], None]
    ) -> None:
        self._model = model
        self._send_credit = send_credit
        self._admission = admission
        self._timeout = timeout
        self._watched: set[Job] = set()
        self._extended: Job | None = None  # one at a time, which bounds the memory

    def watch(self, job: Job, stalled: float = 0.0) -> None:
        # A client that reads nothing is timed by its transport.
        if job not in self._watched and job.flow.paused_by is not Pauser.CLIENT:
            self._watched.add(job)
            loop = asyncio.get_running_loop()
            loop.call_later(_CHECK_SECONDS, self._check, job, job.flow.credited, stalled)

    def _check(self, job: Job, credited: int, stalled: float) -> None:
        self._watched.remove(job)
        if not _waits_for_model(job):
            return
        if job.flow.credited != credited:
            self._send_credit(job)  # which watches it afresh, if it is blocked again
        elif self._admission.count == 1:
            self.watch(job)
        elif not _waits_for_model(self._extended):
            self._extended = job
            job.flow.extend(_EXTENSION_BYTES)
            self._send_credit(job)
        elif not self._timeout or stalled < self._timeout:
            self.watch(job, stalled + _CHECK_SECONDS)
        else:
            message = (
                f"a stream of model '{self._model}' was cancelled: the model that it goes to read "
                f"nothing for {self._timeout:g} s while other requests waited "
                "(--stream-stall-timeout-secs)"
            )
            log_for_model(self._model, logging.WARNING, message)
            job.cancel(InferenceError(Code.CANCELLED, message))


def _waits_for_model(job: Job | None) -> bool:
    return job is not None and job.state is not ENDED and job.flow.waits_for_model
