"""The response sender: every rule on what a model may send, and when."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from inferlane.core.errors import Code, InferenceError
from inferlane.worker.runtimes.base import NamedArrays, Task
from triton_python_backend_utils import (
    TRITONSERVER_RESPONSE_COMPLETE_FINAL,
    InferenceResponse,
    Tensor,
    TritonModelException,
)


class SenderContext(NamedTuple):
    """What the senders of one instance have in common."""

    instance: str
    stuck_timeout: float
    log: Callable[[int, str], None]
    arrays_of: Callable[[list[Tensor]], NamedArrays]
    decoupled: bool = False
    iterative: bool = False


@dataclass(slots=True)
class Crash:
    """An exception that ended a thread, future or task that had a sender."""

    summary: str
    traceback: str
    since: float  # on the monotonic clock
    was_retrieved: Callable[[], bool]


class Sender:
    __slots__ = (
        "__weakref__",
        "_closed",
        "_context",
        "_lock",
        "_task",
        "crash",
        "ended",
        "wants_reschedule",
    )

    def __init__(self, task: Task, context: SenderContext) -> None:
        self._task = task
        self._context = context
        self._lock = threading.Lock()
        self.ended = False  # the caller has its last response
        self._closed = False  # the model may send no more
        self.wants_reschedule = False  # the model has asked for the request to be rescheduled
        self.crash: Crash | None = None  # cleared whenever the model uses the request again

    @property
    def is_streaming(self) -> bool:
        return self._context.decoupled and not self.ended

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        self.crash = None
        if response is not None and not isinstance(response, InferenceResponse):
            raise TypeError(f"response must be an InferenceResponse, got {type(response).__name__}")
        if flags not in (0, TRITONSERVER_RESPONSE_COMPLETE_FINAL):
            raise TritonModelException(f"Unable to send response. Unsupported flag {flags!r}.")
        if response is None and not flags:
            raise TritonModelException(
                "Inference Response object must be provided when the response flags is set to zero."
            )
        with self._lock:
            if self._closed:
                self._refuse("Unable to send response. Response sender has been closed.")
            if self._context.decoupled:
                self._respond(response, final=bool(flags), flush=True)
            elif response is not None:
                if self.ended:
                    self._refuse("Non-decoupled model cannot send more than one response.")
                self._respond(response, final=True, flush=True)
            elif not self.ended:
                raise TritonModelException(
                    "Non-decoupled model cannot send complete final before sending a response."
                )
            self._closed = bool(flags)

    def is_cancelled(self) -> bool:
        self.crash = None
        return self._task.is_cancelled()

    def is_overdue(self) -> bool:
        """Whether a crash has gone unnoticed by the model for the whole timeout."""
        crash, timeout = self.crash, self._context.stuck_timeout
        if crash is None or crash.was_retrieved():
            return False
        return 0 < timeout <= time.monotonic() - crash.since

    def fail_if_overdue(self) -> None:
        if (crash := self.crash) and self.is_overdue():
            self._context.log(logging.ERROR, crash.traceback)
            message = (
                f"{self._describe(crash)}; nothing used the request for "
                f"{self._context.stuck_timeout:g} s after that (inferlane.stuck_timeout_secs)"
            )
            self._fail(InferenceError(Code.INTERNAL, message))

    def _set_reschedule(self, wanted: bool) -> bool:
        self.wants_reschedule = wanted and self._context.iterative
        return self._context.iterative

    def _reschedule(self) -> None:
        self.wants_reschedule, self.crash = False, None
        self._task.reschedule(self)

    def _return(self, response: InferenceResponse) -> None:
        """Deliver what `execute` returned, unless the model has already sent its answer."""
        with self._lock:
            if not self.ended:
                self._respond(response, final=True, flush=False)
            self._closed = True

    def _fail(self, error: InferenceError) -> None:
        self.ended = self._closed = True
        self._task.respond(None, error=error)

    def _respond(self, response: InferenceResponse | None, *, final: bool, flush: bool) -> None:
        if response is None:
            self._task.respond(None, final=final, flush=flush)
        elif failure := response._error:
            error = InferenceError(failure.code(), failure.message())
            self._task.respond(None, response._parameters, error, final=final, flush=flush)
        else:
            outputs = self._context.arrays_of(response._tensors)
            self._task.respond(outputs, response._parameters, final=final, flush=flush)
        self.ended = final

    def _refuse(self, message: str) -> NoReturn:
        # The client cannot be told, and the model may swallow the exception.
        self._context.log(logging.ERROR, message)
        raise TritonModelException(message)

    def _describe(self, crash: Crash) -> str:
        return (
            f"a thread or task of model '{self._context.instance}' raised without sending the "
            f"FINAL flag: {crash.summary}"
        )

    def __del__(self) -> None:
        if self.ended:
            return
        if self.crash:
            message = self._describe(self.crash)
        else:
            missing = "the FINAL flag" if self._context.decoupled else "a response"
            message = (
                f"model '{self._context.instance}' dropped a request without sending {missing}; "
                "if a thread of the model raised, the server's log has its traceback"
            )
        self._task.abandon(InferenceError(Code.INTERNAL, message))
