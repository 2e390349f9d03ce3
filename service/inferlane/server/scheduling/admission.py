"""Admission: the bound on the requests that a model or an ensemble has accepted."""

import asyncio
from collections.abc import Callable

from inferlane.core.errors import Code, InferenceError
from inferlane.core.spec import ModelSpec
from inferlane.server.scheduling.job import Job

MAX_REQUESTS = 16_384


def queue_is_full(reason: str) -> InferenceError:
    return InferenceError(Code.UNAVAILABLE, f"Exceeds maximum queue size: {reason}")


def too_many_bytes(spec: ModelSpec, nbytes: int, what: str) -> InferenceError:
    return queue_is_full(
        f"model '{spec.name}' holds {nbytes} bytes of {what}, and its parameter "
        f"inferlane.max_queue_bytes is {spec.queue.max_bytes}"
    )


class Admission:
    """Counts each job from `admit` until it ends. The last one admitted may be of any size."""

    def __init__(self, spec: ModelSpec, on_empty: Callable[[str], None] | None = None) -> None:
        self._on_empty = on_empty
        self.count = self.nbytes = 0
        self._spec = spec
        self._emptied: asyncio.Event | None = None

    def admit(self, job: Job) -> None:
        """Raises InferenceError."""
        if self.nbytes >= self._spec.queue.max_bytes:
            raise too_many_bytes(self._spec, self.nbytes, "requests")
        if self.count >= MAX_REQUESTS:
            raise queue_is_full(f"model '{self._spec.name}' holds {self.count} requests")
        self.enter(job)

    def enter(self, job: Job) -> None:
        """Count a job that cannot be refused."""
        self.count += 1
        self.nbytes += job.nbytes
        job.at_end(self._release)

    async def emptied(self) -> None:
        while self.count:
            self._emptied = self._emptied or asyncio.Event()
            await self._emptied.wait()

    def _release(self, job: Job) -> None:
        self.count -= 1
        self.nbytes -= job.nbytes
        if self._emptied and not self.count:
            self._emptied.set()
            self._emptied = None
        if self._on_empty and not self.count:
            self._on_empty(self._spec.name)
