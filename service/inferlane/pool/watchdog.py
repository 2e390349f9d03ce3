"""Notices an instance that has work and gives nothing."""

import asyncio
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from inferlane.pool.lane import Lane

_TICK_SECONDS = 0.5
_FIRST_COLLECTION_SECONDS, _MAX_COLLECTION_SECONDS = 1.0, 30.0


class _Stillness:
    def __init__(self) -> None:
        self._state: object = None
        self._since = 0.0

    def seconds(self, state: object) -> float:
        """For how long the state has been this one. None never lasts."""
        now = time.monotonic()
        if state is None or state != self._state:
            self._state, self._since = state, now
        return now - self._since


class Watchdog:
    def __init__(self, lane: "Lane") -> None:
        self._lane = lane
        self._timer: asyncio.TimerHandle | None = None
        self._reset()

    def watch(self) -> None:
        """Until the lane is idle."""
        if self._timer is None:
            self._check()

    def _reset(self) -> None:
        self._of_lane, self._of_oldest = _Stillness(), _Stillness()
        self._collect_after = _FIRST_COLLECTION_SECONDS

    def _check(self) -> None:
        lane, self._timer = self._lane, None
        timeout = 0 if lane.worker.has_terminal else lane.spec.execute_timeout  # at a prompt, say
        if not lane.up or not (lane.batches or lane.jobs):
            self._reset()
        elif timeout and self._quiet_seconds() >= timeout:
            self._reset()
            lane.replace_stuck_worker()
        else:
            self._look_for_lost_senders()
            tick = min(_TICK_SECONDS, timeout / 10) if timeout else _TICK_SECONDS
            self._timer = asyncio.get_running_loop().call_later(tick, self._check)

    def _quiet_seconds(self) -> float:
        lane = self._lane
        # An async model takes new requests even if those that it has are stuck.
        done = lane.batches_done if lane.batches else None
        state = (done, lane.jobs_sent - len(lane.jobs), sum(job.responses for job in lane.jobs))
        return self._of_lane.seconds(None if any(job.is_blocked for job in lane.jobs) else state)

    def _look_for_lost_senders(self) -> None:
        left = [job for job in self._lane.jobs if job.batch is None]  # `execute` has returned
        oldest = min(left, key=lambda job: job.id, default=None)
        state = (oldest.id, oldest.responses) if oldest and not oldest.is_blocked else None
        if self._of_oldest.seconds(state) >= self._collect_after:
            self._lane.collect_garbage()
            self._of_oldest.seconds(None)
            self._collect_after = min(2 * self._collect_after, _MAX_COLLECTION_SECONDS)
