"""The response sender: every rule on what a model may send, and when."""

import logging
import threading
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from inferlane.core.errors import Code, InferenceError
from inferlane.runtimes.base import NamedArrays, Task
from triton_python_backend_utils import (
    TRITONSERVER_RESPONSE_COMPLETE_FINAL,
    InferenceResponse,
    TritonModelException,
)


class Origin(NamedTuple):
    """What the senders of one instance have in common."""

    instance: str
    decoupled: bool
    log: Callable[[int, str], None]
    outputs_of: Callable[[InferenceResponse], NamedArrays]
    iterative: bool = False


class Sender:
    __slots__ = ("__weakref__", "_closed", "_ended", "_lock", "_origin", "_task", "again")

    def __init__(self, task: Task, origin: Origin) -> None:
        self._task = task
        self._origin = origin
        self._lock = threading.Lock()
        self._ended = False  # the caller has its last response
        self._closed = False  # the model may send no more
        self.again = False  # the model has asked for the request to be rescheduled

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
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
            if self._origin.decoupled:
                self._respond(response, final=bool(flags), flush=True)
            elif response is not None:
                if self._ended:
                    self._refuse("Non-decoupled model cannot send more than one response.")
                self._respond(response, final=True, flush=True)
            elif not self._ended:
                raise TritonModelException(
                    "Non-decoupled model cannot send complete final before sending a response."
                )
            self._closed = bool(flags)

    def is_cancelled(self) -> bool:
        return self._task.is_cancelled()

    def _ask_again(self, again: bool) -> bool:
        self.again = again and self._origin.iterative
        return self._origin.iterative

    def _reschedule(self) -> None:
        self.again = False
        self._task.reschedule(self)

    def _return(self, response: InferenceResponse) -> None:
        """Deliver what `execute` returned, unless the model has already sent its answer."""
        with self._lock:
            if not self._ended:
                self._respond(response, final=True, flush=False)
            self._closed = True

    def _fail(self, error: InferenceError) -> None:
        self._ended = self._closed = True
        self._task.respond(None, error=error)

    def _respond(self, response: InferenceResponse | None, *, final: bool, flush: bool) -> None:
        if response is None:
            self._task.respond(None, final=final, flush=flush)
        elif failure := response._error:
            error = InferenceError(failure.code(), failure.message())
            self._task.respond(None, response._parameters, error, final=final, flush=flush)
        else:
            outputs = self._origin.outputs_of(response)
            self._task.respond(outputs, response._parameters, final=final, flush=flush)
        self._ended = final

    def _refuse(self, message: str) -> NoReturn:
        # The client cannot be told, and the model may swallow the exception.
        self._origin.log(logging.ERROR, message)
        raise TritonModelException(message)

    def __del__(self) -> None:
        if not self._ended:
            missing = "the FINAL flag" if self._origin.decoupled else "a response"
            message = (
                f"model '{self._origin.instance}' dropped a request without sending {missing}; "
                "if a thread of the model raised, the server's log has its traceback"
            )
            self._task.abandon(InferenceError(Code.INTERNAL, message))
