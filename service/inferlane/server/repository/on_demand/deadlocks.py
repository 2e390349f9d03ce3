"""Finds the waits of models that could never end, because each keeps the other from loading."""

from collections.abc import Collection, Iterable, Mapping

from inferlane.server.repository.on_demand.line import Line, Waiting
from inferlane.server.repository.on_demand.residents import Residents
from inferlane.server.repository.on_demand.room import Sizes


def stuck_models(
    blocked: Iterable[Waiting], line: Line, residents: Residents, loads: Mapping[str, Sizes]
) -> set[str]:
    """Those that stay loaded until one of these calls has room.

    They are the callers, the models that wait for those, and the rest of their ensembles.
    """
    calls = [
        (hold.demand.caller, residents.parts(name))
        for name, holds in line.granted.items()
        for hold in holds
        if hold.demand.caller
    ]
    calls += [(caller, set(w.needs)) for w in line if w.name in loads for caller in w.callers]
    stuck = {residents.owner(caller) for waiting in blocked for caller in waiting.callers}
    while more := {residents.owner(c) for c, callees in calls if callees & stuck} - stuck:
        stuck |= more
    ensembles = [residents.parts(e) for name in stuck for e in residents.busy_ensembles(name)]
    return stuck.union(*ensembles, *(needs for needs in loads.values() if stuck & needs.keys()))


def load_waits_for(needs: Collection[str], caller: str, line: Line, residents: Residents) -> bool:
    """Whether loading these models cannot end before the caller's own load has."""
    seen, unvisited = set(), list(needs)
    while unvisited:
        if (name := unvisited.pop()) in seen or residents.current(name):
            continue
        seen.add(name)
        unvisited += [part for waiting in line if name in waiting.callers for part in waiting.needs]
    return caller in seen
