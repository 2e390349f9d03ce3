"""One request to a model in this process."""

import sys
import threading
import time
from collections import deque

from inferlane.core.errors import InferenceError
from inferlane.core.request import Parameter, Request, Response
from inferlane.testing._conversions import to_host_array, to_tensor
from inferlane.worker.devices.registry import Devices
from inferlane.worker.runtimes.base import NamedArrays, Task
from inferlane_client import DeadlineExceeded

_MAX_UNREAD = 64


class LocalTask(Task):
    def __init__(self, request: Request, rows: int, devices: Devices) -> None:
        self.header = request.header
        self.arrived = time.monotonic()
        self.rows = rows
        self.call_ids: list[int] = []
        self._inputs = request.inputs
        self._devices = devices
        self._unread: deque[tuple[Response, BaseException | None]] = deque()
        self._changed = threading.Condition()
        self._ended = self._cancelled = False

    def take(self, timeout: float | None) -> tuple[Response, BaseException | None]:
        """The next response, and the exception in the model that it stands for."""
        left = None if timeout is None else self.arrived + timeout - time.monotonic()
        with self._changed:
            if not self._changed.wait_for(lambda: self._unread, left):
                raise DeadlineExceeded(f"the model did not finish in {timeout} s")
            self._changed.notify_all()
            return self._unread.popleft()

    def cancel(self, error: InferenceError) -> None:
        with self._changed:
            self._cancelled = self._cancelled or not self._ended
            self.respond(None, error=error)

    def take_inputs(self) -> NamedArrays:
        return [(tensor.name, to_host_array(tensor)) for tensor in self._inputs]

    def respond(
        self,
        outputs: NamedArrays | None,
        parameters: dict[str, Parameter] | None = None,
        error: InferenceError | None = None,
        *,
        final: bool = True,
        flush: bool = True,
    ) -> None:
        response = Response(None, parameters, error, final)
        if outputs is not None:
            response.outputs = [
                to_tensor(name, self._devices.to_host(array))
                for name, array in outputs
                if name in self.header.outputs
            ]
        with self._changed:
            self._changed.wait_for(lambda: final or self._ended or len(self._unread) < _MAX_UNREAD)
            if not self._ended:
                self._ended = final
                # A runtime responds from its `except` block, so the exception is still current.
                self._unread.append((response, sys.exception() if error else None))
                self._changed.notify_all()

    def abandon(self, error: InferenceError) -> None:
        self.respond(None, error=error)

    def is_cancelled(self) -> bool:
        return self._cancelled
