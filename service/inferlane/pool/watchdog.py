"""Notices an instance that has work and gives nothing."""

import asyncio
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from inferlane.pool.lane import Lane

_TICK_SECONDS = 0.5
_MAX_SECONDS_BETWEEN_COLLECTIONS = 60.0


class Watchdog:
    def __init__(self, lane: "Lane") -> None:
        self._lane = lane
        self._timer: asyncio.TimerHandle | None = None
        self._seen: object = None
        self._since = 0.0
        self._collect_after = 0.0

    def watch(self) -> None:
        """Until the lane is idle."""
        if self._timer is None:
            self._check()

    def _check(self) -> None:
        lane, now, self._timer = self._lane, time.monotonic(), None
        if not lane.up or not (lane.batches or lane.jobs):
            self._seen = None
            return
        # Once `execute` has returned, the model's own threads and tasks have the requests.
        jobs = lane.batches[0].jobs if lane.batches else lane.jobs
        ended = lane.batches_done if lane.batches else lane.jobs_sent - len(lane.jobs)
        seen = (bool(lane.batches), ended, sum(job.responses for job in jobs))
        is_held_back = any(job.is_blocked for job in jobs)
        if seen != self._seen or is_held_back:
            self._seen, self._since, self._collect_after = seen, now, 2 * _TICK_SECONDS
        timeout, quiet = lane.spec.execute_timeout, now - self._since
        if timeout and quiet >= timeout:
            self._seen = None
            lane.replace_stuck_worker()
            return
        if not lane.batches and quiet >= self._collect_after:
            lane.collect_garbage()
            self._collect_after += min(self._collect_after, _MAX_SECONDS_BETWEEN_COLLECTIONS)
        tick = min(_TICK_SECONDS, timeout / 10) if timeout else _TICK_SECONDS
        self._timer = asyncio.get_running_loop().call_later(tick, self._check)
