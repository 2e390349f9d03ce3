"""Gives each server the same texts in turn, and prints Markdown tables."""

import math
import statistics
from collections import defaultdict
from time import perf_counter, process_time
from typing import Any, NamedTuple

import numpy as np

from benchmarks.measure import column, in_turn, ratio_of
from benchmarks.run import Run
from benchmarks.servers import LLAMA_CPP, OURS
from benchmarks.tables import head, row
from benchmarks.text import contenders
from benchmarks.text.clients import Call
from benchmarks.text.contenders import Contender
from benchmarks.text.tasks import EMBED, GENERATE, Direct, Task
from benchmarks.verdict import Verdict

DIRECT = "direct calls"


class Work(NamedTuple):
    texts: list[str]
    tokens: int


class Sample(NamedTuple):
    rate: float  # of requests
    wall: float  # seconds for each token, like the next
    cpu: float
    p50: float = math.nan
    first: float = math.nan
    pause: float = math.nan  # the 99th percentile of the time between a stream's messages
    peak_rss: float = math.nan


class _Turn(NamedTuple):
    """One contender's turn in a round."""

    contender: Contender | None  # None for the direct calls, which give the right answers
    callers: int
    repeats: int = 1  # of the round's texts

    @property
    def name(self) -> str:
        return self.contender.name if self.contender else DIRECT


# For a number of callers, each contender's samples, one for each round.
Results = dict[int, dict[str, list[Sample]]]


def compare(run: Run) -> None:
    """Ten times the callers take Triton minutes, so a peer gets them only if it is named."""
    only, servers, rounds = run.only, run.text_servers, run.schedule.rounds
    names = [name for name in contenders.installed() if name in servers or not servers]
    print(f"\nText servers: {', '.join(names)}")
    if LLAMA_CPP in names:
        print("conda-forge builds llama.cpp without AVX, so a build of your own may be faster.")
    chosen = {
        task: [callers for callers in _loads(task) if only in _title(task, callers)]
        for task in (EMBED, GENERATE)
    }
    if not any(chosen.values()):
        titles = "; ".join(_title(task, callers) for task in chosen for callers in _loads(task))
        print(f"No text workload has {only!r} in its name. They are: {titles}")
        return
    verdict = Verdict(rounds)
    for task, loads in chosen.items():
        if loads:
            direct = task.load_direct(task.model)
            with contenders.serving(task, names) as field:
                results = race(task, direct, field, loads, servers or [OURS], rounds)
            _print_rates(task, results, verdict)
            _print_growth(task, results, verdict)
    print(verdict)


def measure(task: Task, contender: Contender, work: Work, callers: int) -> tuple[Sample, list[Any]]:
    """Also returns the answers, for the caller to check."""
    server, client = contender.server, contender.client
    calls = [Call(client.encode(contender.model, text)) for text in work.texts]
    try:
        server.reset_peak_rss()
        cpu_before = server.cpu_seconds()[1]
        client.transport(contender.port, client.path, calls, callers)
        cpu = server.cpu_seconds()[1] - cpu_before
        answers = [client.decode(call.messages) for call in calls]
    except Exception as error:
        error.add_note(f"This was {contender.name} on {_title(task, callers)}.")
        raise
    seconds = max(call.arrivals[-1] for call in calls) - calls[0].began
    gaps = np.concatenate([np.diff(call.arrivals) for call in calls])
    sample = Sample(
        rate=len(calls) / seconds,
        wall=seconds / work.tokens,
        cpu=cpu / work.tokens,
        p50=statistics.median(call.arrivals[-1] - call.began for call in calls),
        first=statistics.median(call.arrivals[0] - call.began for call in calls),
        pause=np.percentile(gaps, 99) if gaps.size else math.nan,
        peak_rss=server.peak_rss(),
    )
    return sample, answers


def _loads(task: Task) -> list[int]:
    return [1, task.callers, task.callers * 10]


def _title(task: Task, callers: int) -> str:
    return f"{task.label}, {callers} caller{'s' * (callers > 1)}"


def race(
    task: Task,
    direct: Direct,
    field: list[Contender],
    loads: list[int],
    crowded: list[str],
    rounds: int,
) -> Results:
    """`crowded` names the servers that get ten times the callers."""
    alone, usual, tenfold = _loads(task)
    results: Results = defaultdict(lambda: defaultdict(list))

    def take_turns(texts: list[str], turns: list[_Turn]) -> list[Sample]:
        samples, answers = [], []
        for turn in turns:
            work = Work(texts * turn.repeats, direct.tokens(texts) * turn.repeats)
            if turn.contender:
                sample, got = measure(task, turn.contender, work, turn.callers)
                answers.append((turn, got))
            else:
                sample, expected = _call_directly(direct, work, min(turn.callers, task.batch))
            samples.append(sample)
        for turn, got in answers:
            try:
                task.check(got, expected * turn.repeats)
            except AssertionError as error:
                error.add_note(f"This was {turn.name} on {_title(task, turn.callers)}.")
                raise
        return samples

    def everyone(callers: int) -> list[_Turn]:
        return [_Turn(each, callers) for each in (None, *field)]

    turns_by_count = {}
    if alone in loads:
        turns_by_count[task.requests // 8] = everyone(alone)
    if usual in loads or tenfold in loads:
        turns_by_count[task.requests] = everyone(usual)
    if tenfold in loads:
        # The larger load repeats the texts, so that only the number of callers differs.
        repeats = max(2, math.ceil(tenfold / task.requests))
        turns_by_count[task.requests] += [
            _Turn(each, tenfold, repeats) for each in field if each.server.name in crowded
        ]
    take_turns(task.texts(2, -1), everyone(2))  # to warm up
    for seed in range(rounds):
        for count, turns in turns_by_count.items():
            order = list(in_turn(turns, seed))
            for turn, sample in zip(order, take_turns(task.texts(count, seed), order), strict=True):
                results[turn.callers][turn.name].append(sample)
    return results


def _call_directly(direct: Direct, work: Work, batch: int) -> tuple[Sample, list[Any]]:
    start, cpu_before = perf_counter(), process_time()
    answers = direct.answers(work.texts, batch)
    seconds, cpu = perf_counter() - start, process_time() - cpu_before
    return Sample(len(answers) / seconds, seconds / work.tokens, cpu / work.tokens), answers


def _print_rates(task: Task, results: Results, verdict: Verdict) -> None:
    times = {"p50": "median latency"}
    if task.name == "generate":
        times = {"first": "first token", "pause": "longest pauses (p99)"}
    headings = [f"{label.capitalize()}, ms" for label in times.values()]
    head("Workload", "Server", "Tokens/s", "inferlane's rate over it", *headings)
    for callers, found in results.items():
        for name, samples in found.items():
            speed = ""
            if name != OURS and OURS in found:
                case, ours = f"{_title(task, callers)} against {name}", found[OURS]
                speed = str(verdict.rate(case, ratio_of("rate", ours, samples)))
                verdict.cost(case, "CPU", ratio_of("cpu", ours, samples))
                for each, label in times.items() if name != DIRECT else ():
                    verdict.cost(case, label, ratio_of(each, ours, samples))
            tokens = statistics.median(1 / sample.wall for sample in samples)
            row(
                *(_title(task, callers), name, _figure(tokens), speed),
                *(_figure(statistics.median(column(samples, each)) * 1e3) for each in times),
            )


def _print_growth(task: Task, results: Results, verdict: Verdict) -> None:
    _, usual, tenfold = _loads(task)
    if not results.get(tenfold):
        return
    head(f"{_title(task, tenfold)} over {usual}", "CPU a token", "Time a token", "Peak RSS, MB")
    for name, after in results[tenfold].items():
        before = results[usual][name]
        costs = [ratio_of(cost, after, before) for cost in ("cpu", "wall")]
        if name == OURS:
            verdict.cost(f"{_title(task, tenfold)} against {usual}", "time a token", costs[1])
        # Allocators keep what the larger load took, so only the first round shows the smaller's.
        peaks = max(column(after, "peak_rss")), before[0].peak_rss
        row(name, *costs, " / ".join(f"{peak / 1e6:.0f}" for peak in peaks))


def _figure(value: float) -> str:
    return "" if math.isnan(value) else f"{value:.0f}" if value >= 100 else f"{value:.3g}"
