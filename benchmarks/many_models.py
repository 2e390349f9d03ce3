"""What a repository of many small models costs: on demand, and all loaded at the start."""

import compileall
import functools
import json
import random
import statistics
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks import load, models
from benchmarks.measure import ratio
from benchmarks.run import Run
from benchmarks.servers import OURS, Server, serving
from benchmarks.tables import head, row
from benchmarks.verdict import Verdict
from benchmarks.workloads import SMALL, adding

TENANTS, MEGABYTES, MAX_LOADED, CALLERS, SMALL_MODELS = 1000, 20, 8, 16, 12
ON_DEMAND = "--model-control-mode=on-demand"

_LOADS_IN_A_ROUND = 10
_REQUEST = {"inputs": [{"name": "X", "datatype": "FP32", "shape": [SMALL], "data": [1] * SMALL}]}


def compare(run: Run) -> None:
    baseline, verdict = _check_out(run.baseline, run.scratch), Verdict(run.schedule.rounds)
    churn(models.write_tenants(run.scratch / "tenants", TENANTS, MEGABYTES), run.schedule.seconds)
    head("Work", "Now", f"At {run.baseline}", "Ratio")

    def report(case: str, unit: str, scale: float, ours: list[float], theirs: list[float]) -> None:
        medians = [f"{statistics.median(each) * scale:,.1f} {unit}" for each in (ours, theirs)]
        row(case, *medians, verdict.cost(case, unit, ratio(ours, theirs)))

    first_requests = _first_requests(run, baseline)
    report("A first request now, and a load then", "ms", 1e3, *first_requests)
    repository = models.write_small(run.scratch / "small", SMALL_MODELS)
    starts = [functools.partial(_start, repository, source) for source in (None, baseline)]
    starts[0]()  # so that the packages are in the page cache
    ours, theirs = (list(zip(*each, strict=True)) for each in run.schedule.take_turns(starts))
    case = f"{SMALL_MODELS} torch and scikit-learn models"
    report(f"{case}, time to ready", "s", 1, ours[0], theirs[0])
    report(f"{case}, PSS", "MB", 1e-6, ours[1], theirs[1])
    print(verdict)


def churn(repository: Path, seconds: float) -> None:
    """The callers go through all the models in a shuffled order, so each request needs a load."""
    names = sorted(path.name for path in repository.iterdir())
    random.Random(0).shuffle(names)
    workload = adding("", SMALL, 1, CALLERS)
    x = workload.inputs[:1]
    workload = workload._replace(inputs=x, answers=lambda: x + 1)
    traffic = [workload._replace(model=name).traffic(OURS)[0] for name in names]
    with serving(OURS, repository, ON_DEMAND, f"--max-loaded-models={MAX_LOADED}") as server:
        done, peak = threading.Event(), [0]

        def watch() -> None:
            while not done.wait(0.25):
                peak.append(server.pss())

        (watcher := threading.Thread(target=watch)).start()
        try:
            timings = load.unary(server.grpc, traffic, seconds)  # it raises at the first error
        finally:
            done.set()
            watcher.join()
    count = len(timings.latencies)
    print(
        f"\n{len(names):,} models of {MEGABYTES} MB, at most {MAX_LOADED} loaded, "
        f"{CALLERS} callers:\nready in {server.startup_seconds:.1f} s; {count:,} requests with "
        f"no error, {count / timings.seconds:.0f} a second; peak PSS {max(peak) / 1e6:.0f} MB."
    )


def _first_requests(run: Run, baseline: Path) -> list[list[float]]:
    """Each time is the median of several, with a model that has never been loaded."""
    repository = models.write_many(
        run.scratch / "many", run.schedule.rounds * _LOADS_IN_A_ROUND + 1
    )
    names = [path.name for path in repository.iterdir()]
    explicit = "--model-control-mode=explicit"
    with (
        serving(OURS, repository, ON_DEMAND) as ours,
        serving(OURS, repository, explicit, source=baseline) as theirs,
    ):

        def timer(server: Server, path: str, body: object) -> Callable[[], float]:
            unused = iter(names)

            def once() -> float:
                began = time.perf_counter()
                server.get(path.format(next(unused)), json.dumps(body).encode())
                return time.perf_counter() - began

            once()
            return lambda: statistics.median(once() for _ in range(_LOADS_IN_A_ROUND))

        timers = [
            timer(ours, "/v2/models/{}/infer", _REQUEST),
            timer(theirs, "/v2/repository/models/{}/load", {}),
        ]
        return run.schedule.take_turns(timers)


def _start(repository: Path, source: Path | None) -> tuple[float, int]:
    """The PSS is read once each model has answered, and while the fork servers are still there."""
    with serving(OURS, repository, source=source) as server:
        for path in repository.iterdir():
            server.get(f"/v2/models/{path.name}/infer", json.dumps(_REQUEST).encode())
        return server.startup_seconds, server.pss()


def _check_out(revision: str, scratch: Path) -> Path:
    root = Path(__file__).parents[1]
    archive = subprocess.run(
        ["git", "-C", root, "archive", "--end-of-options", revision, "service"],
        stdout=subprocess.PIPE,
        check=True,
    )
    subprocess.run(["tar", "-x", "-C", scratch], input=archive.stdout, check=True)
    compileall.compile_dir(scratch / "service", quiet=1)
    return scratch / "service"
