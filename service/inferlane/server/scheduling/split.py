"""Shares the calls that name no version among a model's versions, by their weights."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Mapping

from inferlane.core.request import (
    SEQUENCE_END,
    SEQUENCE_START,
    Call,
    Deliver,
    Request,
    Response,
    Servable,
    common_gpu,
)
from inferlane.server.model_log import log_for_model

# Its multiples spread evenly, and fall into step with no pattern of callers, as a rota would.
_GOLDEN_RATIO = 0.6180339887498949
_MAX_SEQUENCES = 1 << 16
_POLL_SECONDS = 0.25


def choose(shares: Mapping[str, float], point: float) -> str:
    """The version in whose share of the line from 0 to 1 the point lies."""
    left = point * sum(shares.values())
    for version, share in shares.items():
        if (left := left - share) < 0:
            return version
    return [*shares][-1]


class Split(Servable):
    """The weighted versions take and give the same tensors. Each response says which answered.

    New weights make a new split, which takes over the table of open sequences. A sequence that is
    not in it began before there were weights, and so on what was then the newest version.
    """

    def __init__(self, versions: Mapping[str, Servable], weights: Mapping[str, float]) -> None:
        """`versions` are all that are served, oldest first. Some have a weight above 0."""
        named = [versions[version] for version in versions if version in weights]
        self.spec, self.statistics = named[-1].spec, named[-1].statistics
        self.workers = frozenset.intersection(*(each.workers for each in versions.values()))
        self.models = frozenset().union(*(each.models for each in versions.values()))
        self._versions = versions
        self._weights = {v: weight for v, weight in weights.items() if weight and v in versions}
        self._answered_unready: set[str] = set()
        self._left_out: set[str] = set()
        self._point = 0.0
        self._sequences: OrderedDict[int, str] = OrderedDict()  # by the hash of the id
        self._before_weights = [*versions][-1]

    def submit(self, request: Request, deliver: Deliver) -> Call:
        sequence_id, flags = request.header.correlation_id, request.header.flags
        key = hash(repr(sequence_id))
        if sequence_id and not flags & SEQUENCE_START and self._keeps_sequences(key):
            version = self._version_of(key)
        else:
            version = self.choose()

        def deliver_named(response: Response) -> None:
            response.version = version
            deliver(response)

        call = self._versions[version].submit(request, deliver_named)
        if sequence_id and flags & SEQUENCE_START and (former := self._version_of(key)) != version:
            self._versions[former].give_up_sequence(request)
        if sequence_id and (flags & SEQUENCE_START or key in self._sequences):
            self._sequences.pop(key, None)
            if not flags & SEQUENCE_END:
                self._sequences[key] = version
            if len(self._sequences) > _MAX_SEQUENCES:  # the oldest was surely abandoned
                self._sequences.popitem(last=False)
        return call

    def choose(self) -> str:
        """With no version ready, requests wait in the queues, as they would without weights."""
        self._point = (self._point + _GOLDEN_RATIO) % 1
        return choose(self._ready_shares() or self._weights, self._point)

    async def watch(self) -> None:
        """Asks until it is cancelled, since a model's own `is_ready` announces no change."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await self.is_ready()

    async def is_ready(self) -> bool:
        answers = await asyncio.gather(*(self._versions[v].is_ready() for v in self._weights))
        pairs = zip(self._weights, answers, strict=True)
        self._answered_unready = {version for version, is_ready in pairs if not is_ready}
        return bool(self._ready_shares())

    @property
    def is_idle(self) -> bool:
        return all(each.is_idle for each in self._versions.values())

    def input_gpu(self) -> int | None:
        return common_gpu(each.input_gpu() for each in self._versions.values())

    def take_over_from(self, predecessor: Servable) -> None:
        if isinstance(predecessor, Split):
            self._sequences = predecessor._sequences
            self._before_weights = predecessor._before_weights
        else:
            self._before_weights = predecessor.spec.version

    async def drained(self) -> None:
        pass  # its versions hold the requests

    def _version_of(self, key: int) -> str:
        version = self._sequences.get(key, self._before_weights)
        return version if version in self._versions else [*self._versions][-1]

    def _keeps_sequences(self, key: int) -> bool:
        """A client may give a stateless model ids that it never starts."""
        return key in self._sequences or bool(self.spec.sequences or self.spec.steps)

    def _ready_shares(self) -> dict[str, float]:
        shares = {
            version: weight
            for version, weight in self._weights.items()
            if self._versions[version].is_up and version not in self._answered_unready
        }
        if (left_out := self._weights.keys() - shares.keys()) != self._left_out:
            for version in sorted(left_out - self._left_out):
                text = f"version {version} is not ready, so it gets no share of the calls"
                log_for_model(self.spec.name, logging.WARNING, text)
            for version in sorted(self._left_out - left_out):
                text = f"version {version} is ready, and has its share of the calls again"
                log_for_model(self.spec.name, logging.INFO, text)
            self._left_out = left_out
        return shares
