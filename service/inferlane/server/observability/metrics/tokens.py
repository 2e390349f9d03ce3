"""The metrics of text models, and of any model that batches by length."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from inferlane.core.model_metrics import Kind
from inferlane.core.request import Servable
from inferlane.core.statistics import LATENCY_BUCKETS, Durations, Tokens
from inferlane.core.text_models import GENERATE
from inferlane.server.observability.metrics.exposition import Histogram, Metric

_Table = dict[str, tuple[Kind, str, Callable[[Servable], float | Histogram]]]


def _padding_ratio(tokens: Tokens) -> float:
    return tokens.padding / (tokens.prompt + tokens.padding + tokens.generated or 1)


def _histogram(durations: Durations) -> Histogram:
    return Histogram(LATENCY_BUCKETS, durations.counts, durations.seconds)


_FOR_ALL: _Table = {
    "inferlane_prompt_tokens_total": (
        Kind.COUNTER,
        "Tokens read, without padding",
        lambda model: model.statistics.tokens.prompt,
    ),
    "inferlane_padding_tokens_total": (
        Kind.COUNTER,
        "Tokens of padding that the model computed",
        lambda model: model.statistics.tokens.padding,
    ),
    "inferlane_padding_ratio": (
        Kind.GAUGE,
        "The share of padding in all tokens since the load",
        lambda model: _padding_ratio(model.statistics.tokens),
    ),
    "inferlane_requests_running": (
        Kind.GAUGE,
        "Requests in a running batch",
        lambda model: model.backlog().running,
    ),
    "inferlane_requests_waiting": (
        Kind.GAUGE,
        "Requests that wait to join a batch",
        lambda model: model.backlog().requests,
    ),
}
_FOR_GENERATION: _Table = {
    "inferlane_generation_tokens_total": (
        Kind.COUNTER,
        "Tokens generated",
        lambda model: model.statistics.tokens.generated,
    ),
    "inferlane_time_to_first_token_seconds": (
        Kind.HISTOGRAM,
        "Time from a request's arrival to its first token",
        lambda model: _histogram(model.statistics.tokens.first_token),
    ),
    "inferlane_inter_token_latency_seconds": (
        Kind.HISTOGRAM,
        "Time from one token of a request to its next",
        lambda model: _histogram(model.statistics.tokens.token_gap),
    ),
    "inferlane_kv_cache_used_bytes": (
        Kind.GAUGE,
        "Bytes of the cache that running requests hold",
        lambda model: model.backlog().cache_bytes,
    ),
}


def token_metrics(models: Sequence[tuple[Mapping[str, str], Servable]]) -> Iterator[Metric]:
    counting = [(labels, model) for labels, model in models if model.spec.counts_tokens]
    generating = [(labels, m) for labels, m in counting if m.spec.signature.task == GENERATE]
    for table, chosen in ((_FOR_ALL, counting), (_FOR_GENERATION, generating)):
        for name, (kind, description, read) in table.items():
            yield Metric(name, kind, description, [(labels, read(m)) for labels, m in chosen])
