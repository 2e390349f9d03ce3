"""Frees an instance whose stream waits for a model that may be waiting for that instance.

Such waits cannot all be seen: a caller may keep an iterator unread, or two ensembles may use two
models in opposite orders. So they are told by time, and only while other requests are held up.
"""

import asyncio
import logging
from collections.abc import Collection

from inferlane.core.errors import Code, InferenceError
from inferlane.core.request import Pauser, Response
from inferlane.pool.job import Job
from inferlane.pool.output import log_for_model

_PATIENCE_SECONDS = 0.5
_OVERDRAFT_BYTES = 96 << 20


class StallBreaker:
    def __init__(self, model: str, open_jobs: Collection[Job], stall_seconds: float) -> None:
        self._model = model
        self._open = open_jobs
        self._stall_seconds = stall_seconds
        self._watched: set[Job] = set()
        self._borrower: Job | None = None  # one at a time, which bounds the model's memory

    def watch(self, job: Job, stalled: float = 0.0) -> None:
        if job not in self._watched:
            self._watched.add(job)
            loop = asyncio.get_running_loop()
            loop.call_later(_PATIENCE_SECONDS, self._check, job, job.credits, stalled)

    def _check(self, job: Job, credits: int, stalled: float) -> None:
        self._watched.remove(job)
        if job.deliver is None or job.paused is Pauser.CLIENT:  # a client has its own timeout
            return
        if job.credits != credits or not (job.paused or job.held):
            job.acknowledge(0)  # which watches it again, if it is blocked again
        elif len(self._open) == 1:
            self.watch(job)
        elif not self._is_lent():
            self._borrower, job.overdraft = job, _OVERDRAFT_BYTES
            job.acknowledge(0)
        elif not self._stall_seconds or stalled < self._stall_seconds:
            self.watch(job, stalled + _PATIENCE_SECONDS)
        else:
            self._give_up(job)

    def _is_lent(self) -> bool:
        job = self._borrower
        return bool(job and job.deliver and (job.paused or job.held))

    def _give_up(self, job: Job) -> None:
        message = (
            f"a stream of model '{self._model}' was cancelled: the model that it goes to read "
            f"nothing for {self._stall_seconds:g} s while other requests waited "
            "(--stream-stall-timeout-secs)"
        )
        log_for_model(self._model, logging.WARNING, message)
        deliver = job.deliver
        assert deliver
        job.cancel()
        deliver(Response(error=InferenceError(Code.CANCELLED, message)))
