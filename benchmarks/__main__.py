"""Measures inferlane beside whichever of Triton, LitServe, KServe and MLServer are installed.

The suite `text` serves real text models, beside Triton, infinity and llama.cpp. `front-ends`,
`measures` and `many-models` compare inferlane with itself. The servers take turns, in reverse order
every other round. A ratio is the median over the rounds, with the lowest and the highest. Each
suite ends by saying where inferlane loses. Run it on a quiet machine.
"""

import argparse
import math
import os
import platform
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks import backends, front_ends, many_models, servers, speed_measures, suites
from benchmarks.measure import Schedule
from benchmarks.run import Run
from benchmarks.text import contenders
from benchmarks.text import suite as text


class Suite(NamedTuple):
    compare: Callable[[Run], None]
    rounds: int = 6  # even, so that each server goes first as often as last
    seconds: float = 2


# They run in this order. The first two measure PSS, which reads too low once this process has
# imported torch and shares those pages with the servers.
SUITES = {
    "startup": Suite(suites.startup, rounds=4),
    "many-models": Suite(many_models.compare, rounds=4, seconds=20),
    "triton": Suite(suites.against_triton),
    "python": Suite(suites.against_python_servers),
    "scale": Suite(suites.scale),
    "front-ends": Suite(front_ends.compare),
    "measures": Suite(speed_measures.compare, seconds=0.5),
    "backends": Suite(backends.compare),
    "examples": Suite(suites.examples),
    "text": Suite(text.compare, rounds=4),
}


def main() -> None:
    options = _options()
    peers, cores = servers.installed(), len(os.sched_getaffinity(0))
    print(f"{cores} cores, Python {platform.python_version()}; peers: {', '.join(peers) or 'none'}")
    for name, suite in SUITES.items():
        if options.suites and name not in options.suites:
            continue
        schedule = Schedule(options.rounds or suite.rounds, options.seconds or suite.seconds)
        print(f"\n## {name}, {schedule.rounds} rounds")
        with tempfile.TemporaryDirectory() as scratch:
            run = Run(
                schedule=schedule,
                peers=peers,
                scratch=Path(scratch),
                only=options.only,
                chart=options.chart,
                startup_repository=options.startup_repository,
                text_servers=options.servers,
                front_ends=options.front_ends,
                measures=options.measure or list(speed_measures.MEASURES),
                baseline=options.baseline,
            )
            suite.compare(run)


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", help=f"of {', '.join(SUITES)}; the last two download")
    add("--rounds", type=int, help="6 by default, and 4 for startup, many-models and text")
    add(
        "--seconds",
        type=float,
        help="of one turn: 2 by default, 0.5 for measures, 20 for many-models",
    )
    add("--only", default="", help="for triton, measures and text: a part of a workload's name")
    add(
        "--servers",
        nargs="+",
        default=[],
        choices=contenders.NAMES,
        help="for text, where a peer gets ten times the callers only if it is named here",
    )
    add("--front-ends", type=int, default=6, help="for front-ends: how many to compare with one")
    add(
        "--measure",
        action="append",
        choices=speed_measures.MEASURES,
        help="for measures: one to turn on and off, in place of them all",
    )
    add("--baseline", default="4ec0b28", help="for many-models: the git revision to compare with")
    add("--chart", type=Path, help="an SVG file to draw the suite triton in")
    add("--startup-repository", type=lambda path: Path(path).absolute(), help="for startup")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite is named {min(unknown)}")
    if missing := set(options.servers) - set(contenders.installed()):
        parser.error(f"{min(missing)} is not installed; see scripts/install-tools")
    for name in ("rounds", "seconds", "front_ends"):
        if (value := getattr(options, name)) is not None and not 0 < value < math.inf:
            parser.error(f"--{name.replace('_', '-')} must be more than 0")
    return options


if __name__ == "__main__":
    main()
