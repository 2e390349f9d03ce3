"""The two sides of a comparison, and how they take turns."""

import itertools
import json
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from benchmarks import load
from benchmarks.gpu import answers
from benchmarks.gpu.answers import Array
from benchmarks.measure import Ratio, Schedule, column, ratio
from benchmarks.servers import Server

MAX_CLIENT_CORES = 0.7  # the client has one thread, so nearer to 1 it may set the rate


class Sample(NamedTuple):
    rate: float  # rows a second
    batch: float  # the mean rows of a run of the model
    client_cores: float = 0.0
    front_cores: float = 0.0


Side = Callable[[float], Sample]  # takes the seconds to run for


class Comparison(NamedTuple):
    name: str
    target: float
    ours: Side
    baseline: Side


class Figure(NamedTuple):
    name: str
    target: float
    ratio: Ratio
    ours: Sample
    baseline: Sample

    def judged(self, is_rehearsal: bool) -> dict[str, Any]:
        """The record that scripts/prove-gpu reads."""
        if is_rehearsal:
            outcome, verdict = "passed", "none: a rehearsal at tiny sizes"
        elif max(self.ours.client_cores, self.baseline.client_cores) > MAX_CLIENT_CORES:
            outcome, verdict = "failed", "void: the client may have set the rate"
        elif self.ratio.median < self.target:
            outcome, verdict = "missed", "MISSED"
        else:
            outcome, verdict = "passed", "met"
        ours, baseline = self.ours, self.baseline
        cells = {
            "Comparison": self.name,
            "Ratio": str(self.ratio),
            "Target": f"{self.target:g}",
            "Verdict": verdict,
            "Rows/s": f"{ours.rate:.0f} / {baseline.rate:.0f}",
            "Mean batch": f"{ours.batch:.1f} / {baseline.batch:.1f}",
            "Cores of client, front end": f"{ours.client_cores:.2f}, {ours.front_cores:.2f}",
        }
        return {"outcome": outcome, "figure": cells}


def served(server: Server, model: str, traffic: Sequence[load.Traffic], rows: int) -> Side:
    """`rows` are those of a request, and `model` is the one whose batches are counted."""

    def runs() -> int:
        [counts] = json.loads(server.get(f"/v2/models/{model}/stats"))["model_stats"]
        return int(counts["execution_count"])

    def run(seconds: float) -> Sample:
        runs_before, front, client = runs(), server.cpu_seconds()[0], time.thread_time()
        try:
            timings = load.unary(server.grpc, traffic, seconds)
        except (RuntimeError, OSError) as error:
            error.add_note(f"The server's log ends:\n{server.log.read_text()[-3000:]}")
            raise
        client, front = time.thread_time() - client, server.cpu_seconds()[0] - front
        total, elapsed = rows * len(timings.latencies), timings.seconds
        batch = total / max(runs() - runs_before, 1)
        return Sample(total / elapsed, batch, client / elapsed, front / elapsed)

    return run


def direct(calls: Sequence[Callable[[], Array]], tolerance: float) -> Side:
    """Each call runs one batch. Checking its answer is not counted in its time."""
    expected = [call() for call in calls]

    def run(seconds: float) -> Sample:
        turns, rows, count, elapsed = itertools.cycle(zip(calls, expected, strict=True)), 0, 0, 0.0
        while elapsed < seconds:
            (call, right), start = next(turns), time.perf_counter()
            got = call()
            elapsed += time.perf_counter() - start
            answers.check(got, right, tolerance)
            rows, count = rows + len(got), count + 1
        return Sample(rows / elapsed, rows / count)

    return run


def measure(comparison: Comparison, schedule: Schedule) -> Figure:
    sides = (comparison.ours, comparison.baseline)
    # Twice, since a first call that compiles or captures can take the whole of a turn.
    for side in sides * 2:
        side(schedule.seconds / 2)
    samples: tuple[list[Sample], list[Sample]] = ([], [])
    for number in range(schedule.rounds):
        for index in (1, 0) if number % 2 else (0, 1):
            samples[index].append(sides[index](schedule.seconds))
    middles = [Sample(*map(statistics.median, zip(*each, strict=True))) for each in samples]
    rates = [column(each, "rate") for each in samples]
    return Figure(comparison.name, comparison.target, ratio(*rates), *middles)
