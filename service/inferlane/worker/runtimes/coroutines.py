"""The long-lived event loop on which a model's async hooks run."""

import asyncio
import contextlib
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any


class LoopThread:
    def __init__(self, name: str) -> None:
        self._loop = asyncio.new_event_loop()
        self._running: set[Future[Any]] = set()  # the loop holds its tasks only weakly
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def start(self, work: Awaitable[Any], on_error: Callable[[BaseException], None]) -> Future[Any]:
        """Begin the work in the caller's context. The future's result is None if it raised."""

        async def guarded() -> Any:
            try:
                return await work
            except BaseException as error:  # SystemExit would otherwise stop the loop
                on_error(error)
                return None

        future = asyncio.run_coroutine_threadsafe(guarded(), self._loop)
        self._running.add(future)
        future.add_done_callback(self._running.discard)
        return future

    def finish(self, work: Awaitable[Any]) -> Any:
        """Run the work to its end, and return or raise as it does."""
        errors: list[BaseException] = []
        result = self.start(work, errors.append).result()
        if errors:
            raise errors.pop()
        return result

    def _run(self) -> None:
        asyncio.set_event_loop(self._loop)
        # A task of the model's own can stop the loop, after which every request would hang.
        while True:
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                self._loop.run_forever()
