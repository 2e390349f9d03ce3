"""One front end's process as the scheduler sees it, from its start to its death."""

import asyncio
import contextlib
import logging
import sys
from collections.abc import Awaitable, Callable
from typing import Any

from inferlane.core.errors import InferenceError, StartupError
from inferlane.core.window import Window
from inferlane.ipc.launch import STACKS_SIGNAL
from inferlane.ipc.messages import Log
from inferlane.server.api.shared_memory import Regions
from inferlane.server.front_ends.holds import Holds
from inferlane.server.front_ends.link import Link
from inferlane.server.front_ends.main import Setup
from inferlane.server.front_ends.session import Session
from inferlane.server.front_ends.snapshots import Publisher
from inferlane.server.observability.observing import Observer
from inferlane.server.pool.launch.process import Launcher, Process
from inferlane.server.repository.repository import Repository

_LAUNCHER = Launcher((sys.executable, "-u", "-P", "-m", "inferlane.server.front_ends"))
_WINDOW_BYTES = 16 << 20  # of responses that the front end has yet to take
_START_SECONDS = 120
_HUNG_SECONDS = 10

_log = logging.getLogger("inferlane")


class Child:
    """Its region of the arena outlives it for as long as a worker may read a request's input."""

    def __init__(
        self,
        name: str,
        repository: Repository,
        regions: Regions,
        observer: Observer | None,
        answer: Callable[..., Awaitable[object]],
        holds: Holds,
    ) -> None:
        def route(method: str, *arguments: Any) -> Awaitable[object]:
            own = {"hold": holds.hold, "release": holds.release}.get(method)
            return own(*arguments) if callable(own) else answer(method, *arguments)

        self._holds = holds
        self.name = name
        self.cause = ""  # of its death
        self.is_listening = False
        self.updated: asyncio.Future[bytes] | None = None  # done once it has the last snapshot
        memory = repository.memory
        region = memory.new_region() if memory else None
        self._process = Process(
            _LAUNCHER,
            name,
            arena_fd=memory.arena.fd if memory else None,
            region=region.number if region else 0,
            exporters_fd=None,
            on_exit=self._on_exit,
        )
        self._process.fork_socket.close()
        window = Window(_WINDOW_BYTES, lambda: self.session.update_pauses())
        self.link = Link(self._process.channel, memory, region, window, route, self._process.kill)
        self.link.handlers[Log] = lambda message: _log.log(message.level, "%s", message.text)
        self._publisher = Publisher(repository)
        self.session: Session = Session(self.link, self._publisher, regions, observer)

    async def start(self, setup: Setup) -> None:
        """Raises StartupError."""
        try:
            async with asyncio.timeout(_START_SECONDS):
                await self.link.ask("set_up", setup)
                self._send_snapshot()
                await self.link.ask("listen")
        except TimeoutError:
            raise StartupError(f"{self.name} did not start in {_START_SECONDS} s") from None
        except InferenceError as error:
            raise StartupError(f"{self.name} did not start: {self.cause or error}") from None
        self.is_listening = True

    def update(self) -> None:
        if self.updated:  # or else `start` is yet to send the first
            self._send_snapshot()

    async def watch(self) -> None:
        """Returns when it is dead, and kills it if it hangs.

        It counts ticks and reads no clock, so that a pause of the whole machine is no hang.
        """
        answered, silent_ticks = self.link.tell("ping"), 0
        while not await self._exits_within(1):
            silent_ticks += 1
            if answered.done():
                answered, silent_ticks = self.link.tell("ping"), 0
            elif silent_ticks >= _HUNG_SECONDS:
                self.cause = f"was killed, since it gave no answer for {_HUNG_SECONDS} s"
                self._process.send_signal(STACKS_SIGNAL)
                await self._exits_within(0.2)
                await self.kill()

    async def kill(self) -> None:
        self._process.kill()
        await self._process.exited.wait()

    async def _exits_within(self, seconds: float) -> bool:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._process.exited.wait(), seconds)
        return self._process.exited.is_set()

    def _send_snapshot(self) -> None:
        snapshot, replaced = self._publisher.snapshot()
        self.updated = self.link.tell("update", snapshot)
        self.updated.add_done_callback(lambda _: self._publisher.forget(replaced))

    def _on_exit(self, cause: str) -> None:
        self.cause = self.cause or cause
        self.is_listening = False
        self.session.close()
        self.link.close()
        self._holds.close()
