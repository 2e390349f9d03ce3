"""Wires the server together, and orders its start and stop."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import uvloop

from inferlane.core.allocator import keep_large_blocks
from inferlane.core.errors import StartupError
from inferlane.grpc_api.server import GrpcServer
from inferlane.http_api.server import HttpServer
from inferlane.pool.gpus import count_gpus
from inferlane.pool.process import Launcher
from inferlane.repository.defaults import Hardware
from inferlane.repository.discovery import find_models
from inferlane.repository.loader import LoadOptions
from inferlane.repository.repository import Repository

_log = logging.getLogger("inferlane")


class Address(NamedTuple):
    host: str
    port: int  # 0 picks a free one

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Settings:
    repositories: tuple[Path, ...]
    grpc: Address | None
    http: Address | None
    model_name: str | None = None
    exit_on_error: bool = True
    strict_readiness: bool = True
    strict_outputs: bool = False
    auto_complete: bool = True
    cpu_fallback: bool = False
    exit_timeout: float = 30.0
    stream_stall_timeout: float = 60.0
    launcher: Launcher = field(default_factory=Launcher)
    count_gpus: Callable[[], int] = count_gpus


class Server:
    """`async with` listens and later stops; `load` makes it ready."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        hardware = Hardware(settings.count_gpus(), settings.cpu_fallback)
        self.repository = Repository(
            find_models(settings.repositories, settings.model_name),
            settings.launcher,
            LoadOptions(
                hardware, settings.strict_outputs, settings.auto_complete, bool(settings.model_name)
            ),
            strict_readiness=settings.strict_readiness,
        )
        self.grpc: Address | None = None
        self.http: Address | None = None
        self._exits = contextlib.AsyncExitStack()
        self._deadline = 0.0

    async def __aenter__(self) -> "Server":
        # Before the models load, so that a port in use is found at once and probes are answered.
        settings = self._settings
        async with contextlib.AsyncExitStack() as exits:
            if settings.http:
                http = HttpServer(self.repository)
                exits.push_async_callback(http.stop)
                self.http = settings.http._replace(port=await http.start(*settings.http))
                _log.info("listening for HTTP on %s", self.http)
            exits.push_async_callback(lambda: self.repository.close(max(self._time_left(), 0.5)))
            if settings.grpc:
                grpc = GrpcServer(self.repository, settings.stream_stall_timeout)
                self.grpc = settings.grpc._replace(port=await grpc.start(*settings.grpc))
                # The last of the time is kept for `finalize`.
                reserve = min(settings.exit_timeout / 4, 2.0)
                exits.push_async_callback(lambda: grpc.stop(max(self._time_left() - reserve, 0)))
                _log.info("listening for gRPC on %s", self.grpc)
            self._exits = exits.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._deadline = time.monotonic() + self._settings.exit_timeout * 0.95
        self.repository.begin_closing()
        await self._exits.aclose()

    async def load(self) -> None:
        failed = await self.repository.load_all()
        if failed and self._settings.exit_on_error:
            raise StartupError(
                f"failed to load {', '.join(failed)}; the log above says why. "
                "With --exit-on-error=false the other models are served"
            )

    def _time_left(self) -> float:
        return self._deadline - time.monotonic()


def run(settings: Settings, on_ready: Callable[[Server], Awaitable[None]]) -> None:
    """Serve until SIGINT or SIGTERM. Raises StartupError."""
    keep_large_blocks()
    _allow_more_descriptors()
    _yield_on_wakeup()
    uvloop.run(_serve(settings, on_ready))


async def _serve(settings: Settings, on_ready: Callable[[Server], Awaitable[None]]) -> None:
    loop = asyncio.get_running_loop()
    signalled: asyncio.Future[None] = loop.create_future()

    async def stay_up(server: Server) -> None:
        await server.load()
        # What exists now lives as long as the process, so the collector need not scan it.
        gc.freeze()
        await on_ready(server)
        await loop.create_future()

    def on_signal(number: int) -> None:
        if signalled.done():
            # Not by the signal's default action, which a container's first process is spared.
            os._exit(128 + number)  # the workers die with this process
        _log.info("stopping; accepted requests finish first, unless a second signal comes")
        signalled.set_result(None)

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, on_signal, number)
    async with Server(settings) as server:
        serving = asyncio.create_task(stay_up(server))
        signalled.add_done_callback(lambda _: serving.cancel())
        with contextlib.suppress(asyncio.CancelledError):
            await serving


def _allow_more_descriptors() -> None:
    """Each worker and each connection takes some, and the usual soft limit is 1024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 1 << 16 if hard == resource.RLIM_INFINITY else min(hard, 1 << 16)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _yield_on_wakeup() -> None:
    """Have the threads and workers started from here on wait for a core instead of seizing one.

    Every request wakes several of them, and by default each preempts the event loop that woke
    it. SCHED_BATCH keeps their share of the CPU. A policy that the operator chose is left alone.
    """
    with contextlib.suppress(AttributeError, OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
