"""The comparisons with other servers and with larger loads. Each prints Markdown."""

import contextlib
import functools
import json
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import chart, direct, load, models, workloads
from benchmarks.measure import Ratio, Sample, column, middle, ratio, ratio_of, sampler
from benchmarks.run import Run
from benchmarks.servers import EMPTY, OURS, TRITON, Server, serving
from benchmarks.tables import head, row
from benchmarks.verdict import Verdict
from benchmarks.workloads import LARGE, MERGED, SMALL, WORKLOADS, Workload, adding

_IDLE_SECONDS = 10
_COSTS = {"p99": "p99 latency", "cpu": "CPU a request"}


def against_triton(run: Run) -> None:
    if not (chosen := run.chosen(WORKLOADS)):
        return
    repository = models.write_workloads(run.scratch, [each.model for each in chosen.values()])
    verdict, ratios, by_round = Verdict(run.schedule.rounds), {}, []
    with _pair(run, repository) as servers:
        print("\nEach ratio is inferlane's figure over Triton's.")
        head("Workload", "inferlane, requests/s", "Rate", *_COSTS.values())
        for name, workload in chosen.items():
            ours, *others = run.schedule.compare([(server, workload) for server in servers])
            cells = _judged(verdict, name, ours, others[0]) if others else ["", "", ""]
            row(name, f"{middle(ours).rate:,.0f}", *cells)
            for theirs in others:
                ratios[name] = ratio_of("rate", ours, theirs)
                if name != MERGED:
                    by_round.append(np.divide(column(ours, "rate"), column(theirs, "rate")))
        if len(by_round) > 1:
            means = [statistics.geometric_mean(each) for each in zip(*by_round, strict=True)]
            mean = Ratio(statistics.median(means), min(means), max(means))
            print(f"\nThe geometric mean of {len(by_round)} rates is {mean}.")
            if MERGED in ratios:
                print("It leaves out the merged row, which needs a setting that Triton lacks.")
        if ratios and any(each.responses > 1 for each in chosen.values()):
            _first_response(run, servers, verdict)
    print(verdict)
    if run.chart and ratios:
        run.chart.write_text(chart.draw(ratios, TRITON))


def _first_response(run: Run, servers: list[Server], verdict: Verdict) -> None:
    lone = workloads.streaming(models.LONG_STREAM, 1)
    ours, theirs = run.schedule.compare([(server, lone) for server in servers])
    times = verdict.cost("a lone stream", "first response", ratio_of("first", ours, theirs))
    milliseconds = middle(ours).first * 1e3
    print(f"\nA lone stream's first response takes {milliseconds:.2f} ms, {times} of Triton's.")


def against_python_servers(run: Run) -> None:
    print("\nEach ratio is inferlane's figure over the other's, for x + 1 with 32 in flight.")
    head("Server", "Its requests/s", "Rate", *_COSTS.values())
    repository, verdict = models.write_many(run.scratch, 1), Verdict(run.schedule.rounds)
    grpc, http = (adding("add", SMALL, 1, 32, run=way) for way in (load.unary, load.http))
    constant = np.broadcast_to(np.arange(1, SMALL + 1), grpc.inputs.shape)
    for name in (EMPTY, *(name for name in run.peers if name != TRITON)):
        protocol, workload = ("HTTP", http) if name == "LitServe" else ("gRPC", grpc)
        its_workload = workload._replace(answers=lambda: constant) if name == EMPTY else workload
        with serving(OURS, repository) as server, serving(name, repository) as peer:
            ours, theirs = run.schedule.compare([(server, workload), (peer, its_workload)])
        case = f"{name} ({protocol})"
        row(case, f"{middle(theirs).rate:,.0f}", *_judged(verdict, case, ours, theirs))
        if name == EMPTY:
            floor = ratio_of("front_cpu", ours, theirs)
    print(f"\nThe front end's CPU for a gRPC request is {floor} times the empty handler's.")
    print(verdict)


def examples(run: Run) -> None:
    head("Example", "Requests/s", "Mean batch", "Times no server", "Times Triton")
    verdict = Verdict(run.schedule.rounds)

    def compare(
        name: str, servers: list[Server], workload: Workload, model: direct.Model, heaviest: str
    ) -> None:
        seconds = run.schedule.seconds * 3  # a batch takes a good part of a second

        def batch() -> int:
            (counts,) = json.loads(servers[0].get(f"/v2/models/{heaviest}/stats"))["model_stats"]
            return round(counts["inference_count"] / counts["execution_count"])

        samplers = [sampler(server, workload, seconds) for server in servers]
        runs = [lambda sample=sample: sample().rate for sample in samplers]
        runs.insert(1, lambda: direct.rate(model, batch(), seconds))
        ours, *others = run.schedule.take_turns(runs)
        ratios = [
            verdict.rate(f"{name} against {other}", ratio(ours, theirs))
            for other, theirs in zip(("no server", TRITON), others, strict=False)
        ]
        row(name, f"{statistics.median(ours):.1f}", batch(), *[*ratios, ""][:2])

    repository = models.copy_example(run.scratch / "sentiment", "sentiment")
    model = direct.sentiment()
    workload = workloads.repeating("sentiment", direct.SENTENCE.encode(), model, ("TEXT", "SCORE"))
    with _pair(run, repository) as servers:
        compare("DistilBERT, one sentence repeated", servers, workload, model, "classifier")
    repository = models.copy_example(run.scratch / "vision", "image_classification")
    model = direct.resnet(repository)
    workload = workloads.repeating("classify", direct.photo(), model, ("JPEG", "SCORES"))
    with serving(OURS, repository) as ours:  # the pip build of Triton has no pytorch backend
        compare("ResNet-18, one JPEG repeated", [ours], workload, model, "resnet")
    print(verdict)


def startup(run: Run) -> None:
    repository = run.startup_repository or models.write_workloads(run.scratch)

    def start(name: str) -> tuple[float, float]:
        with serving(name, repository) as server:
            return server.startup_seconds, server.pss() / 1e6

    names, verdict = _pair_names(run), Verdict(run.schedule.rounds)
    for name in names:
        start(name)  # so that each finds its files in the page cache
    results = run.schedule.take_turns([functools.partial(start, name) for name in names])
    columns = [list(zip(*rounds, strict=True)) for rounds in results]
    head("Server", "Seconds to ready", "Memory (PSS), MB")
    for name, (seconds, megabytes) in zip(names, columns, strict=True):
        row(name, f"{statistics.median(seconds):.2f}", f"{statistics.median(megabytes):.0f}")
    if TRITON in names:
        ratios = zip(("time", "memory"), map(ratio, *columns), strict=True)
        row("inferlane over Triton", *(verdict.cost("start-up", *each) for each in ratios))
    print(verdict)


def scale(run: Run) -> None:
    head("Case", "Base case", "CPU for a byte or a request, over the base case's")
    few, many = (models.write_many(run.scratch / str(count), count) for count in (10, 100))
    small, large = adding("add", SMALL, 1, 32), adding("add", LARGE, 1, 4)
    verdict = Verdict(run.schedule.rounds)
    with serving(OURS, few) as server, serving(OURS, many) as crowded:
        for name, base_name, base, case, size in (
            ("6 MB", "600 kB", large, (server, adding("add", LARGE * 10, 1, 4)), 10),
            ("60 MB", "600 kB", large, (server, adding("add", LARGE * 100, 1, 4)), 100),
            ("320 in flight", "32", small, (server, small._replace(in_flight=320)), 1),
            ("1 model called of 100", "1 of 10", small, (crowded, small), 1),
        ):
            before, after = run.schedule.compare([(server, base), case])
            growth = ratio([cpu / size for cpu in column(after, "cpu")], column(before, "cpu"))
            row(name, base_name, verdict.cost(f"{name} against {base_name}", "CPU", growth))
        idle = crowded.cpu_seconds()[1]
        time.sleep(_IDLE_SECONDS)
        share = (crowded.cpu_seconds()[1] - idle) / _IDLE_SECONDS
    print(f"\nWith 100 idle models, the server and its workers use {share:.2%} of a core.")
    print(verdict)


def _judged(verdict: Verdict, case: str, ours: list[Sample], theirs: list[Sample]) -> list[Ratio]:
    return [
        verdict.rate(case, ratio_of("rate", ours, theirs)),
        *(verdict.cost(case, name, ratio_of(cost, ours, theirs)) for cost, name in _COSTS.items()),
    ]


def _pair_names(run: Run) -> list[str]:
    """inferlane, and then Triton if it is installed."""
    return [OURS, TRITON] if TRITON in run.peers else [OURS]


@contextlib.contextmanager
def _pair(run: Run, repository: Path) -> Iterator[list[Server]]:
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(serving(name, repository)) for name in _pair_names(run)]
