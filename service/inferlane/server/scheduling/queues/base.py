"""What a dispatcher expects of the queue that decides which requests run next, and where."""
# ruff: noqa: B027 (the empty methods are defaults)

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Protocol

from inferlane.core.request import Request, Response
from inferlane.server.scheduling.executor import Batch, Executor
from inferlane.server.scheduling.job import Job


class Waker(Protocol):
    """How a queue tells its dispatcher that a batch may be due, or that it is empty."""

    def dispatch(self) -> None: ...

    def dispatch_soon(self, seconds: float = 0.0) -> None: ...

    def on_sequences_ended(self) -> None: ...


class Queue(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __iter__(self) -> Iterator[Job]: ...

    @abstractmethod
    def add(self, job: Job) -> None:
        """Keep the job until it is taken or ends. Raises InferenceError to refuse it."""

    @abstractmethod
    def take_for(self, executor: Executor) -> list[Job]:
        """The executor's next batch, if one is due. Jobs that a client has paused stay queued."""

    @abstractmethod
    def executors_for(self, job: Job) -> Sequence[Executor]:
        """Those that could run the job."""

    # The rest matters only to a queue that has sequences.

    @property
    def has_sequences(self) -> bool:
        return False

    def on_response(self, job: Job, response: Response) -> None:
        """Take out the outputs that are meant for the server. Raises InferenceError."""

    def on_batch_done(self, batch: Batch) -> None: ...

    def on_instance_change(self) -> None: ...

    def continues(self, request: Request) -> bool:
        """Whether a request to the model's successor belongs to a sequence that is open here."""
        return False

    def begin_closing(self) -> None:
        """Only ensembles and models can still send requests, so idle sequences make way."""

    def close(self) -> None:
        """No more requests can come, so no sequence may keep a slot to wait for one."""

    async def sequences_ended(self) -> None: ...
