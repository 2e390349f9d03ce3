"""The front end's side of a lane: its batches in flight, and keeping it alive."""

import asyncio
import itertools
import logging
import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from inferlane.core.errors import Code, InferenceError, LoadError
from inferlane.core.redaction import redacted
from inferlane.core.spec import InstanceSpec, ModelSpec
from inferlane.core.statistics import Statistics
from inferlane.ipc import messages as m
from inferlane.pool.job import Batch, Job
from inferlane.pool.link import Link
from inferlane.pool.output import log_for_model
from inferlane.pool.warmup import Warmup, warm_up
from inferlane.pool.watchdog import Watchdog
from inferlane.pool.worker import Worker

_ids = itertools.count(1)

_PROBE_SECONDS = 5.0
_BUSY_PROBE_SECONDS = 0.04
_STABLE_SECONDS = 30.0
_MAX_RESTART_DELAY = 30.0
_MAX_GUESSED_PARENTS = 64


def restart_delay(failures: int) -> float:
    """No wait after one failure; then longer and longer."""
    return 0.0 if failures <= 1 else min(0.1 * 2.0 ** min(failures - 2, 16), _MAX_RESTART_DELAY)


class LaneOwner(Protocol):
    statistics: Statistics

    def on_done(self, batch: Batch, done: m.Done) -> None:
        """The lane has room again."""

    def on_lane_changed(self) -> None:
        """A lane has come up, gone down or failed to restart."""


class Threads(NamedTuple):
    share: int
    set_by_user: bool


class Lane:
    def __init__(
        self, spec: ModelSpec, instance: InstanceSpec, worker: Worker, threads: Threads
    ) -> None:
        self.spec = spec
        self.instance = instance
        self.worker = worker
        self.owner: LaneOwner | None = None  # from the time that it can be started
        self.warmups: Sequence[Warmup] = ()
        # It takes a second batch while it runs one, to upload the one during the other.
        self.overlaps = spec.has_streams(instance)
        self.warming = False
        self.up = False
        self.broken: str | None = None  # why waiting for it is no use
        self.lost_among_others = False  # its worker ended while several models loaded there
        self.has_probe = False
        self.batches: deque[Batch] = deque()  # sent, and not yet done
        self.jobs: set[Job] = set()  # sent, and not yet answered in full
        self.batches_done = self.jobs_sent = 0
        self._watchdog = Watchdog(self)
        self._is_stuck = False
        self._was_ready = True
        self._probe_began = 0.0
        self._threads = threads
        self._id = 0
        self._link: Link | None = None
        self._failures = 0
        self._up_since = 0.0
        self._restart: asyncio.Task[None] | None = None
        self._probe: asyncio.Task[bool] | None = None

    @property
    def loading(self) -> bool:
        return not self.up and self._restart is None

    @property
    def is_open(self) -> bool:
        return self._link is not None

    async def open(self) -> None:
        """Have a worker read the model's file. Like the next three, it raises LoadError."""
        spec, instance = self.spec, self.instance
        link = self._link = self.worker.connect()
        lane_id = self._id = next(_ids)
        link.lanes[lane_id] = self
        fields = {
            "model": spec.name,
            "version": spec.version,
            "backend": spec.backend,
            "folder": str(spec.folder),
            "file": str(spec.file),
            "name": instance.name,
            "kind": instance.kind,
            "device_id": instance.device_id,
            "threads": self._threads.share,
            "user_set_threads": self._threads.set_by_user,
            "merge_requests": spec.merge_requests,
            "isolate_failures": spec.isolate_failures,
        }
        await link.ask(lambda question: m.Open(question, lane_id, fields))

    async def complete(self) -> str:
        """The config as JSON, with what the model's file adds to it."""
        config = self.spec.config_json
        return str(await self._connected().ask(lambda q: m.Complete(q, self._id, config)))

    async def initialize(self) -> None:
        config = self.spec.config_json
        self.has_probe = await self._connected().ask(lambda q: m.Initialize(q, self._id, config))

    async def start(self) -> None:
        """Warm the model up, and begin to serve."""
        self.warming = True
        try:
            await warm_up(self, self.warmups)
        finally:
            self.warming = False
        self._connected()
        self.up, self.broken, self._up_since = True, None, time.monotonic()

    async def stop(self) -> None:
        """Finalize the model, and end its worker if no other lane is in it."""
        self.up = False
        if restart := self._restart:
            restart.cancel()
            await asyncio.wait([restart])
            if self._link and not self.worker.shared:  # it may be deep in `initialize`
                self._link.process.kill()
        self.broken = "was unloaded"
        self._announce()
        await self._close()

    def run(self, jobs: list[Job]) -> None:
        link = self._connected()
        batch = Batch(self, jobs)
        refused = []
        for job in jobs:
            try:
                link.submit(job, self)
                job.batch = batch
            except InferenceError as error:
                refused.append((job, error.with_traceback(None)))
        self.batches.append(batch)
        link.channel.send(m.Run(self._id))
        self.jobs_sent += len(jobs)
        if self.spec.execute_timeout:
            self._watchdog.watch()
        for job, refusal in refused:
            # Not at once: the caller may still be inside `submit`.
            asyncio.get_running_loop().call_soon(job.fail, refusal)

    async def is_ready(self) -> bool:
        if not self.up or not self.has_probe:
            return self.up
        # One question at a time, so that a hook that hangs does not pile up threads.
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._ask_ready())
            self._probe_began = time.monotonic()
        probe, left = self._probe, self._probe_began + _PROBE_SECONDS - time.monotonic()
        # A model that computes may keep its hook from running, and health checks must not wait.
        wait = min(left, _BUSY_PROBE_SECONDS) if self.batches or self.jobs else left
        await asyncio.wait([probe], timeout=max(wait, 0))
        return probe.result() if probe.done() else wait < left and self._was_ready

    def replace_stuck_worker(self) -> None:
        cause = (
            f"was replaced, since '{self.instance.name}' gave nothing for "
            f"{self.spec.execute_timeout:g} s (inferlane.execute_timeout_secs)"
        )
        self._log(logging.ERROR, f"'{self.instance.name}' is stuck; its worker's stacks follow")
        self._is_stuck = True
        self._connected().end_stuck(cause)

    def collect_garbage(self) -> None:
        self._connected().channel.send(m.Collect())

    def jobs_of_unknown_thread(self) -> list[Job]:
        """All that a thread of the model's own might be working for."""
        return list(self.jobs) if len(self.jobs) <= _MAX_GUESSED_PARENTS else []

    def on_done(self, done: m.Done) -> None:
        batch = self.batches.popleft()
        self.batches_done += 1
        for job in batch.jobs:
            if job.batch is batch:
                job.batch = None
        if self.up and self.owner:
            self._failures = 0
            if self.jobs and not self.batches:
                self._watchdog.watch()
            self.owner.on_done(batch, done)
        elif again := [job for job in batch.jobs if job.rescheduled and self.warming]:
            for job in again:  # a warm-up sample, which has no queue to go back to
                job.rescheduled, job.request.flags = False, 0
            self.run(again)

    def on_lost(self, link: Link, cause: str) -> None:
        if link is not self._link:
            return
        was_up, self.up, self._link = self.up, False, None
        # Unless they overlap, the worker reports each batch done before it begins the next.
        for batch in reversed(list(self.batches)[1:] if was_up and not self.overlaps else []):
            if jobs := [link.take_back(job.id) for job in batch.jobs if job.batch is batch]:
                jobs[0].owner.run_again(jobs)
        message = f"Stub process '{self.instance.name}' is not healthy: its worker {cause}"
        code, self._is_stuck = Code.DEADLINE_EXCEEDED if self._is_stuck else Code.INTERNAL, False
        self._fail_jobs(link, InferenceError(code, message))
        if was_up and not self.worker.retired:
            self._log(logging.ERROR, f"the worker of '{self.instance.name}' {cause}")
            stable = time.monotonic() - self._up_since > _STABLE_SECONDS
            self._failures = 1 if stable else self._failures + 1
            self._restart = asyncio.create_task(self._come_back())
            if self.owner:
                self.owner.statistics.restarts += 1
            self._announce()

    async def _come_back(self) -> None:
        while True:
            await asyncio.sleep(restart_delay(self._failures))
            try:
                await self.open()
                await self.initialize()
                await self.start()
            except LoadError as error:
                self._log(logging.ERROR, f"cannot restart '{self.instance.name}': {error}")
                self._failures += 1
                self.broken = f"is down and failed to restart: {redacted(error.summary)}"
            else:
                self._log(logging.INFO, f"restarted '{self.instance.name}'")
                self._restart = None
                self._announce()
                return
            self._announce()
            await self._close()

    async def _close(self) -> None:
        link, lane_id = self._link, self._id
        if link is None:
            return
        try:
            await link.ask(lambda question: m.Finalize(question, lane_id))
        except LoadError as error:
            if not link.process.exited.is_set() or self._restart is None:
                self._log(logging.ERROR, f"finalize failed: {error}")
        self._link = None
        link.lanes.pop(lane_id, None)
        self._fail_jobs(link, InferenceError(Code.UNAVAILABLE, f"'{self.spec.name}' was unloaded"))
        if not link.lanes:
            await link.close()

    def _fail_jobs(self, link: Link, error: InferenceError) -> None:
        self.batches.clear()
        for job in _in_order(self.jobs):
            link.take_back(job.id).fail(error)

    async def _ask_ready(self) -> bool:
        try:
            self._was_ready = bool(await self._connected().ask(lambda q: m.Probe(q, self._id)))
        except LoadError as error:
            self._log(logging.WARNING, f"is_ready failed: {error}")
            self._was_ready = False
        return self._was_ready

    def _connected(self) -> Link:
        if self._link is None:
            raise LoadError(f"the worker of '{self.instance.name}' ended while the model loaded")
        return self._link

    def _announce(self) -> None:
        if self.owner:
            self.owner.on_lane_changed()

    def _log(self, level: int, text: str) -> None:
        log_for_model(self.spec.name, level, text)


def _in_order(jobs: Iterable[Job]) -> list[Job]:
    return sorted(jobs, key=lambda job: job.id)
