"""Chooses one request's next token from the model's logits."""

import collections
import math
import random
from collections.abc import Collection, Iterable

import torch

from inferlane.worker.runtimes.transformers.generation.parameters import SamplingParameters

_GREEDY_BELOW = 1e-5  # dividing by less could overflow


class Sampler:
    """Has a random generator of its own, so that other requests do not change its draws."""

    def __init__(
        self, parameters: SamplingParameters, prompt: Iterable[int], end_ids: Collection[int]
    ) -> None:
        self._parameters = parameters
        self._prompt = set(prompt) if parameters.repetition_penalty != 1 else set()
        self._end_ids = list(end_ids)
        # As text, since Random takes a negative number for its absolute value.
        self._random = random.Random(None if parameters.seed is None else str(parameters.seed))
        self._counts: collections.Counter[int] = collections.Counter()
        self._generated = 0

    def choose(self, logits: torch.Tensor) -> int:
        """`logits` is float32, and is overwritten."""
        self._adjust(logits)
        is_greedy = self._parameters.temperature < _GREEDY_BELOW
        token = int(logits.argmax()) if is_greedy else self._draw(logits)
        self._counts[token] += 1
        self._generated += 1
        return token

    def _adjust(self, logits: torch.Tensor) -> None:
        parameters, counts = self._parameters, self._counts
        if bias := parameters.logit_bias:
            logits[list(bias)] += logits.new_tensor(list(bias.values()))
        if (penalty := parameters.repetition_penalty) != 1:
            seen = torch.tensor(list(self._prompt | counts.keys()), device=logits.device)
            values = logits[seen]
            logits[seen] = torch.where(values < 0, values * penalty, values / penalty)
        if counts and (parameters.presence_penalty or parameters.frequency_penalty):
            frequency = parameters.frequency_penalty * logits.new_tensor(list(counts.values()))
            logits[list(counts)] -= parameters.presence_penalty + frequency
        if self._generated < parameters.min_tokens and self._end_ids:
            logits[self._end_ids] = -math.inf

    def _draw(self, logits: torch.Tensor) -> int:
        parameters = self._parameters
        if 0 < parameters.top_k < len(logits):
            logits[logits < logits.topk(parameters.top_k).values[-1]] = -math.inf
        weights = torch.softmax(logits / parameters.temperature, -1)
        if parameters.top_p < 1:
            weights[weights < _nucleus_floor(weights, parameters.top_p)] = 0
        if parameters.min_p:
            weights[weights < parameters.min_p * weights.max()] = 0
        totals = weights.cumsum(0, dtype=torch.float64)
        if not totals[-1] > 0:
            raise ArithmeticError("the model's logits are not finite; try another inferlane.dtype")
        return int(torch.searchsorted(totals, totals[-1] * self._random.random(), right=True))


def _nucleus_floor(probabilities: torch.Tensor, top_p: float) -> torch.Tensor:
    """The least probability among the likeliest tokens that together reach `top_p`."""
    # The tokens below this bound add up to less than 1 - top_p, so they need not be sorted.
    bound = (1 - top_p) / len(probabilities) / 2
    likeliest = probabilities[~(probabilities < bound)].sort(descending=True).values
    count = int(torch.searchsorted(likeliest.cumsum(0), top_p))
    return likeliest[min(count, len(likeliest) - 1)]
