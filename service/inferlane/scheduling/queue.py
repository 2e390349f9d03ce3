"""What a model expects of the queue that decides which of its requests run next, and where."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from inferlane.core.errors import Code, InferenceError
from inferlane.core.request import Request, Response
from inferlane.pool.job import Batch, Job
from inferlane.pool.lane import Lane


class Dispatcher(Protocol):
    def dispatch(self) -> None:
        """Offer each lane that has room to the queue."""

    def dispatch_soon(self, seconds: float = 0.0) -> None: ...


class Queue(Protocol):
    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Job]: ...

    @property
    def sequences(self) -> int:
        """How many are open."""

    def add(self, job: Job) -> None:
        """Raises InferenceError, with nothing changed, to refuse it."""

    def remove(self, job: Job) -> None:
        """The job has ended, in the queue or after leaving it."""

    def park(self, job: Job, parked: bool) -> None:
        """Pass the job over for now, or stop doing so."""

    def take_for(self, lane: Lane) -> list[Job]:
        """The lane's next batch, if one is due."""

    def lanes_for(self, job: Job) -> Sequence[Lane]:
        """Those of which one must be free before the job can run."""

    def on_answer(self, job: Job, response: Response) -> None:
        """Keep the outputs that are meant for the server. Raises InferenceError if one is bad."""

    def on_done(self, batch: Batch) -> None: ...

    def on_lanes_changed(self) -> None: ...

    def claims(self, request: Request) -> bool:
        """Whether a request to the model's successor belongs to a sequence that is open here."""

    def begin_closing(self) -> None:
        """Only ensembles and models can still send requests, so idle sequences make way."""

    def close(self) -> None:
        """No more requests can come, so no sequence may keep a slot to wait for one."""


def full(reason: str) -> InferenceError:
    return InferenceError(Code.UNAVAILABLE, f"Exceeds maximum queue size: {reason}")


def too_many_bytes(model: str, held: int, limit: int) -> InferenceError:
    return full(
        f"model '{model}' holds {held} bytes of requests, and its parameter "
        f"inferlane.max_queue_bytes is {limit}"
    )
