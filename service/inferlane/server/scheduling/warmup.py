"""Runs a model's warm-up samples on an instance that is not yet serving."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from inferlane.core.errors import InferenceError, LoadError
from inferlane.core.request import Request, Response
from inferlane.core.statistics import Usage
from inferlane.ipc.messages import Done
from inferlane.server.pool.instance import Instance
from inferlane.server.scheduling.executor import Batch, Executor
from inferlane.server.scheduling.job import ENDED, Job


class Warmup(NamedTuple):
    name: str
    request: Request  # checked, and as the model sees it
    batch_size: int  # in requests
    repeats: int


async def warm_up(warmups: Sequence[Warmup], instance: Instance) -> None:
    """Raises LoadError if a sample fails."""
    runner = _Runner(instance)
    async with instance.warming_up(runner.executor):
        for name, request, batch_size, repeats in warmups:
            for _ in range(repeats):
                await runner.run([Job(_copy(request), runner.deliver) for _ in range(batch_size)])
                if error := runner.error:
                    cause = error.message or error.code.name
                    raise LoadError(f"failed to run warmup sample '{name}': {cause}")


def _copy(request: Request) -> Request:
    """Each gets buffers of its own, since the model may write to them."""
    return replace(request, inputs=[replace(tensor) for tensor in request.inputs])


class _Runner:
    """Implements `Owner` with no queue: what the worker hands back is sent again at once."""

    def __init__(self, instance: Instance) -> None:
        self.executor = Executor(instance, self)
        self.error: InferenceError | None = None
        self._changed = asyncio.Event()

    async def run(self, jobs: list[Job]) -> None:
        self.executor.run(jobs)
        while self.executor.is_busy:
            self._changed.clear()
            await self._changed.wait()

    def deliver(self, response: Response) -> None:
        self.error = self.error or response.error
        self._changed.set()

    def on_response(self, job: Job, response: Response) -> None:
        job.respond(response)

    def on_blocked(self, job: Job) -> None:
        raise AssertionError("nobody pauses a warm-up sample")

    def on_batch_done(self, batch: Batch, done: Done) -> None:
        for job in batch.rescheduled:
            job.request.amend(flags=0)
        self.on_returned([job for job in batch.rescheduled if job.state is not ENDED])

    def on_usage(self, usage: Usage) -> None:
        """Warm-up runs are not counted."""

    def on_returned(self, jobs: list[Job]) -> None:
        if jobs and self.executor.instance.is_open:
            self.executor.run(jobs)
        self._changed.set()
