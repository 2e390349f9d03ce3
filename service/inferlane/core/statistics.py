"""What a model has done since it was loaded. Recording a request is a few additions."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum
from time import monotonic
from typing import NamedTuple

# Upper bounds, in seconds.
LATENCY_BUCKETS = (
    *(0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5),
    *(1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0),
)


class Failure(str, Enum):
    """Triton's reasons."""

    BACKEND = "BACKEND"
    REJECTED = "REJECTED"
    CANCELED = "CANCELED"
    OTHER = "OTHER"

    def __str__(self) -> str:  # as StrEnum would, which a worker's Python 3.10 lacks
        return self.value


class Backlog(NamedTuple):
    requests: int  # accepted, and not yet running
    nbytes: int  # the input bytes of all accepted, unanswered requests
    running: int = 0
    cache_bytes: int = 0  # of keys and values, for a model that generates text


class Usage(NamedTuple):
    """The tokens of one step of a model, as its worker counted them."""

    prompt_tokens: int = 0  # or, for any model that batches by length, positions along its axis
    padding_tokens: int = 0
    generated_tokens: int = 0
    first_token_seconds: tuple[float, ...] = ()  # since its request arrived, for each first token
    token_gap_seconds: tuple[float, ...] = ()  # since the one before, for each later token
    # An engine's state after the step.
    running: int = 0
    cache_bytes: int = 0


@dataclass(slots=True)
class Durations:
    """A histogram over `LATENCY_BUCKETS`."""

    counts: list[int] = field(default_factory=lambda: [0] * (len(LATENCY_BUCKETS) + 1))
    seconds: float = 0.0

    def add(self, durations: Iterable[float]) -> None:
        for seconds in durations:
            self.counts[bisect_left(LATENCY_BUCKETS, seconds)] += 1
            self.seconds += seconds


@dataclass(slots=True)
class Tokens:
    prompt: int = 0
    padding: int = 0
    generated: int = 0
    first_token: Durations = field(default_factory=Durations)
    token_gap: Durations = field(default_factory=Durations)

    def add(self, usage: Usage) -> None:
        self.prompt += usage.prompt_tokens
        self.padding += usage.padding_tokens
        self.generated += usage.generated_tokens
        self.first_token.add(usage.first_token_seconds)
        self.token_gap.add(usage.token_gap_seconds)


@dataclass(slots=True)
class Phases:
    """Seconds spent placing inputs, in the model, and copying outputs out."""

    input: float = 0.0
    infer: float = 0.0
    output: float = 0.0

    def add(self, input: float, infer: float, output: float) -> None:
        self.input += input
        self.infer += infer
        self.output += output


@dataclass(slots=True)
class Tally:
    count: int = 0
    seconds: float = 0.0

    def add(self, seconds: float) -> None:
        self.count += 1
        self.seconds += seconds


@dataclass(slots=True)
class Batches(Phases):
    """The executions of one size."""

    count: int = 0


@dataclass(slots=True)
class Statistics:
    latencies: list[int] = field(default_factory=lambda: [0] * (len(LATENCY_BUCKETS) + 1))
    success_seconds: float = 0.0
    last_success: float = 0.0  # on the monotonic clock
    rows: int = 0
    queue_seconds: float = 0.0
    compute: Phases = field(default_factory=Phases)
    failures: dict[Failure, int] = field(default_factory=lambda: dict.fromkeys(Failure, 0))
    failure_seconds: float = 0.0
    batches: dict[int, Batches] = field(default_factory=dict)  # by rows
    cache_hits: Tally = field(default_factory=Tally)
    cache_misses: Tally = field(default_factory=Tally)
    restarts: int = 0
    direct_calls: int = 0  # BLS calls that came straight from their caller's worker
    tokens: Tokens = field(default_factory=Tokens)
    # Each adds the direct calls that a worker has reported since it was last asked.
    late_sources: set[Callable[[], None]] = field(default_factory=set)

    @property
    def successes(self) -> int:
        return sum(self.latencies)

    @property
    def executions(self) -> int:
        return sum(batches.count for batches in self.batches.values())

    def catch_up(self) -> None:
        """Call it before reading the totals."""
        for source in self.late_sources:
            source()

    def succeeded(self, arrived: float, rows: int, ended: float = 0.0) -> None:
        """`ended` is now, unless the request is reported late."""
        now = ended or monotonic()
        if now > self.last_success:
            self.last_success = now
        self.success_seconds += now - arrived
        self.latencies[bisect_left(LATENCY_BUCKETS, now - arrived)] += 1
        self.rows += rows

    def failed(self, arrived: float, reason: Failure) -> None:
        self.failures[reason] += 1
        self.failure_seconds += monotonic() - arrived

    def executed(self, rows: int, input: float, infer: float, output: float) -> None:
        batches = self.batches.get(rows) or self.batches.setdefault(rows, Batches())
        batches.count += 1
        batches.add(input, infer, output)
