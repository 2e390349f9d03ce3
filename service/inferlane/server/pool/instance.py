"""One instance of a model: a lane in a worker, and the steps that load and unload it."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import AsyncIterator, Callable, Collection
from typing import Any, NamedTuple

from inferlane.core.errors import Code, InferenceError, LoadError
from inferlane.core.spec import InstanceSpec, ModelSpec, Timeouts
from inferlane.ipc import messages as m
from inferlane.server.model_log import log_for_model
from inferlane.server.pool.connection import WorkerConnection
from inferlane.server.pool.interfaces import Listener
from inferlane.server.pool.worker import Worker

_lane_ids = itertools.count(1)

_EXPORTS_SECONDS = 30
_LOAD_TIMEOUT = "--load-timeout-secs or inferlane.load_timeout_secs"
_FINALIZE_TIMEOUT = "--finalize-timeout-secs or inferlane.finalize_timeout_secs"


class Threads(NamedTuple):
    share: int
    set_by_user: bool


class Instance:
    """Implements `Lane`. It is loaded by `open`, `complete`, `initialize` and `mark_up`.

    Each step raises LoadError, at the latest when its deadline passes, and may be cancelled.
    """

    def __init__(
        self,
        spec: ModelSpec,
        placement: InstanceSpec,
        worker: Worker,
        threads: Threads,
        timeouts: Timeouts,
    ) -> None:
        self.spec = spec
        self.model = spec.name
        self.placement = placement
        self.worker = worker
        self.lane_id = 0
        self.listener: Listener | None = None  # the owner's, except during the warm-up
        self.is_up = False
        self.went_down = asyncio.Event()
        self.broken: str | None = None  # why requests should not wait for it
        self.is_loading = True
        self.load_seconds = 0.0
        self.has_probe = False
        self.input_gpu: int | None = None  # where it takes device tensors, if it does
        self.has_finished_a_batch = False  # since it last came up
        self.lost_among_others = False  # its worker died while several models loaded there
        self._threads = threads
        self._timeouts = timeouts
        self._owner: Listener | None = None
        self._on_change: Callable[[], None] = lambda: None
        self._connection: WorkerConnection | None = None
        self._opened_at = 0.0
        # We have stopped waiting for what it is doing, at a deadline or by a cancel. It may never
        # return from that, so nothing more is waited for.
        self._is_hung = False

    @property
    def connection(self) -> WorkerConnection:
        if self._connection is None:
            raise LoadError(f"the worker of '{self.placement.name}' ended while the model loaded")
        return self._connection

    @property
    def is_open(self) -> bool:
        return self._connection is not None

    @property
    def is_warming_up(self) -> bool:
        return self.listener not in (None, self._owner)

    def attach(self, owner: Listener, on_change: Callable[[], None]) -> None:
        """`on_change` is called whenever `is_up` or `broken` changes."""
        self._owner, self._on_change = owner, on_change

    async def open(self) -> None:
        """Have a worker read the model's file."""
        spec, placement = self.spec, self.placement
        self._connection, self.lane_id = self.worker.connect(), next(_lane_ids)
        self._connection.lanes[self.lane_id] = self
        self._opened_at, self._is_hung = time.monotonic(), False
        fields = {
            "model": spec.name,
            "version": spec.version,
            "backend": spec.backend,
            "folder": str(spec.folder),
            "file": str(spec.file),
            "name": placement.name,
            "kind": placement.kind,
            "device_id": placement.device_id,
            "threads": self._threads.share,
            "user_set_threads": self._threads.set_by_user,
            "merge_requests": spec.merge_requests or spec.pads,
            "isolate_failures": spec.isolate_failures,
            "stuck_timeout": spec.stuck_timeout,
            "is_first": placement == spec.instances[0],
            "runs_backend_script": spec.runs_backend_script,
            "default_max_batch_size": spec.default_max_batch_size,
        }
        await self._load_step("reading the model's file", m.Open, fields)

    async def complete(self) -> str:
        """The config as JSON, with what the model's file adds to it."""
        return str(await self._load_step("auto-complete", m.Complete, self.spec.config_json))

    async def initialize(self, spec: ModelSpec) -> None:
        """`spec` is that of the completed config."""
        self.spec = spec
        if spec.takes_device_tensors(self.placement):
            self.input_gpu = self.placement.device_id
        fields = (spec.config_json, spec.padding[:] if spec.padding else None)
        self.has_probe = await self._load_step("initialize", m.Initialize, *fields)

    def warming_up(self, listener: Listener) -> contextlib.AbstractAsyncContextManager[None]:
        self.listener = listener
        return self.deadline("the warm-up", self._timeouts.load, _LOAD_TIMEOUT)

    def mark_up(self) -> None:
        _ = self.connection  # raises if the worker has died since the last step
        self.listener = self._owner
        self.is_up, self.broken = True, None
        self.is_loading = self.has_finished_a_batch = False
        self.load_seconds = time.monotonic() - self._opened_at
        self.went_down.clear()
        self._on_change()

    def mark_broken(self, why: str) -> None:
        self.is_up, self.broken = False, why
        self._on_change()

    async def close(self) -> None:
        """Finalize the model, and end its worker if no other instance is in it."""
        if (connection := self._connection) is None:
            return
        if not self._is_hung:
            await self._finalize()
        if self._is_hung:  # a lane in a shared worker must still let the others load
            connection.channel.send(m.Finalize(0, self.lane_id))
        connection.lanes.pop(self.lane_id, None)
        self._disconnect(InferenceError(Code.UNAVAILABLE, f"'{self.model}' was unloaded"))
        if not connection.lanes:
            await connection.close(at_once=self._is_hung)

    async def kill_stuck_worker(self, cause: str) -> None:
        connection = self.connection
        await self._report_hang()
        connection.kill(cause)

    @contextlib.asynccontextmanager
    async def deadline(self, step: str, seconds: float, setting: str) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self.limit(seconds)):
                yield
        except asyncio.CancelledError:
            self._is_hung = True
            raise
        except TimeoutError:
            await self._report_hang()
            raise LoadError(f"{step} did not finish in {seconds:g} s ({setting})") from None

    def limit(self, seconds: float) -> float | None:
        """None if there is no limit: it is set to 0, or the model may be at a debugger's prompt."""
        return None if self.worker.launcher.has_terminal else seconds or None

    def handle(self, message: m.FromLane) -> None:
        if type(message) is m.Done:
            self.has_finished_a_batch = True
        assert self.listener
        self.listener.handle(message)

    def on_worker_exit(self, cause: str, loading: Collection[str]) -> None:
        was_up, self.is_up = self.is_up, False
        self.lost_among_others = self.is_loading and len(loading) > 1
        name = self.placement.name
        code = Code.DEADLINE_EXCEEDED if self._is_hung else Code.INTERNAL
        message = f"Stub process '{name}' is not healthy: its worker {cause}"
        if was_up and not self.worker.retired:
            self.log(logging.ERROR, f"the worker of '{name}' {cause}")
            self.went_down.set()
        self._disconnect(InferenceError(code, message))
        self._on_change()

    def log(self, level: int, text: str) -> None:
        log_for_model(self.model, level, text)

    async def _load_step(self, step: str, kind: Callable[..., m.Message], *fields: object) -> Any:
        async with self.deadline(step, self._timeouts.load, _LOAD_TIMEOUT):
            return await self.connection.ask(kind, self.lane_id, *fields)

    async def _finalize(self) -> None:
        connection, seconds = self.connection, self._timeouts.finalize
        try:
            if self.listener:  # `execute` may still be running a request that was cancelled
                async with self.deadline("the last batch", seconds, _FINALIZE_TIMEOUT):
                    await self.listener.finish_batches()
            if connection.payloads.has_exports:  # they would be lost with the worker
                self.log(logging.INFO, "waiting for other models to read its worker's tensors")
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_EXPORTS_SECONDS):
                        await connection.payloads.exports_released()
            async with self.deadline("it", seconds, _FINALIZE_TIMEOUT):
                await connection.ask(m.Finalize, self.lane_id)
        except LoadError as error:
            self.log(logging.ERROR, f"finalize failed: {error}")

    async def _report_hang(self) -> None:
        self._is_hung = True
        self.log(logging.ERROR, f"'{self.placement.name}' is stuck; its worker's stacks follow")
        await self.connection.log_stacks()

    def _disconnect(self, error: InferenceError) -> None:
        listener, self.listener, self._connection = self.listener, None, None
        if listener:
            listener.on_lost(error)
