"""Reads and writes large JSON in a process of its own.

A thread would not do: Python's JSON codec holds the interpreter's lock until it is done, so probes
and every other request would wait for it.
"""

import asyncio
import contextlib
import copy
import gc
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

from inferlane.core.documents import TOO_DEEP
from inferlane.core.errors import Code, InferenceError, invalid
from inferlane.core.redaction import public
from inferlane.core.request import Response
from inferlane.server.api.inference import ShmOutput

T = TypeVar("T")

INLINE_BYTES = 1 << 20
_MAX_WAITING_BYTES = 512 << 20
_COMMAND = (sys.executable, "-P", "-m", __name__)


class Offloader:
    """The process starts on first use, runs one call at a time, and ends when its input closes."""

    def __init__(self, front_ends: int) -> None:
        self._max_waiting_bytes = _MAX_WAITING_BYTES // front_ends
        self._thread = ThreadPoolExecutor(1, "json")
        self._process: subprocess.Popen[bytes] | None = None
        self._waiting_bytes = 0

    async def read(self, size: int, function: Callable[..., T], *arguments: object) -> T:
        """Calls a function that reads `size` bytes of JSON. Raises InferenceError, like `write`."""
        if size <= INLINE_BYTES:
            return _call(function, arguments)
        if self._waiting_bytes >= self._max_waiting_bytes:
            problem = "too much JSON is waiting to be read; retry, or send tensors as binary"
            raise InferenceError(Code.UNAVAILABLE, problem)
        return await self._offload(size, function, arguments)

    async def write(self, size: int, encode: Callable[[Response], T], response: Response) -> T:
        """Calls a function that writes `size` bytes of the response's tensors as JSON."""
        if size <= INLINE_BYTES:
            return encode(response)
        outputs = [  # the process cannot reach the workers' buffers
            t if isinstance(t.data, ShmOutput) else replace(t, data=bytes(t.content()))
            for t in response.outputs or ()
        ]
        return await self._offload(size, encode, (replace(response, outputs=outputs),))

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        if process := self._process:
            process.kill()

    async def _offload(self, size: int, function: Callable[..., T], arguments: object) -> T:
        self._waiting_bytes += size
        pending = [(function, arguments)]
        try:
            call = self._thread.submit(lambda: self._exchange(pending.pop()))
            result: T | InferenceError = await asyncio.wrap_future(call)
        finally:
            pending.clear()  # a cancelled call stays in the thread's queue, and its body must not
            self._waiting_bytes -= size
        if isinstance(result, InferenceError):
            raise copy.copy(result)  # or this frame is a cycle
        return result

    def _exchange(self, call: object) -> Any:
        try:
            if not self._process or self._process.poll() is not None:
                self._process = subprocess.Popen(
                    _COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
                )
            assert self._process.stdin
            assert self._process.stdout
            pickle.dump(call, self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except Exception:  # half of a message may be left in a pipe
            if process := self._process:
                process.kill()
                process.wait()
            problem = "the process for large JSON failed, perhaps for lack of memory"
            return InferenceError(Code.UNAVAILABLE, f"{problem}; send tensors as binary")


def _call(function: Callable[..., T], arguments: tuple[object, ...]) -> T:
    try:
        return function(*arguments)
    except RecursionError:  # a value that could just be parsed may be too deep to show or copy
        raise invalid(TOO_DEEP) from None


def _answer(function: Callable[..., object], arguments: tuple[object, ...]) -> bytes:
    try:
        return _call(pickle.dumps, (_call(function, arguments),))
    except InferenceError as error:
        return pickle.dumps(error)
    except Exception as error:
        return pickle.dumps(InferenceError(Code.INTERNAL, public(error)))


def _serve() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the front end alone orders the shutdown
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    gc.disable()  # it would scan a document's millions of lists again and again
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            sys.stdout.buffer.write(_answer(*pickle.load(sys.stdin.buffer)))
            sys.stdout.buffer.flush()
            gc.collect(0)


if __name__ == "__main__":
    _serve()
