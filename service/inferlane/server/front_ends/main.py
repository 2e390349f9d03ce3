"""A front end's process: the usual transports, over a scheduler in the process that started it."""

import asyncio
import contextlib
import faulthandler
import functools
import logging
import os
import socket
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Any, NamedTuple, cast

import uvloop

from inferlane.core.allocator import keep_large_blocks
from inferlane.core.errors import printable
from inferlane.core.window import Window
from inferlane.ipc.arena import Arena
from inferlane.ipc.launch import ENVIRONMENT_KEY, STACKS_SIGNAL, Launch, die_with_parent
from inferlane.ipc.messages import Log
from inferlane.server.api.access import Access
from inferlane.server.api.control_plane import ControlPlane
from inferlane.server.api.service import Service
from inferlane.server.front_ends.link import MIN_WINDOW_BYTES, Link
from inferlane.server.front_ends.mirror import Mirror
from inferlane.server.front_ends.remote_calls import RemoteCalls
from inferlane.server.front_ends.snapshots import Snapshot
from inferlane.server.observability import observing
from inferlane.server.pool.buffers import SharedMemory
from inferlane.server.pool.channel import Channel
from inferlane.server.transports.ports import Ports, Transports

# These bound the requests that the scheduler has yet to handle, in all front ends together.
_WINDOW_BYTES = 24 << 20  # above this, streams and large bodies wait in their clients
_MAX_BYTES = 512 << 20  # above this, requests are refused


class Setup(NamedTuple):
    front_ends: int
    ports: Ports
    access: Access | None
    shared_memory_extensions: Sequence[str]
    noted_header_names: Collection[str]  # empty unless requests are observed
    on_demand: bool


class FrontEnd:
    """Its coroutines answer the scheduler's questions, starting with `set_up`."""

    _mirror: Mirror
    _transports: Transports

    def __init__(self, launch: Launch) -> None:
        self.orphaned = asyncio.Event()
        fd = launch.arena_fd
        memory = None if fd is None else SharedMemory(Arena(fd), launch.region)
        self.link = Link(
            socket.socket(fileno=launch.channel_fd),
            memory,
            None,
            Window(_WINDOW_BYTES),
            lambda method, *arguments: getattr(self, method)(*arguments),
            self.orphaned.set,
        )
        self._exits = contextlib.AsyncExitStack()

    async def ping(self) -> None:
        """The answer shows that the event loop turns."""

    async def set_up(self, setup: Setup) -> None:
        may_read = asyncio.Event()
        may_read.set()
        self.link.window = Window(
            max(_WINDOW_BYTES // setup.front_ends, MIN_WINDOW_BYTES),
            lambda: may_read.set() if self.link.window.is_open else may_read.clear(),
        )
        observing.also_note(setup.noted_header_names)
        is_observed = bool(setup.noted_header_names)
        control = cast(ControlPlane, _RemoteControlPlane(self.link))
        calls = RemoteCalls(self.link, _MAX_BYTES // setup.front_ends, are_observed=is_observed)
        self._mirror = Mirror(self.link, calls, control, on_demand=setup.on_demand)
        extensions = setup.shared_memory_extensions
        service = Service(
            self._mirror, control, None, extensions, setup.access, is_observed, may_read
        )
        self._transports = Transports(service, setup.ports)

    async def update(self, snapshot: Snapshot) -> None:
        self._mirror.update(snapshot)

    async def listen(self) -> None:
        await self._exits.enter_async_context(self._transports.listen())

    async def drain(self, grace: float) -> None:
        await self._transports.drain(grace)

    async def close(self) -> None:
        await self._exits.aclose()


class _RemoteControlPlane:
    def __init__(self, link: Link) -> None:
        self._link = link

    def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
        return functools.partial(self._link.ask, method)


class _LogRelay(logging.Handler):
    """The scheduler writes the one log, by its settings of the moment."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        self._channel.send_from_finalizer(Log("", record.levelno, printable(self.format(record))))


def run() -> None:
    launch = Launch.load(os.environ.pop(ENVIRONMENT_KEY))
    os.close(launch.fork_fd)
    die_with_parent(launch.lifeline_fd)
    faulthandler.enable()
    faulthandler.register(STACKS_SIGNAL)
    keep_large_blocks()
    uvloop.run(_serve(launch))


async def _serve(launch: Launch) -> None:
    front_end = FrontEnd(launch)
    logging.basicConfig(format="%(message)s", handlers=[_LogRelay(front_end.link.channel)])
    logging.getLogger("inferlane").setLevel(logging.INFO)
    logging.captureWarnings(True)
    await front_end.orphaned.wait()
    os._exit(1)  # no request can be answered any more
