"""Lets one coroutine drive a model's hooks, whether they are plain or async.

A plain model's hooks run on its lane's thread with no event loop running, since they may start
one. The coroutine then never suspends. An async model's requests overlap on a lasting loop.
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from inspect import isawaitable
from typing import Any

from inferlane.worker.runtimes.coroutines import LoopThread

_MAX_WAITING_THREADS = 4096


class HookRunner:
    def __init__(self, name: str, *, overlap: bool) -> None:
        self.overlap = overlap
        self.loop = LoopThread(f"{name} loop")
        # A pool of its own, because the model's plain hooks need the loop's few threads.
        self._waiters = ThreadPoolExecutor(_MAX_WAITING_THREADS)

    def run(
        self, work: Coroutine[Any, Any, None], on_error: Callable[[BaseException], None]
    ) -> None:
        if self.overlap:
            self.loop.start(work, on_error)
            return
        try:
            work.send(None)
        except StopIteration:
            pass
        except BaseException as error:
            on_error(error)
        else:
            raise AssertionError("work on a lane's thread may await nothing but `HookRunner`")

    async def result(self, value: Any) -> Any:
        """What a hook returned, awaited if the hook is async."""
        if not isawaitable(value):
            return value
        return await value if self.overlap else self.loop.finish(value)

    def finished(self, value: Any) -> Any:
        """Like `result`, but it blocks. For hooks that run outside a request."""
        return self.loop.finish(value) if isawaitable(value) else value

    def in_thread(self, call: Callable[[], Any]) -> Awaitable[Any]:
        return asyncio.get_running_loop().run_in_executor(self._waiters, call)

    async def each(self, items: Any) -> AsyncGenerator[Any, None]:
        if not hasattr(items, "__anext__"):
            for item in items:
                yield item
            return
        end = object()
        while (item := await self.result(anext(items, end))) is not end:
            yield item

    async def close(self, items: Any) -> None:
        if close := getattr(items, "aclose", None) or getattr(items, "close", None):
            await self.result(close())
