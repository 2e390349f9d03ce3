"""The callers that wait for a model, and the holds that keep a model loaded for them."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from inferlane.core.errors import Code, InferenceError
from inferlane.core.request import Demand, OnReady, Pauser
from inferlane.core.spec import DEFAULT_QUEUE_BYTES
from inferlane.core.statistics import Durations
from inferlane.server.repository.on_demand.room import Size
from inferlane.server.scheduling.admission import MAX_REQUESTS, queue_is_full


def timed_out(name: str) -> InferenceError:
    text = f"Request timeout expired while it waited for '{name}' to be loaded"
    return InferenceError(Code.UNAVAILABLE, text)


class Hold:
    """Implements `Call`. It waits until it is granted, and then keeps its model until it ends."""

    def __init__(self, line: "Line", name: str, demand: Demand, on_ready: OnReady) -> None:
        self.name = name
        self.demand = demand
        self.since = time.monotonic()
        self.on_ready = on_ready
        self.timer: asyncio.TimerHandle | None = None
        self._line = line

    def cancel(self) -> None:
        self._line.release(self)

    def set_paused(self, by: Pauser | None) -> None:
        pass


@dataclass(eq=False)
class Waiting:
    """The callers of one model, oldest first."""

    name: str
    needs: dict[str, Size]
    holds: dict[Hold, None] = field(default_factory=dict)
    callers: Counter[str] = field(default_factory=Counter)  # the models among them
    is_last_resort: bool = False  # only a guess at its memory kept it out, so it is tried

    @property
    def since(self) -> float:
        return next(iter(self.holds)).since


class Line:
    def __init__(self, on_release: Callable[[str], None]) -> None:
        self.by_model: dict[str, Waiting] = {}
        self.granted: dict[str, set[Hold]] = {}
        self.count = 0  # of those that wait
        self.waits = Durations()
        self._nbytes = 0
        self._on_release = on_release

    def __iter__(self) -> Iterator[Waiting]:
        """A model's call goes first, since the model holds a place while it waits."""
        return iter(sorted(self.by_model.values(), key=lambda w: (not w.callers, w.since)))

    def join(self, hold: Hold, read_needs: Callable[[], dict[str, Size]]) -> None:
        """Raises InferenceError."""
        if self.count >= MAX_REQUESTS or self._nbytes >= DEFAULT_QUEUE_BYTES:
            held = f"{self.count} requests of {self._nbytes} bytes"
            raise queue_is_full(f"{held} wait for their models to be loaded")
        if (waiting := self.by_model.get(hold.name)) is None:
            waiting = self.by_model[hold.name] = Waiting(hold.name, read_needs())
        waiting.holds[hold] = None
        if hold.demand.caller:
            waiting.callers[hold.demand.caller] += 1
        self.count += 1
        self._nbytes += hold.demand.nbytes
        if seconds := hold.demand.timeout_us / 1e6:
            error = timed_out(hold.name)
            hold.timer = asyncio.get_running_loop().call_later(seconds, self.fail, [hold], error)

    def holds_for(self, name: str) -> list[Hold]:
        return list(self.by_model[name].holds) if name in self.by_model else []

    def grant(self, holds: Iterable[Hold]) -> None:
        for hold in holds:
            if self._leave(hold):
                self.keep(hold)
                hold.on_ready(None)

    def keep(self, hold: Hold) -> None:
        self.granted.setdefault(hold.name, set()).add(hold)

    def fail(self, holds: Iterable[Hold], error: InferenceError) -> None:
        for hold in holds:
            if self._leave(hold):
                self._on_release(hold.name)
                hold.on_ready(InferenceError(error.code, error.message))

    def release(self, hold: Hold) -> None:
        if not self._leave(hold) and (granted := self.granted.get(hold.name)):
            granted.discard(hold)
            if not granted:
                del self.granted[hold.name]
        self._on_release(hold.name)

    def _leave(self, hold: Hold) -> bool:
        """False if it was not waiting."""
        waiting = self.by_model.get(hold.name)
        if waiting is None or hold not in waiting.holds:
            return False
        del waiting.holds[hold]
        waiting.callers -= Counter([hold.demand.caller])
        if not waiting.holds:
            del self.by_model[hold.name]
        if hold.timer:
            hold.timer.cancel()
        self.count -= 1
        self._nbytes -= hold.demand.nbytes
        self.waits.add([time.monotonic() - hold.since])
        return True
