"""Compares several front ends with one, by the CPU that each process spends on a request.

A small machine cannot show the rate growing. It can show the busiest process's share of a request
shrinking, and that process sets the rate once there are cores enough.
"""

import functools
import os
import statistics
from collections.abc import Callable
from typing import NamedTuple

from benchmarks import load, models
from benchmarks.measure import column, ratio, ratio_of, sampler
from benchmarks.run import Run
from benchmarks.servers import OURS, Server, serving
from benchmarks.tables import head, row
from benchmarks.verdict import Verdict
from benchmarks.workloads import SMALL, adding

CONNECTIONS, PREDICTED_CORES = 100, 16

_MAX_CLIENT_CORES = 0.7  # the client has one thread, so nearer to 1 it may set the rate
_ROWS = {
    "main": "Main process",
    "front_ends": "Front-end processes together",
    "busiest_front_end": "Busiest front-end process",
    "worker": "Worker",
    "total": "All processes",
    "busiest": "Busiest process",
}


class Usage(NamedTuple):
    rate: float
    client_cores: float
    main: float  # seconds of CPU for each of the server's requests, like the rest
    front_ends: float
    busiest_front_end: float
    worker: float
    total: float
    busiest: float

    @property
    def predicted_rate(self) -> float:
        # gRPC's own threads take a process a little past one core, which the measured rate shows.
        return min(max(1 / self.busiest, self.rate), PREDICTED_CORES / self.total)


def compare(run: Run) -> None:
    repository, count = models.write_many(run.scratch, 1), run.front_ends
    flags = [f"--front-ends={count}"] if count > 1 else []
    with serving(OURS, repository) as single, serving(OURS, repository, *flags) as several:
        seconds = run.schedule.seconds
        runs = [usage_sampler(single, 1, seconds), usage_sampler(several, count, seconds)]
        one, many = run.schedule.take_turns(runs)

    def medians(name: str, scale: float) -> list[str]:
        values = [statistics.median(column(each, name)) * scale for each in (one, many)]
        return [f"{value:,.0f}" if value else "" for value in values]

    title, cores = f"{count} front end{'s' * (count > 1)}", len(os.sched_getaffinity(0))
    print(f"\nUnary gRPC calls of x + 1 on {CONNECTIONS} connections, with one in flight on each.")
    head("CPU a request, µs", "1 front end", title, "Ratio")
    for name, label in _ROWS.items():
        row(label, *medians(name, 1e6), ratio_of(name, many, one) if getattr(one[0], name) else "")

    head("Requests/s", "1 front end", title, "Ratio")
    row(f"Measured on {cores} cores", *medians("rate", 1), ratio_of("rate", many, one))
    predicted = ratio(*(column(each, "predicted_rate") for each in (many, one)))
    row(f"Predicted for {PREDICTED_CORES} cores", *medians("predicted_rate", 1), predicted)
    print(
        "\nThe second row is a prediction, not a measurement. It is the rate at which the busiest\n"
        "process fills one core, or the measured rate if that is higher, as far as "
        f"{PREDICTED_CORES} cores allow.\nIt assumes that a request costs the same CPU there, that "
        "a process gains nothing from\nfurther cores, and that the clients run elsewhere."
    )
    if (client := max(column(one + many, "client_cores"))) > _MAX_CLIENT_CORES:
        print(f"\nThe client used {client:.2f} of a core, so it may have set the measured rate.")

    verdict = Verdict(run.schedule.rounds, f"The server with {title}")
    case = f"against 1 on {cores} cores"
    verdict.rate(case, ratio_of("rate", many, one))
    verdict.cost(case, "CPU of all processes", ratio_of("total", many, one))
    verdict.cost(case, "CPU of the busiest", ratio_of("busiest", many, one))
    print(verdict)


def usage_sampler(server: Server, count: int, seconds: float) -> Callable[[], Usage]:
    """`count` is the server's number of front ends. A lone one is the main process itself."""
    way = functools.partial(load.unary, connections=CONNECTIONS)
    measure = sampler(server, adding("add", SMALL, 1, CONNECTIONS, run=way), seconds)
    commands = server.command_lines()
    main, *children = commands
    children = [c for c in children if commands[c] and "fork server" not in "".join(commands[c])]
    workers = [each for each in children if "inferlane.worker" in commands[each]]
    front_ends = [each for each in children if each not in workers]
    if (len(workers), len(front_ends)) != (1, expected := count if count > 1 else 0):
        found = [" ".join(commands[each]) for each in children]
        raise RuntimeError(f"expected 1 worker and {expected} front-end processes, got {found}")

    def cpu_seconds() -> list[float]:
        return [sum(each.cpu_times()[:2]) for each in (main, *workers, *front_ends)]

    def usage() -> Usage:
        before, sample, after = cpu_seconds(), measure(), cpu_seconds()
        costs = [(end - start) / sample.requests for start, end in zip(before, after, strict=True)]
        return Usage(
            rate=sample.rate,
            client_cores=sample.client_cpu * sample.rate,
            main=costs[0],
            worker=costs[1],
            front_ends=sum(costs[2:]),
            busiest_front_end=max(costs[2:], default=0),
            total=sum(costs),
            busiest=max(costs),
        )

    return usage
