"""Measures inferlane beside whichever of Triton, LitServe, KServe and MLServer are installed.

A ratio is the median over the rounds, with the lowest and the highest. Run it on a quiet machine.
"""

import argparse
import os
import platform
import tempfile
from pathlib import Path

from benchmarks import models, servers
from benchmarks.measure import Schedule
from benchmarks.suites import SUITES, Run


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}; the last downloads")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2, help="of one measurement")
    parser.add_argument("--only", default="", help="a part of the names of the workloads to run")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the first suite in")
    parser.add_argument("--startup-repository", type=Path, help="in place of the workloads'")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite is named {min(unknown)}")
    peers, cores = servers.installed(), len(os.sched_getaffinity(0))
    print(f"{cores} cores, Python {platform.python_version()}; peers: {', '.join(peers) or 'none'}")
    with tempfile.TemporaryDirectory() as scratch:
        run = Run(
            Schedule(options.rounds, options.seconds),
            peers,
            Path(scratch),
            models.write_workloads(Path(scratch, "workloads")),
            options.only,
            options.chart,
            options.startup_repository and options.startup_repository.absolute(),
        )
        for name in options.suites or SUITES:
            SUITES[name](run)


if __name__ == "__main__":
    main()
