"""Runs a model's warm-up samples on a lane that is not yet serving."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from inferlane.core.errors import LoadError
from inferlane.core.request import Request, Response
from inferlane.pool.job import Job

if TYPE_CHECKING:
    from inferlane.pool.lane import Lane


class Warmup(NamedTuple):
    name: str
    request: Request  # checked, and as the model sees it
    batch_size: int  # in requests
    repeats: int


async def warm_up(lane: "Lane", warmups: Sequence[Warmup]) -> None:
    """Raises LoadError if a sample fails."""
    for name, request, batch_size, repeats in warmups:
        for _ in range(repeats):
            batch = _Batch(lane, batch_size)
            lane.run([Job(batch, _copy(request), batch.deliver) for _ in range(batch_size)])
            await batch.ended.wait()
            if batch.failure:
                raise LoadError(f"failed to run warmup sample '{name}': {batch.failure}")


def _copy(request: Request) -> Request:
    """Each gets buffers of its own, since the model may write to them."""
    return replace(request, inputs=[replace(tensor) for tensor in request.inputs])


class _Batch:
    """Implements `JobOwner`."""

    def __init__(self, lane: "Lane", size: int) -> None:
        self._lane = lane
        self._open = size
        self.failure = ""
        self.ended = asyncio.Event()

    def deliver(self, response: Response) -> None:
        if response.error:
            self.failure = self.failure or response.error.message or response.error.code.name
        self._open -= response.final
        if not self._open:
            self.ended.set()

    def on_response(self, job: Job, response: Response) -> None:
        self.deliver(response)

    def run_again(self, jobs: list[Job]) -> None:
        self._lane.run(jobs)

    def withdraw(self, job: Job) -> None:
        raise AssertionError("nobody cancels a warm-up job")

    def lanes_for(self, job: Job) -> "Sequence[Lane]":
        return (self._lane,)

    def on_parked(self, job: Job, parked: bool) -> None:
        raise AssertionError("nobody pauses a warm-up job")
