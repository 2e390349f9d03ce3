"""Runs a workload on several servers in turn, so that a ratio holds on a noisy machine."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from benchmarks import load
from benchmarks.servers import Server
from benchmarks.workloads import Workload

T = TypeVar("T")


class Sample(NamedTuple):
    rate: float
    p50: float
    p99: float
    first: float
    front_cpu: float  # seconds for each request, like the next two
    cpu: float
    client_cpu: float
    requests: int


class Ratio(NamedTuple):
    median: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.median:.2f} ({self.low:.2f}-{self.high:.2f})"


class Schedule(NamedTuple):
    rounds: int
    seconds: float

    def take_turns(self, runs: Sequence[Callable[[], T]]) -> list[list[T]]:
        """Each run's results, one for each round."""
        results: list[list[T]] = [[] for _ in runs]
        for number in range(self.rounds):
            for run, found in in_turn(list(zip(runs, results, strict=True)), number):
                found.append(run())
        return results

    def compare(self, entrants: Sequence[tuple[Server, Workload]]) -> list[list[Sample]]:
        return self.take_turns([sampler(*entrant, self.seconds) for entrant in entrants])


def in_turn(entrants: Sequence[T], round_number: int) -> Sequence[T]:
    """Every other round is reversed, so that the machine's drift favours nobody."""
    return entrants[::-1] if round_number % 2 else entrants


def sampler(server: Server, workload: Workload, seconds: float) -> Callable[[], Sample]:
    """Warms the server up, and returns what measures it once."""
    port = server.http if workload.run is load.http else server.grpc
    # Answers are decoded after the clock stops. Otherwise a server whose answers vary in their
    # bytes would share its cores with a busier client.
    checks: list[Callable[[], None]] = []

    def later(verify: Callable[[bytes, int], None], answer: bytes, index: int) -> None:
        checks.append(functools.partial(verify, answer, index))

    traffic = [
        dataclasses.replace(each, verify=functools.partial(later, each.verify))
        for each in workload.traffic(server.name)
    ]

    def sample(seconds: float) -> Sample:
        before, client = server.cpu_seconds(), time.thread_time()
        timings = workload.run(port, traffic, seconds)
        client = time.thread_time() - client
        used = np.array([*np.subtract(server.cpu_seconds(), before), client])
        while checks:
            checks.pop()()
        count = len(timings.latencies)
        p50, p99 = np.percentile(timings.latencies, [50, 99]).tolist()
        first = statistics.median(timings.firsts or timings.latencies)
        return Sample(count / timings.seconds, p50, p99, first, *(used / count).tolist(), count)

    # Twice, since a first call that imports or compiles can take the whole of a turn.
    for _ in range(2):
        sample(seconds / 4)
    return functools.partial(sample, seconds)


def middle(samples: Sequence[Sample]) -> Sample:
    return Sample(*map(statistics.median, zip(*samples, strict=True)))


def ratio(over: Sequence[float], under: Sequence[float]) -> Ratio:
    ratios = [a / b if b else float("inf") for a, b in zip(over, under, strict=True)]
    return Ratio(statistics.median(ratios), min(ratios), max(ratios))


def ratio_of(name: str, over: Sequence[Any], under: Sequence[Any]) -> Ratio:
    """Of one field of two entrants' samples."""
    return ratio(column(over, name), column(under, name))


def column(samples: Sequence[NamedTuple], name: str) -> list[float]:
    return [getattr(sample, name) for sample in samples]
