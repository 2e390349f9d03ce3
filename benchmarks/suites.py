"""The comparisons. Each prints Markdown tables."""

import contextlib
import json
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks import chart, direct, load, models, workloads
from benchmarks.measure import Schedule, column, middle, ratio, sampler
from benchmarks.servers import EMPTY, OURS, TRITON, Server, serving
from benchmarks.workloads import IMAGE, SMALL, WORKLOADS, adding

_IDLE_SECONDS = 10


class Run(NamedTuple):
    schedule: Schedule
    peers: list[str]
    scratch: Path
    repository: Path  # of the workloads
    only: str
    chart: Path | None
    startup_repository: Path | None

    @contextlib.contextmanager
    def pair(self, repository: Path) -> Iterator[list[Server]]:
        """inferlane, and then Triton if it is installed."""
        with contextlib.ExitStack() as stack:
            names = [OURS, *([TRITON] if TRITON in self.peers else [])]
            yield [stack.enter_context(serving(name, repository)) for name in names]


def against_triton(run: Run) -> None:
    headings = ("Requests/s", "p50, ms", "p99, ms", "CPU a request, us", "No server, /s")
    _head("Workload", "Times Triton", *headings)
    ratios = {}
    with run.pair(run.repository) as servers:
        for name, workload in WORKLOADS.items():
            if run.only not in name:
                continue
            results = run.schedule.compare([(server, workload) for server in servers])
            if len(results) > 1:
                ratios[name] = ratio(*(column(samples, "rate") for samples in results))
            typical = [middle(samples) for samples in results]
            batch = workload.in_flight if workload.x.ndim > 1 else 1
            _row(
                name,
                ratios.get(name, ""),
                " / ".join(f"{sample.rate:.0f}" for sample in typical),
                " / ".join(f"{sample.p50 * 1e3:.2f}" for sample in typical),
                " / ".join(f"{sample.p99 * 1e3:.2f}" for sample in typical),
                " / ".join(f"{sample.cpu * 1e6:.0f}" for sample in typical),
                f"{direct.rate(workload.direct, batch, run.schedule.seconds / 4):.0f}",
            )
        firsts = run.schedule.compare([(server, workloads.streaming(1)) for server in servers])
    print("\nEach pair is inferlane / Triton.")
    print("First token, ms:", " / ".join(f"{middle(s).first * 1e3:.2f}" for s in firsts))
    if alike := [value.median for name, value in ratios.items() if "merged" not in name]:
        print(f"Geometric mean without merging: {statistics.geometric_mean(alike):.2f}")
    if run.chart and ratios:
        run.chart.write_text(chart.draw(ratios, TRITON))


def against_python_servers(run: Run) -> None:
    headings = ("Requests/s", "p50, ms", "p99, ms", "CPU a request, us", "PSS, MB")
    _head("Server", "Protocol", "inferlane's multiple", *headings)
    repository = models.write_many(run.scratch / "one", 1)
    with serving(OURS, repository) as ours, contextlib.ExitStack() as stack:
        names = [EMPTY, *(name for name in run.peers if name != TRITON)]
        others = [stack.enter_context(serving(name, repository)) for name in names]
        for protocol, way in (("gRPC", load.unary), ("HTTP", load.http)):
            servers = [ours, *(s for s in others if (s.name == "LitServe") == (way is load.http))]
            workload = adding("add", SMALL, 1, 32, run=way)
            results = run.schedule.compare([(server, workload) for server in servers])
            for server, samples in zip(servers, results, strict=True):
                typical = middle(samples)
                _row(
                    *(server.name, protocol),
                    ""
                    if server is ours
                    else ratio(*(column(s, "rate") for s in (results[0], samples))),
                    *(
                        f"{typical.rate:.0f}",
                        f"{typical.p50 * 1e3:.2f}",
                        f"{typical.p99 * 1e3:.2f}",
                    ),
                    *(f"{typical.cpu * 1e6:.0f}", f"{server.pss() / 1e6:.0f}"),
                )
            if way is load.unary:
                over_floor = ratio(*(column(samples, "front_cpu") for samples in results[:2]))
    print(f"\nFront-end CPU for a gRPC request, over the empty handler's: {over_floor}")


def examples(run: Run) -> None:
    _head("Example", "Requests/s", "Mean batch", "Times no server", "Times Triton")
    sentiment = models.copy_example(run.scratch / "sentiment", "sentiment")
    workload = workloads.text(
        "sentiment", direct.SENTENCE.encode(), direct.sentiment(), ("TEXT", "SCORE")
    )
    with run.pair(sentiment) as servers:
        _example(run, "DistilBERT", servers, workload, "classifier")
    vision = models.copy_example(run.scratch / "vision", "image_classification")
    workload = workloads.text("classify", direct.photo(), direct.resnet(vision), ("JPEG", "SCORES"))
    with serving(OURS, vision) as ours:  # the pip build of Triton has no pytorch backend
        _example(run, "ResNet-18", [ours], workload, "resnet")


def _example(
    run: Run, name: str, servers: list[Server], workload: workloads.Workload, heaviest: str
) -> None:
    seconds = run.schedule.seconds * 3  # a batch takes a good part of a second
    runs = [sampler(server, workload, seconds) for server in servers]
    rounds = []
    for _ in range(run.schedule.rounds):
        rates = [sample().rate for sample in runs]
        (counts,) = json.loads(servers[0].get(f"/v2/models/{heaviest}/stats"))["model_stats"]
        batch = round(counts["inference_count"] / counts["execution_count"])
        rounds.append((rates[0], direct.rate(workload.direct, batch, seconds), *rates[1:]))
    ours, *others = zip(*rounds, strict=True)
    ratios = [ratio(ours, other) for other in others]
    _row(name, f"{statistics.median(ours):.1f}", batch, *[*ratios, ""][:2])


def startup(run: Run) -> None:
    _head("Server", "Seconds to ready", "PSS, MB")
    found: dict[str, list[tuple[float, float]]] = {}
    for _ in range(run.schedule.rounds):
        for name in (OURS, *({TRITON} & set(run.peers))):
            with serving(name, run.startup_repository or run.repository) as server:
                found.setdefault(name, []).append((server.startup_seconds, server.pss() / 1e6))
    columns = {name: list(zip(*rounds, strict=True)) for name, rounds in found.items()}
    for name, (seconds, megabytes) in columns.items():
        _row(name, f"{statistics.median(seconds):.2f}", f"{statistics.median(megabytes):.0f}")
    if TRITON in columns:
        _row("Ratio", *map(ratio, columns[OURS], columns[TRITON]))


def scale(run: Run) -> None:
    _head("Case", "Base case", "CPU for a byte or a request, over the base case's")
    few, many = (models.write_many(run.scratch / str(count), count) for count in (10, 100))
    small, image = adding("add", SMALL, 1, 32), adding("add", IMAGE, 1, 4)
    with serving(OURS, few) as server, serving(OURS, many) as crowded:
        for name, base_name, base, case, size in (
            ("6 MB", "600 kB", image, (server, adding("add", IMAGE * 10, 1, 4)), 10),
            ("60 MB", "600 kB", image, (server, adding("add", IMAGE * 100, 1, 4)), 100),
            ("320 in flight", "32", small, (server, small._replace(in_flight=320)), 1),
            ("100 models", "10", small, (crowded, small), 1),
        ):
            before, after = run.schedule.compare([(server, base), case])
            costs = [cpu / size for cpu in column(after, "cpu")]
            _row(name, base_name, ratio(costs, column(before, "cpu")))
        idle = crowded.cpu_seconds()[1]
        time.sleep(_IDLE_SECONDS)
        share = (crowded.cpu_seconds()[1] - idle) / _IDLE_SECONDS
    print(f"\nIdle with 100 models: {share:.2%} of a core")


SUITES = {
    "triton": against_triton,
    "python": against_python_servers,
    "startup": startup,
    "scale": scale,
    "examples": examples,
}


def _head(*headings: str) -> None:
    print()
    _row(*headings)
    print("|---" * len(headings) + "|")


def _row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
