"""Hands a busy model its requests in bursts while the front end is the bottleneck.

gRPC delivers calls one at a time, and waking a worker for each costs more than the request. A
request would have waited for the saturated loop anyway. A lone client is never held.
"""

import time
from collections.abc import Callable

MAX_HOLD_SECONDS = 0.007

_WINDOW_SECONDS = 0.02
_BURST_SECONDS = 0.005
_MAX_BURST = 16
_SATURATED = 0.5  # the loop's share of a core; it shares them with gRPC's threads and the workers
_FIRST_REST_SECONDS, _MAX_REST_SECONDS = 0.1, 3.0


class Pace:
    def __init__(self, cpu_clock: Callable[[], float] = time.thread_time) -> None:
        self._cpu_clock = cpu_clock
        self._burst = 1
        self._arrivals = 0
        self._overlapped = False
        self._began = self._cpu = self._rest_until = 0.0
        self._rest = _FIRST_REST_SECONDS

    def holds(self, now: float, waiting: int, *, is_alone: bool) -> bool:
        """Whether a request that has just come should wait for more."""
        self._arrivals += 1
        self._overlapped |= not is_alone
        if now - self._began > _WINDOW_SECONDS:
            self._review(now)
        return waiting < self._burst

    def on_timeout(self, now: float) -> None:
        """The clients may have too few in flight. Half, so that one burst runs as another forms."""
        self._burst, self._rest_until = max(1, self._burst // 2), now + self._rest
        self._rest = min(4 * self._rest, _MAX_REST_SECONDS)

    def _review(self, now: float) -> None:
        cpu, seconds = self._cpu_clock(), now - self._began
        fitting = min(int(self._arrivals / seconds * _BURST_SECONDS), _MAX_BURST)
        if not self._overlapped or cpu - self._cpu < _SATURATED * seconds:
            fitting = min(fitting, self._burst // 2)
        elif now > self._rest_until and self._burst >= fitting > 1:
            self._rest = _FIRST_REST_SECONDS
        self._burst = max(1, min(fitting, self._burst + (now > self._rest_until)))
        self._began, self._cpu, self._arrivals, self._overlapped = now, cpu, 0, False
