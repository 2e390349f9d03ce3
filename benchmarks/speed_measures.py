"""Runs inferlane with and without each of its speed measures.

The product has no switch for them, so a measure is turned off in a temporary copy of the source.
To add or remove one, change `MEASURES` and nothing else.
"""

import shutil
from pathlib import Path
from typing import NamedTuple

import inferlane
from benchmarks import load, models
from benchmarks.measure import ratio_of
from benchmarks.run import Run
from benchmarks.servers import OURS, serving
from benchmarks.tables import head, row
from benchmarks.verdict import Verdict
from benchmarks.workloads import SMALL, WORKLOADS, Workload, adding, streaming

PACKAGE = Path(inferlane.__file__).parent

_COSTS = {"first": "first response", "p99": "p99 latency"}
_WORKLOADS = WORKLOADS | {
    "x + 1, 4 in flight": adding("add", SMALL, 1, 4),
    "x + 1, 4 on a stream": adding("add", SMALL, 1, 4, run=load.stream),
    "256 one-float responses, 1 in flight": streaming(models.LONG_STREAM, 1),
    "4 one-float responses": streaming(models.SHORT_STREAM, 4),
    "4 one-float responses, 1 in flight": streaming(models.SHORT_STREAM, 1),
}


class Measure(NamedTuple):
    title: str
    edits: dict[str, str]  # text that stands once in the package, and what turns it off
    meant_for: list[str]
    might_harm: list[str]

    def workloads(self) -> dict[str, Workload]:
        return {name: _WORKLOADS[name] for name in self.meant_for + self.might_harm}


MEASURES = {
    "yield": Measure(
        "The yield after a stream's second response",
        {"sleep(_GIVE_WAY_SECONDS)": "pass"},
        ["256 one-float responses, 1 in flight", "256 one-float responses"],
        ["4 one-float responses, 1 in flight", "4 one-float responses"],
    ),
    "sched-batch": Measure(
        "SCHED_BATCH",
        {"os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))": "pass"},
        ["x + 1, 32 in flight", "x + 1, JSON over HTTP", "4 BLS calls of x + 1"],
        ["x + 1, 1 in flight", "x + 1, 600 kB", "256 one-float responses, 1 in flight"],
    ),
    "grpc-flag": Measure(
        "The private grpc flag",
        {'hasattr(_FLAGS, "buffer_hint")': "False"},
        ["256 one-float responses", "x + 1, on a stream"],
        ["256 one-float responses, 1 in flight", "x + 1, 4 on a stream"],
    ),
    "poller": Measure(
        "Pinning gRPC's polling thread to the loop's core",
        {"self._poller.pin_to_loop()": "pass"},
        ["256 one-float responses", "256 one-float responses, 1 in flight"],
        ["x + 1, on a stream", "4 one-float responses"],
    ),
    "acceptors": Measure(
        "Accepting several gRPC calls in one turn",
        {"_Server if IS_POSSIBLE else _AioServer": "_AioServer"},
        ["x + 1, 32 in flight", "batched MLP"],
        ["x + 1, 1 in flight", "x + 1, 4 in flight"],
    ),
    "short-write": Measure(
        "Writing an HTTP answer without a response object",
        {"http.keep_alive and http.version == HttpVersion11": "False"},
        ["x + 1, JSON over HTTP"],
        [],
    ),
    "early-write": Measure(
        "Writing to a worker before the loop's turn ends",
        {"Channel._to_flush = written": "pass"},
        ["3 steps of x + 1", "4 BLS calls of x + 1"],
        ["x + 1, 32 in flight", "x + 1, 1 in flight"],
    ),
    "leases": Measure(
        "Direct BLS calls",
        {"if callee.streak <= callee.needed:": "if True:"},
        ["4 BLS calls of x + 1"],
        [],
    ),
}


def compare(run: Run) -> None:
    for name in run.measures:
        measure, scratch = MEASURES[name], run.scratch / name
        if not (chosen := run.chosen(measure.workloads())):
            continue
        repository = scratch / "models"
        models.write_workloads(repository, [each.model for each in chosen.values()])
        # Both sides run from a copy, so that the edit is all that differs.
        intact = copy_source(scratch / "on", {})
        edited = copy_source(scratch / "off", measure.edits)
        verdict = Verdict(run.schedule.rounds, measure.title)
        with (
            serving(OURS, repository, source=intact) as on,
            serving(OURS, repository, source=edited) as off,
        ):
            print(f"\n{measure.title}: each ratio is the figure with it over the figure without.")
            head("Workload", "Rate", "Median time to the first response", "p99 latency")
            for case, workload in chosen.items():
                samples = run.schedule.compare([(on, workload), (off, workload)])
                rate = verdict.rate(case, ratio_of("rate", *samples))
                costs = [verdict.cost(case, _COSTS[c], ratio_of(c, *samples)) for c in _COSTS]
                row(case, rate, *costs)
        print(verdict)


def copy_source(root: Path, edits: dict[str, str]) -> Path:
    """An edit names no file, so it still applies after its code has moved."""
    shutil.copytree(PACKAGE, root / PACKAGE.name, ignore=shutil.ignore_patterns("__pycache__"))
    for old, new in edits.items():
        files = [file for file in root.rglob("*.py") for _ in range(file.read_text().count(old))]
        if len(files) != 1:
            raise LookupError(
                f"{old!r} must stand once in {PACKAGE}, but stands {len(files)} times. "
                f"Update MEASURES in {__file__}"
            )
        text = files[0].read_text().replace(old, new)
        compile(text, files[0], "exec")
        files[0].write_text(text)
    return root
