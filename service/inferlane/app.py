"""Wires the server together, and orders its start and stop."""

import asyncio
import contextlib
import gc
import logging
import os
import re
import resource
import signal
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field

import uvloop

from inferlane.api import unix_sockets
from inferlane.api.access import Access
from inferlane.api.address import Address
from inferlane.api.intake import Intake
from inferlane.api.log_settings import LogSettings
from inferlane.api.observing import Observer
from inferlane.api.service import Service
from inferlane.api.shared_memory import Regions
from inferlane.api.tls import Tls
from inferlane.core.allocator import keep_large_blocks
from inferlane.core.errors import StartupError
from inferlane.grpc_api.server import GrpcServer
from inferlane.http_api.bodies import Bodies
from inferlane.http_api.server import HttpServer
from inferlane.metrics.server import MetricsServer
from inferlane.pool.gpus import count_gpus
from inferlane.pool.process import Launcher
from inferlane.repository.defaults import Hardware
from inferlane.repository.repository import Control, Repository
from inferlane.repository.source import LoadOptions
from inferlane.scheduling.cache import DEFAULT_CACHE_BYTES

_log = logging.getLogger("inferlane")


@dataclass(frozen=True)
class Settings:
    control: Control
    grpc: Address | None
    http: Address | None
    metrics: Address | None = None
    metrics_required: bool = False  # so that a second server needs only the ports that it uses
    logs: LogSettings = field(default_factory=LogSettings)
    exit_on_error: bool = True
    strict_outputs: bool = False
    auto_complete: bool = True
    cpu_fallback: bool = False
    config_name: str = ""
    hosted_parameters: tuple[tuple[str, str], ...] = ()
    cache_bytes: int = DEFAULT_CACHE_BYTES
    allow_client_shm: bool = False
    cpu_metrics: bool = True
    grpc_forward: re.Pattern[str] | None = None
    http_forward: re.Pattern[str] | None = None
    http_max_input_bytes: int | None = None
    access: Access | None = None
    grpc_tls: Tls | None = None
    http_tls: Tls | None = None  # also of the metrics port
    grpc_options: Mapping[str, int] = field(default_factory=dict)
    observer: Observer | None = None
    drain_delay: float = 0.0
    exit_timeout: float = 30.0
    stream_stall_timeout: float = 60.0
    launcher: Launcher = field(default_factory=Launcher)
    count_gpus: Callable[[], int] = count_gpus


class Server:
    """`async with` listens and later stops; `load` makes it ready."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        options = LoadOptions(
            Hardware(settings.count_gpus(), settings.cpu_fallback),
            settings.strict_outputs,
            settings.auto_complete,
            bool(settings.control.lone_name),
            settings.config_name,
            settings.cache_bytes,
            settings.stream_stall_timeout,
            settings.hosted_parameters,
        )
        self.repository = Repository(settings.control, settings.launcher, options)
        settings.logs.watch(self.repository.pool.facilities.verbose.set)
        regions = Regions(settings.allow_client_shm)
        self._service = Service(
            self.repository, regions, settings.logs, settings.access, settings.observer
        )
        self._drains: list[Callable[[float], Awaitable[None]]] = []
        self.metrics: Address | None = None
        self.grpc: Address | None = None
        self.http: Address | None = None
        self._exits = contextlib.AsyncExitStack()
        self._deadline = 0.0

    async def __aenter__(self) -> "Server":
        # Before the models load, so that a port in use is found at once and probes are answered.
        settings = self.settings
        async with contextlib.AsyncExitStack() as exits:
            stall = settings.stream_stall_timeout
            ports = {"HTTP": settings.http, "metrics": settings.metrics, "gRPC": settings.grpc}
            unix_sockets.claim({kind: each.path for kind, each in ports.items() if each}, exits)
            if settings.observer and (exporter := settings.observer.exporter):
                exits.push_async_callback(lambda: exporter.close(max(self._time_left(), 0.1)))
            if settings.http:
                bodies = Bodies(settings.http_max_input_bytes, stall, Intake())
                http = HttpServer(self._service, settings.http_forward, bodies, settings.http_tls)
                exits.push_async_callback(http.stop)
                self.http = await _listen("HTTP", http.start, settings.http)
                self._drains.append(http.drain)
            if settings.metrics:
                metrics = MetricsServer(
                    self.repository,
                    settings.access,
                    settings.http_tls,
                    stall,
                    cpu_metrics=settings.cpu_metrics,
                )
                exits.push_async_callback(metrics.stop)
                try:
                    self.metrics = await _listen("metrics", metrics.start, settings.metrics)
                except StartupError as error:
                    if settings.metrics_required:
                        raise
                    _log.warning("serving without metrics: %s", error)
            exits.push_async_callback(lambda: self.repository.close(max(self._time_left(), 0.5)))
            if settings.grpc:
                grpc = GrpcServer(
                    self._service,
                    settings.grpc_forward,
                    stall,
                    settings.grpc_tls,
                    settings.grpc_options,
                )
                self.grpc = await _listen("gRPC", grpc.start, settings.grpc)
                self._drains.append(grpc.stop)
            exits.push_async_callback(self._drain)
            self._exits = exits.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._deadline = time.monotonic() + self.settings.exit_timeout * 0.95
        self.repository.begin_closing()
        await self._exits.aclose()

    async def load(self) -> None:
        failed = await self.repository.load_initial()
        if failed and self.settings.exit_on_error:
            raise StartupError(
                f"failed to load {', '.join(failed)}; the log above says why. "
                "With --exit-on-error=false the other models are served"
            )

    async def linger(self) -> None:
        """Report not ready, and serve on until balancers have had the time to notice."""
        if self.settings.drain_delay and self.repository.started:
            self.repository.begin_leaving()
            _log.info("not ready, and serving for %g s more", self.settings.drain_delay)
            await asyncio.sleep(self.settings.drain_delay)

    async def _drain(self) -> None:
        reserve = min(self.settings.exit_timeout / 4, 2.0)  # for `finalize`
        await asyncio.gather(
            *(drain(max(self._time_left() - reserve, 0)) for drain in self._drains)
        )

    def _time_left(self) -> float:
        return self._deadline - time.monotonic()


async def _listen(
    kind: str, start: Callable[[str, int], Awaitable[int]], address: Address
) -> Address:
    address = address._replace(port=await start(*address))
    _log.info("listening for %s on %s", kind, address)
    return address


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
        await server.linger()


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
