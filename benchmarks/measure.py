"""Runs a workload on several servers in turn, so that a ratio holds on a noisy machine."""

import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from benchmarks import load
from benchmarks.servers import Server
from benchmarks.workloads import Workload


class Sample(NamedTuple):
    rate: float
    p50: float
    p99: float
    first: float
    front_cpu: float  # seconds for each request, like the next
    cpu: float


class Ratio(NamedTuple):
    median: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.median:.2f} ({self.low:.2f}-{self.high:.2f})"


class Schedule(NamedTuple):
    rounds: int
    seconds: float

    def compare(self, entrants: Sequence[tuple[Server, Workload]]) -> list[list[Sample]]:
        """Each entrant's samples, one for each round."""
        runs = [sampler(*entrant, self.seconds) for entrant in entrants]
        rounds = [[run() for run in runs] for _ in range(self.rounds)]
        return [list(samples) for samples in zip(*rounds, strict=True)]


def sampler(server: Server, workload: Workload, seconds: float) -> Callable[[], Sample]:
    traffic = workload.traffic(server.name)
    port = server.http if workload.run is load.http else server.grpc
    workload.run(port, traffic, seconds / 4)

    def sample() -> Sample:
        before = server.cpu_seconds()
        timings = workload.run(port, traffic, seconds)
        count = len(timings.latencies)
        front, total = (np.subtract(server.cpu_seconds(), before) / count).tolist()
        p50, p99 = np.percentile(timings.latencies, [50, 99]).tolist()
        first = statistics.median(timings.firsts or timings.latencies)
        return Sample(count / timings.seconds, p50, p99, first, front, total)

    return sample


def middle(samples: Sequence[Sample]) -> Sample:
    return Sample(*map(statistics.median, zip(*samples, strict=True)))


def ratio(over: Sequence[float], under: Sequence[float]) -> Ratio:
    ratios = [a / b if b else float("inf") for a, b in zip(over, under, strict=True)]
    return Ratio(statistics.median(ratios), min(ratios), max(ratios))


def column(samples: Sequence[Sample], name: str) -> list[float]:
    return [getattr(sample, name) for sample in samples]
