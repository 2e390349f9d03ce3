"""Runs texts of any lengths in one pass with no padding, by laying them end to end.

Only attention mixes tokens, so it is replaced with one that keeps within each text. Every other
layer sees one long sequence.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface

from inferlane.worker.runtimes.transformers.encoding.encoder import Row
from inferlane.worker.runtimes.transformers.loading import padding_position

# Their attention is global and has no bias by position. The tests check each one.
PACKABLE = ("bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta")

_NAME = "inferlane_packed"


def enable_packing(model: Any) -> bool:
    """Whether the model can be packed. If so, only `run_packed` can call it from now on."""
    is_the_librarys = type(model).__module__.startswith("transformers.models.")
    is_causal = getattr(model.config, "is_decoder", False)
    if model.config.model_type not in PACKABLE or is_causal or not is_the_librarys:
        return False
    if model.device.type != "cpu":  # a GPU would need kernel launches for each text
        return False
    AttentionInterface.register(_NAME, _attend)
    model.set_attn_implementation(_NAME)
    return True


def plan_packed(lengths: Sequence[int], max_tokens: int) -> list[list[int]]:
    """The indices of the rows of each pass, in their order."""
    passes: list[list[int]] = []
    room = 0
    for index, length in enumerate(lengths):
        if length > room:
            passes.append([])
            room = max_tokens
        passes[-1].append(index)
        room -= length
    return passes


def run_packed(model: Any, rows: Sequence[Row]) -> torch.Tensor:
    """The last hidden states, as [1, tokens, size]."""
    lengths = [len(row.ids) for row in rows]
    padding = padding_position(model)
    inputs = {
        "input_ids": _joined([row.ids for row in rows]),
        "position_ids": _joined([_positions(row.ids, padding) for row in rows]),
    }
    if rows[0].type_ids is not None:
        inputs["token_type_ids"] = _joined([row.type_ids or [] for row in rows])
    hidden: torch.Tensor = model(**inputs, packed_lengths=lengths).last_hidden_state
    return hidden


def _positions(ids: list[int], padding: int | None) -> Sequence[int]:
    if padding is None:
        return range(len(ids))
    numbers = itertools.count(padding + 1)
    return [padding if token == padding else next(numbers) for token in ids]


def _joined(parts: Sequence[Sequence[int]]) -> torch.Tensor:
    return torch.from_numpy(np.fromiter(itertools.chain.from_iterable(parts), np.int64)[None])


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: None,
    *,
    packed_lengths: list[int],
    scaling: float | None = None,
    **_: object,
) -> tuple[torch.Tensor, None]:
    """Takes [1, heads, tokens, size] and gives [1, tokens, heads, size]."""
    parts = [each.split_with_sizes(packed_lengths, dim=2) for each in (query, key, value)]
    attended = [
        torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=scaling).transpose(1, 2)
        for q, k, v in zip(*parts, strict=True)
    ]
    return torch.cat(attended, dim=1), None
