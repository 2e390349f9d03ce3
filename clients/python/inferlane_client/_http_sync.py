"""HTTP, blocking: the asyncio transport on a thread of its own."""

import asyncio
import concurrent.futures
import contextlib
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import NoReturn, TypeVar

from inferlane_client._endpoint import Endpoint
from inferlane_client._errors import Cancelled, Unsupported
from inferlane_client._http_async import NO_SESSIONS, AsyncHttpTransport
from inferlane_client._messages import ModelMetadata, Options, Reply, Request

_T = TypeVar("_T")


class _Loop:
    def __init__(self, endpoint: Endpoint) -> None:
        self.pid = os.getpid()
        self._lock = threading.RLock()
        self._stopping = asyncio.Event()
        self._is_stopped = False
        started: concurrent.futures.Future[None] = concurrent.futures.Future()
        main = self._main(endpoint, started)
        self._thread = threading.Thread(target=asyncio.run, args=[main], daemon=True)
        self._thread.start()
        started.result()

    async def _main(self, endpoint: Endpoint, started: concurrent.futures.Future[None]) -> None:
        self._loop = asyncio.get_running_loop()
        try:
            self.transport = AsyncHttpTransport(endpoint)
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(None)
        await self._stopping.wait()
        await self.transport.close()

    def start(self, call: Callable[[], Awaitable[_T]]) -> concurrent.futures.Future[_T]:
        async def perform() -> _T:
            return await call()

        with self._lock:
            if self._is_stopped or self.pid != os.getpid():
                raise Cancelled("the client has been closed")
            return asyncio.run_coroutine_threadsafe(perform(), self._loop)

    def run(self, call: Callable[[], Awaitable[_T]]) -> _T:
        future = self.start(call)
        try:
            return future.result()
        except concurrent.futures.CancelledError:
            raise Cancelled("the client has been closed") from None
        finally:
            future.cancel()  # after Ctrl-C

    def stop(self) -> None:
        if self.pid != os.getpid():
            return
        with self._lock:
            if not self._is_stopped:
                self._is_stopped = True
                self._loop.call_soon_threadsafe(self._stopping.set)
        if self._thread is not threading.current_thread():
            self._thread.join(5)


class HttpTransport:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._start()

    def _start(self) -> None:
        self._loop = _Loop(self._endpoint)
        self._stop = weakref.finalize(self, self._loop.stop)

    def _running_loop(self) -> _Loop:
        """Starts a new loop in a forked child, such as a DataLoader's worker, which has none."""
        if self._loop.pid != os.getpid() and self._stop.alive:
            self._start()
        return self._loop

    def ready_models(self, options: Options) -> list[str]:
        loop = self._running_loop()
        return loop.run(lambda: loop.transport.ready_models(options))

    def metadata(self, name: str, version: str, options: Options) -> ModelMetadata:
        loop = self._running_loop()
        return loop.run(lambda: loop.transport.metadata(name, version, options))

    def infer(self, request: Request) -> Reply:
        loop = self._running_loop()
        return loop.run(lambda: loop.transport.infer(request))

    def stream(self, request: Request) -> Generator[Reply, None, None]:
        loop = self._running_loop()
        replies = loop.transport.stream(request)
        try:
            while reply := loop.run(lambda: anext(replies, None)):
                yield reply
        finally:
            # Without waiting, since the garbage collector may run this on the loop's own thread.
            with contextlib.suppress(Cancelled):
                loop.start(lambda: _close(replies))

    def duplex(self, options: Options) -> NoReturn:
        raise Unsupported(NO_SESSIONS)

    def close(self) -> None:
        self._stop()


async def _close(replies: AsyncGenerator[Reply, None]) -> None:
    with contextlib.suppress(RuntimeError):  # it is still running, and has been cancelled
        await replies.aclose()
