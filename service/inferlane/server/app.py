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

import uvloop

from inferlane.core.allocator import keep_large_blocks
from inferlane.core.errors import StartupError
from inferlane.server.api.access import Access
from inferlane.server.api.control_plane import ControlPlane
from inferlane.server.api.cuda_memory import CudaMemory
from inferlane.server.api.interception import intercepted
from inferlane.server.api.service import Service
from inferlane.server.api.shared_memory import Regions
from inferlane.server.front_ends.group import FrontEnds
from inferlane.server.observability.log_settings import LogSettings
from inferlane.server.observability.metrics.gpus import GpuMetrics
from inferlane.server.observability.observing import Observer
from inferlane.server.pool.launch.process import Launcher
from inferlane.server.repository.discovery.source import LoadOptions
from inferlane.server.repository.repository import Control, Repository
from inferlane.server.transports import unix_sockets
from inferlane.server.transports.address import Address, Port
from inferlane.server.transports.listener import listen
from inferlane.server.transports.metrics import MetricsEndpoint
from inferlane.server.transports.ports import Ports, Transports

_log = logging.getLogger("inferlane")


@dataclass(frozen=True)
class Settings:
    control: Control
    load: LoadOptions
    ports: Ports
    front_ends: int
    metrics: Port | None
    metrics_required: bool  # otherwise a metrics port that is in use is only a warning
    logs: LogSettings
    exit_on_error: bool
    allow_client_shm: bool
    cpu_metrics: bool
    gpu_metrics_interval: float | None  # None turns them off
    access: Access | None
    observer: Observer | None
    drain_delay: float
    exit_timeout: float
    launcher: Launcher = field(default_factory=Launcher)


class Server:
    """`async with` listens and later stops; `load` makes it ready."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.repository = Repository(settings.control, settings.launcher, settings.load)
        settings.logs.watch(self.repository.broker.set_verbose)
        cuda = CudaMemory(settings.load.hardware.gpus, self.repository.new_worker)
        regions = Regions(settings.allow_client_shm, cuda)
        self._transports = _transports(settings, self.repository, regions)
        self.metrics: Address | None = None
        self.grpc: Address | None = None
        self.http: Address | None = None
        self._exits = contextlib.AsyncExitStack()
        self._deadline = 0.0

    async def __aenter__(self) -> "Server":
        # Before the models load, so that a port in use is found at once and probes are answered.
        settings = self.settings
        async with contextlib.AsyncExitStack() as exits:
            ports = {
                "HTTP": settings.ports.http,
                "metrics": settings.metrics,
                "gRPC": settings.ports.grpc,
            }
            paths = {kind: port.address.path for kind, port in ports.items() if port}
            unix_sockets.claim(paths, exits)
            if settings.observer and (exporter := settings.observer.exporter):
                exits.push_async_callback(lambda: exporter.close(max(self._time_left(), 0.1)))
            self.http, self.grpc = await exits.enter_async_context(self._transports.listen())
            for kind, address in (("HTTP", self.http), ("gRPC", self.grpc)):
                if address:
                    _log.info("listening for %s on %s", kind, address)
            if settings.metrics:
                interval = settings.gpu_metrics_interval
                gpus = None if interval is None else exits.enter_context(GpuMetrics(interval))
                endpoint = MetricsEndpoint(
                    self.repository,
                    settings.logs,
                    settings.access,
                    cpu_metrics=settings.cpu_metrics,
                    gpus=gpus,
                )
                listener = listen("metrics", settings.metrics, endpoint.scrape)
                try:
                    self.metrics = await exits.enter_async_context(listener)
                    _log.info("listening for metrics on %s", self.metrics)
                except StartupError as error:
                    if settings.metrics_required:
                        raise
                    _log.warning("serving without metrics: %s", error)
            exits.push_async_callback(lambda: self.repository.close(max(self._time_left(), 0.5)))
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
        """Serve on, while not ready, until balancers have had the time to notice."""
        if self.settings.drain_delay and self.repository.started:
            _log.info("not ready, and serving for %g s more", self.settings.drain_delay)
            await asyncio.sleep(self.settings.drain_delay)

    async def _drain(self) -> None:
        reserve = min(self.settings.exit_timeout / 4, 2.0)  # for `finalize`
        await self._transports.drain(max(self._time_left() - reserve, 0))

    def _time_left(self) -> float:
        return self._deadline - time.monotonic()


def _transports(
    settings: Settings, repository: Repository, regions: Regions
) -> Transports | FrontEnds:
    """A lone front end runs in this process, so that its requests make no further hop."""
    control = ControlPlane(repository, regions, settings.logs)
    ports, access, observer = settings.ports, settings.access, settings.observer
    if settings.front_ends > 1:
        return FrontEnds(settings.front_ends, ports, repository, control, regions, access, observer)
    catalog = intercepted(repository, observer.intercept) if observer else repository
    service = Service(catalog, control, regions, regions.extensions, access, bool(observer))
    return Transports(service, ports)


def run(settings: Settings, on_ready: Callable[[Server], Awaitable[None]]) -> None:
    """Serve until SIGINT or SIGTERM. Raises StartupError."""
    keep_large_blocks()
    _allow_more_descriptors()
    _yield_on_wakeup()
    uvloop.run(_serve(settings, on_ready))


async def _serve(settings: Settings, on_ready: Callable[[Server], Awaitable[None]]) -> None:
    loop = asyncio.get_running_loop()
    signalled: asyncio.Future[None] = loop.create_future()
    server = Server(settings)

    async def stay_up() -> None:
        await server.load()
        # What exists now lives as long as the process, so the collector need not scan it.
        gc.freeze()
        await on_ready(server)
        await loop.create_future()

    def on_signal(number: int) -> None:
        if signalled.done():
            # Exit explicitly, since PID 1 in a container ignores a signal's default action.
            os._exit(128 + number)  # the workers die with this process
        server.repository.begin_leaving()
        _log.info("stopping; accepted requests finish first, unless a second signal comes")
        signalled.set_result(None)

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, on_signal, number)
    async with server:
        serving = asyncio.create_task(stay_up())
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
