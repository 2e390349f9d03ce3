"""Attention over a cache of keys and values that all sequences share.

A step lays its sequences' tokens end to end, so every layer but attention sees one sequence and
computes no padding. Attention writes each token's key and value to its slot in the cache, and then
reads each sequence's own slots back.
"""

import itertools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from inferlane.worker.runtimes.transformers.generation.scheduler import Chunk

IMPLEMENTATION = "inferlane_paged"


class Layer(NamedTuple):
    """One layer's part of the cache."""

    keys: torch.Tensor  # [1, heads, slots, size] like the values, with each slot in one piece
    values: torch.Tensor
    window: int | None  # how many tokens back a token can see

    def resized(self, slots: int) -> "Layer":
        """Its contents are lost."""
        keys, values = (
            each.new_empty(1, slots, each.shape[1], each.shape[3]).transpose(1, 2)
            for each in (self.keys, self.values)
        )
        return Layer(keys, values, self.window)


class Group:
    """Chunks of equal size that attend in one call. The first has the longest sequence."""

    def __init__(self, chunks: Sequence[Chunk], device: torch.device) -> None:
        self._rows, self._tokens = len(chunks), len(chunks[0].tokens)
        self._length = len(chunks[0].slots)
        self.size = self._rows * self._tokens
        slots = np.empty((self._rows, self._length), np.int64)
        for row, chunk in zip(slots, chunks, strict=True):
            # A slot that was never written may hold NaN, which no mask would hide.
            row[:] = chunk.slots[0]
            row[: len(chunk.slots)] = chunk.slots
        self._slots = torch.from_numpy(slots).to(device).view(-1)
        # A lone sequence whose slots follow each other is read where it is, without a copy.
        is_in_one_piece = self._rows == 1 and bool((np.diff(slots) == 1).all())
        self._start = int(slots[0, 0]) if is_in_one_piece else None
        ends = np.array([len(chunk.slots) for chunk in chunks])
        self.positions = torch.from_numpy(ends[:, None] - np.arange(self._tokens, 0, -1))
        self._masks: dict[tuple[int | None, int], torch.Tensor] = {}

    def attend(self, query: torch.Tensor, layer: Layer, scale: float | None) -> torch.Tensor:
        """Takes [1, heads, tokens, size] and gives [1, tokens, heads, size]."""
        rows, tokens = self._rows, self._tokens
        _, heads, _, size = query.shape
        # Heads that share a key head count as more queries to it, so that no key is copied.
        sharing = heads // layer.keys.shape[1]
        if rows > 1:
            query = query.reshape(heads, rows, tokens, size).transpose(0, 1)
        result = torch.nn.functional.scaled_dot_product_attention(
            query.reshape(rows, -1, sharing * tokens, size),
            self._read(layer.keys),
            self._read(layer.values),
            self._mask(layer.window, sharing, query),
            scale=scale,
        )
        if tokens > 1:
            result = result.reshape(rows, heads, tokens, -1).transpose(1, 2)
        return result.reshape(1, self.size, heads, -1)

    def _read(self, cache: torch.Tensor) -> torch.Tensor:
        """Gives [rows, heads, length, size]."""
        if self._start is not None:
            return cache.narrow(2, self._start, self._length)
        found = cache[0].transpose(0, 1).index_select(0, self._slots)
        return found.view(self._rows, self._length, *found.shape[1:]).transpose(1, 2)

    def _mask(self, window: int | None, sharing: int, like: torch.Tensor) -> torch.Tensor:
        if (window, sharing) not in self._masks:
            queries = self.positions.to(like.device)[:, None, :, None]
            distance = queries - torch.arange(self._length, device=like.device)
            hidden = (distance < 0) | (distance >= (window or self._length))
            mask = like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
            self._masks[window, sharing] = mask.repeat(1, 1, sharing, 1)
        return self._masks[window, sharing]


class Step:
    """The attention of one forward pass. The model's layers call it in their order."""

    def __init__(
        self, groups: Sequence[Sequence[Chunk]], cache: Sequence[Layer], device: torch.device
    ) -> None:
        self._groups = [Group(chunks, device) for chunks in groups]
        self._sizes = [group.size for group in self._groups]
        self._layers = iter(cache)
        new = [chunk.slots[-len(chunk.tokens) :] for chunk in itertools.chain(*groups)]
        self._new_slots = torch.from_numpy(np.concatenate(new)).to(device)
        self.positions = torch.cat([group.positions.view(-1) for group in self._groups]).to(device)

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None
    ) -> torch.Tensor:
        layer = next(self._layers)
        layer.keys.index_copy_(2, self._new_slots, key)
        layer.values.index_copy_(2, self._new_slots, value)
        if len(self._groups) == 1:
            return self._groups[0].attend(query, layer, scale)
        parts = zip(self._groups, query.split_with_sizes(self._sizes, dim=2), strict=True)
        return torch.cat([group.attend(part, layer, scale) for group, part in parts], dim=1)


# Takes the query, key and value, each [1, heads, tokens, size], and the scale.
Attend: TypeAlias = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, float | None], torch.Tensor]
# Not an argument, since not every model passes its arguments on to its attention.
current: ContextVar[Attend] = ContextVar("inferlane_attention")


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object,
    scaling: float | None = None,
    s_aux: object = None,
    **_: object,
) -> tuple[torch.Tensor, None]:
    """For transformers: takes [1, heads, tokens, size] and gives [1, tokens, heads, size]."""
    if s_aux is not None:  # in half precision, the check at the load takes its effect for rounding
        raise NotImplementedError("it has attention sinks")
    return current.get()(query, key, value, scaling).contiguous(), None
