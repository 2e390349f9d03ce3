"""Pools the tokens of each text into one vector, in a few operations for the whole batch."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from inferlane.core.errors import LoadError
from inferlane.worker.runtimes.transformers.encoding.encoder import Row


class _Tokens:
    """The tokens to pool, out of hidden states in which each row begins at its `starts`."""

    def __init__(self, hidden: torch.Tensor, starts: Sequence[int], rows: Sequence[Row]) -> None:
        positions = np.concatenate([np.arange(row.unpooled, len(row.ids)) for row in rows])
        counts = np.array([len(row.ids) - row.unpooled for row in rows])
        arrays = (positions + np.repeat(starts, counts), np.cumsum(counts) - counts, counts)
        self._indices, self._offsets, self.counts, self._positions = (
            torch.from_numpy(array).to(hidden.device) for array in (*arrays, positions)
        )
        self._hidden = hidden.float()

    def first(self) -> torch.Tensor:
        return self._hidden[self._indices[self._offsets]]

    def last(self) -> torch.Tensor:
        return self._hidden[self._indices[self._offsets + self.counts - 1]]

    def reduce(self, mode: str, weights: torch.Tensor | None = None) -> torch.Tensor:
        return torch.nn.functional.embedding_bag(
            self._indices, self._hidden, self._offsets, mode=mode, per_sample_weights=weights
        )

    def mean_by_position(self) -> torch.Tensor:
        weights = self._positions.float() + 1
        totals = (2 * weights[self._offsets] + self.counts - 1) * self.counts / 2
        return self.reduce("sum", weights) / totals[:, None]


# Older files have a flag for each mode, and join the results in this order.
_MODES: dict[str, Callable[[_Tokens], torch.Tensor]] = {
    "cls": _Tokens.first,
    "max": lambda tokens: tokens.reduce("max"),
    "mean": lambda tokens: tokens.reduce("mean"),
    "mean_sqrt_len_tokens": lambda tokens: tokens.reduce("sum") / tokens.counts.sqrt()[:, None],
    "weightedmean": _Tokens.mean_by_position,
    "lasttoken": _Tokens.last,
}
_OLD_FLAGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "weightedmean": "weightedmean_tokens",
}


class Pooling:
    def __init__(self, config: dict[str, Any]) -> None:
        flagged = [
            mode for mode in _MODES if config.get(f"pooling_mode_{_OLD_FLAGS.get(mode, mode)}")
        ]
        modes = config.get("pooling_mode") or flagged or "mean"
        modes = [modes] if isinstance(modes, str) else modes
        if unknown := [mode for mode in modes if mode not in _MODES]:
            raise LoadError(f"the pooling mode {unknown[0]!r} is none of {', '.join(_MODES)}")
        self.includes_prompt: bool = config.get("include_prompt", True)
        self._modes = [_MODES[mode] for mode in modes]

    def __call__(
        self, hidden: torch.Tensor, starts: Sequence[int], rows: Sequence[Row]
    ) -> torch.Tensor:
        """`hidden` is [tokens, size], and each row's first token is at its `starts`."""
        tokens = _Tokens(hidden, starts, rows)
        return torch.cat([mode(tokens) for mode in self._modes], dim=1)
