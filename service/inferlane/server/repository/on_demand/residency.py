"""Loads the models that callers wait for, in their order, and evicts others to make room."""

import asyncio
import itertools
import logging
import time
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Protocol

from inferlane.core.errors import Code, InferenceError, LoadError, invalid
from inferlane.core.request import Demand, OnReady
from inferlane.server.model_log import log_for_model
from inferlane.server.repository.discovery.fingerprint import fingerprint
from inferlane.server.repository.lifecycle.roster import Roster
from inferlane.server.repository.on_demand.backoff import Backoff
from inferlane.server.repository.on_demand.deadlocks import load_waits_for, stuck_models
from inferlane.server.repository.on_demand.line import Hold, Line, Waiting
from inferlane.server.repository.on_demand.needs import read_needs
from inferlane.server.repository.on_demand.residents import Residents
from inferlane.server.repository.on_demand.room import Limits, Size, Sizes, choose_victims, fits

# How long a caller waits for some model to fall idle by itself.
_PATIENCE_SECONDS = 0.25
_TICK_SECONDS, _TICKS_PER_MEASUREMENT = 0.5, 10


class Store(Protocol):
    """The repository, as far as it is needed here."""

    @property
    def folders(self) -> dict[str, list[Path]]: ...

    async def load_for_callers(self, name: str) -> None:
        """Raises InferenceError."""

    def set_paused(self, is_paused: bool) -> None: ...

    def is_kept_back(self, name: str, demand: Demand) -> bool: ...


class Residency:
    """Only an idle model is evicted: one with no request, no open sequence and no hold.

    Under steady load no model may ever be idle. So once a caller has waited for room for a while,
    the server is paused: new requests to the loaded models join the line behind it. What those
    models have accepted goes on, as do their sequences and their calls to other models. The first
    of them to finish makes room, and that ends the pause.
    """

    def __init__(self, store: Store, roster: Roster, limits: Limits, config_name: str) -> None:
        self.line = Line(self.note_use)
        self.residents = Residents(roster, limits)
        self.backoff = Backoff(lambda name: fingerprint(store.folders.get(name, ())))
        self.limits = limits
        self.loads = Counter(succeeded=0, failed=0)
        self.evictions = Counter(room=0, idle=0)
        self._store = store
        self._roster = roster
        self._config_name = config_name
        roster.on_retired = self.wake
        self._loading: dict[str, Sizes] = {}
        self._is_paused = self._is_closed = False
        self._wakeup: asyncio.Handle | None = None
        self._patience: asyncio.TimerHandle | None = None

    def hold(self, name: str, demand: Demand, on_ready: OnReady) -> Hold:
        """As `Catalog.hold`."""
        hold = Hold(self.line, name := self.residents.owner(name), demand, on_ready)
        if demand.caller:
            self.residents.note_call(demand.caller)
        is_loaded = self._is_loaded(name)
        if is_loaded and not self._is_kept_back(name, demand):
            self.line.keep(hold)
        elif is_loaded or (name in self._store.folders and not self._waits_for_caller(hold)):
            self.backoff.check(name)
            self.line.join(hold, lambda: self._needs(name))
            self.wake()
            return hold
        on_ready(None)  # if it is not loaded, `find` says why
        return hold

    def note_use(self, name: str) -> None:
        """The model has fallen idle, or a hold on it has ended."""
        self.residents.note_use(name)
        if self.line.count or self._is_paused:
            self.wake()

    def wake(self) -> None:
        if not (self._wakeup or self._is_closed):
            self._wakeup = asyncio.get_running_loop().call_soon(self._review)

    async def watch(self) -> None:
        """Keeps to the memory budget and the idle time, until it is cancelled."""
        for tick in itertools.count() if self.limits.nbytes or self.limits.idle_seconds else ():
            await asyncio.sleep(_TICK_SECONDS)
            if self.limits.nbytes and not tick % _TICKS_PER_MEASUREMENT:
                await self.residents.measure(self.residents.sizes())
            self.wake()

    def close(self) -> None:
        self._is_closed = True
        error = InferenceError(Code.UNAVAILABLE, "the server is shutting down")
        for waiting in self.line:
            self.line.fail(list(waiting.holds), error)

    def _is_loaded(self, name: str) -> bool:
        return name not in self._loading and self.residents.current(name) is not None

    def _is_kept_back(self, name: str, demand: Demand) -> bool:
        if not self._store.is_kept_back(name, demand):
            return False
        # A model that calls others may pass the step on to one that has the sequence open.
        return demand.is_new_work or not self.residents.has_made_calls(name)

    def _needs(self, name: str) -> dict[str, Size]:
        """Raises InferenceError if they can never fit."""
        needs = read_needs(name, self._store.folders, self._config_name)
        if 0 < self.limits.models < len(needs):
            raise invalid(
                f"ensemble '{name}' can never be loaded: it needs {len(needs)} models at once "
                f"({', '.join(sorted(needs))}), and --max-loaded-models is {self.limits.models}"
            )
        return needs

    def _waits_for_caller(self, hold: Hold) -> bool:
        """A model may call another while it loads itself."""
        caller = hold.demand.caller
        if not caller or self.residents.current(caller):
            return False
        return load_waits_for(self._needs(hold.name), caller, self.line, self.residents)

    def _review(self) -> None:
        self._wakeup = None
        if self._is_closed:
            return
        loading = {name for needs in self._loading.values() for name in needs}
        self.residents.forget_stopped(loading)
        kept = loading.union(*map(self.residents.parts, self.line.granted))
        blocked = self._make_room(kept)
        self._refuse_deadlock([waiting for waiting in blocked if waiting.callers])
        first = min((waiting.since for waiting in blocked if waiting.holds), default=None)
        self._pause_for(first)
        for waiting in self.line:
            if self._is_loaded(waiting.name):
                holds = list(waiting.holds)
                if first and self._is_paused:
                    holds = [hold for hold in holds if hold.since < first]
                self.line.grant(holds)
        self._evict_surplus(kept)

    def _make_room(self, kept: set[str]) -> list[Waiting]:
        """Evicts for those in line, and starts the loads that fit now. Returns who has no room."""
        residents, limits = self.residents, self.limits
        present = residents.sizes()
        # What will be present once the evictions have ended and these loads have begun.
        planned = {n: size for n, size in present.items() if n in kept or residents.current(n)}
        # A model that is on its way out cannot end before its own calls have.
        callers = {residents.owner(caller) for waiting in self.line for caller in waiting.callers}
        leaving = (callers & present.keys()) - planned.keys()
        planned |= {name: present[name] for name in leaving}
        blocked: list[Waiting] = []
        may_start = True
        for waiting in self.line:
            if waiting.name in self._loading or self._is_loaded(waiting.name):
                kept.update(waiting.needs)
                continue
            needs = residents.expected(waiting.needs, guesses=not waiting.is_last_resort)
            if waiting.callers:  # the place that callers leave free is meant for this
                needs = {name: size._replace(calls_models=False) for name, size in needs.items()}
            victims = None
            if waiting.callers or not blocked:
                idle = (name for name, _ in residents.idle(kept))
                victims = choose_victims(planned, needs, idle, limits)
            if victims is None:
                blocked.append(waiting)
                continue
            for name in victims:
                self._evict(name, "room", f"to make room for '{waiting.name}'")
                del planned[name]
            is_stopping = any(n in leaving or (n in present and n not in planned) for n in needs)
            may_start = may_start and not is_stopping and fits(present, needs, limits)
            planned = needs | planned
            kept.update(needs)
            if may_start:
                present = needs | present
                self._start(waiting)
        return blocked

    def _refuse_deadlock(self, calls: list[Waiting]) -> None:
        """One caller is refused at a time, since it may then make room for the others."""
        if not calls:
            return
        stuck = stuck_models(calls, self.line, self.residents, self._loading)
        sizes = {name: size for name, size in self.residents.sizes().items() if name in stuck}

        def can_fit(waiting: Waiting, *, guesses: bool) -> bool:
            needs = self.residents.expected(waiting.needs, guesses=guesses)
            return fits(sizes, {n: Size(size.nbytes) for n, size in needs.items()}, self.limits)

        if any(can_fit(waiting, guesses=not waiting.is_last_resort) for waiting in calls):
            return
        for waiting in calls:
            if can_fit(waiting, guesses=False):  # a refusal would keep it from ever being measured
                waiting.is_last_resort = True
                self.wake()
                return
        flag = f"--max-loaded-bytes is {self.limits.nbytes}"
        if 0 < self.limits.models < len({*sizes, *waiting.needs}):
            flag = f"--max-loaded-models is {self.limits.models}"
        error = InferenceError(
            Code.UNAVAILABLE,
            f"there is no room to load '{waiting.name}': {flag}, and the models that must stay "
            f"loaded until their own calls are answered are {', '.join(sorted(sizes))}",
        )
        *_, last = waiting.callers
        self.line.fail([hold for hold in waiting.holds if hold.demand.caller == last], error)

    def _pause_for(self, since: float | None) -> None:
        """`since` is when the oldest caller without room arrived."""
        if self._patience:
            self._patience.cancel()
        left = _PATIENCE_SECONDS - (time.monotonic() - since) if since else None
        if left and left > 0:
            self._patience = asyncio.get_running_loop().call_later(left, self.wake)
        if self._is_paused != (is_paused := left is not None and left <= 0):
            self._is_paused = is_paused
            self._store.set_paused(is_paused)

    def _evict_surplus(self, kept: set[str]) -> None:
        limits, residents = self.limits, self.residents
        staying = {n: size for n, size in residents.sizes().items() if residents.current(n)}
        may_have_any = limits.idle_seconds or not fits(staying, {}, limits)
        for name, last_used in residents.idle(kept) if may_have_any else ():
            if 0 < limits.idle_seconds <= time.monotonic() - last_used:
                self._evict(name, "idle", f"since it was idle for {limits.idle_seconds:g} s")
            elif not fits(staying, {}, limits):
                self._evict(name, "room", "since the loaded models are over their limit")
            else:
                return
            del staying[name]

    def _evict(self, name: str, reason: str, why: str) -> None:
        self.evictions[reason] += 1
        self._roster.unload(self._roster.entries[name], why)

    def _start(self, waiting: Waiting) -> None:
        self._loading[waiting.name] = waiting.needs
        self.residents.add(waiting.needs)
        self._roster.spawn(self._load(waiting.name))

    async def _load(self, name: str) -> None:
        """It goes on if its callers leave, so that a retry finds the model loaded."""
        error = None
        try:
            await self._store.load_for_callers(name)
            parts = self.residents.adopt(name)
            if self.limits.nbytes:
                await self.residents.measure(parts)
                self._check_size(name, parts)
            for each in (name, *parts):
                self.backoff.clear(each)
        except InferenceError as failure:
            error = failure.with_traceback(None)
            if (entry := self._roster.entries.get(name)) and entry.failure and not entry.current:
                is_final = error.code is Code.INVALID_ARG
                self.backoff.note(name, self._loading[name], error, is_final=is_final)
        finally:
            del self._loading[name]
            self.wake()
        self.loads["failed" if error else "succeeded"] += 1
        if error:
            self.line.fail(self.line.holds_for(name), error)
        elif self._is_loaded(name):
            self.line.grant(self.line.holds_for(name))

    def _check_size(self, name: str, parts: Collection[str]) -> None:
        """Unloads a model that is over the budget by itself, and raises InferenceError."""
        sizes, budget = self.residents.sizes(), self.limits.nbytes
        if (nbytes := sum(sizes[part].nbytes for part in parts if part in sizes)) > budget:
            problem = f"it takes {nbytes} bytes of memory, and --max-loaded-bytes is {budget}"
            log_for_model(name, logging.ERROR, f"cannot stay loaded: {problem}")
            self._roster.unload(entry := self._roster.entries[name])
            entry.failure = LoadError(problem)
            raise invalid(f"model '{name}' can never be loaded: {problem}")
