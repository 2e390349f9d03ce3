"""What the tasks share: tokenizing texts, and running them in padded groups of like length."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import normalizers

from inferlane.core.errors import invalid
from inferlane.core.request import Parameter
from inferlane.worker.runtimes.base import NamedArrays
from inferlane.worker.runtimes.transformers.folder import ModelFolder
from inferlane.worker.runtimes.transformers.lengths import group_by_length
from inferlane.worker.runtimes.transformers.loading import load_pretrained
from inferlane.worker.runtimes.transformers.settings import Settings
from inferlane.worker.runtimes.transformers.tensors import Declared
from inferlane.worker.runtimes.transformers.texts import shorten
from inferlane.worker.runtimes.transformers.weights import transpose_weights

# The fixed cost of a forward pass, as the tokens that could be computed in that time.
_PASS_COST = {"cpu": 32, "cuda": 2048}


class Row(NamedTuple):
    """One tokenized text or pair."""

    ids: list[int]
    type_ids: list[int] | None
    unpooled: int = 0  # how many of its first tokens are a prompt that pooling leaves out


class Encoder(ABC):
    inputs: tuple[Declared, ...]

    def __init__(
        self, folder: ModelFolder, auto_class: Any, settings: Settings, device: torch.device
    ) -> None:
        saved = folder.sentence_config
        if saved.get("processing_kwargs") or set(saved.get("modality_config", ())) - {"text"}:
            raise folder.unsupported("sentence-transformers prepares its input in a special way")
        self._model, self._tokenizer = pretrained = load_pretrained(
            folder, auto_class, settings, device
        )
        transpose_weights(self._model)
        self._model.config.use_cache = False
        limit = saved.get("max_seq_length") or self._tokenizer.model_max_length
        self._max_length = min(limit, pretrained.max_positions)
        if saved.get("do_lower_case"):
            core = self._tokenizer.backend_tokenizer
            steps = [
                normalizers.Lowercase(),
                *([] if core.normalizer is None else [core.normalizer]),
            ]
            core.normalizer = normalizers.Sequence(steps)
        self._vocabulary: int = self._model.config.get_text_config().vocab_size
        self._pad_id: int = getattr(self._model.config, "pad_token_id", None) or 0
        self.dtype: torch.dtype = self._model.dtype
        self.can_batch = True

    @abstractmethod
    def outputs(self, width: int) -> list[Declared]:
        """`width` is the size of what `run` gives for a row."""

    @abstractmethod
    def read(
        self, texts: Mapping[str, list[str]], parameters: Mapping[str, Parameter]
    ) -> list[Row]:
        """The rows of one request. Raises InferenceError."""

    @abstractmethod
    def run(self, rows: Sequence[Row]) -> torch.Tensor:
        """One forward pass, which gives a vector for each row."""

    @abstractmethod
    def answer(self, vectors: NDArray[np.float32]) -> NamedArrays: ...

    def plan(self, lengths: Sequence[int], max_tokens: int) -> list[list[int]]:
        """The indices of the rows of each pass."""
        cost = _PASS_COST[self._model.device.type]
        return group_by_length(lengths, max_tokens if self.can_batch else 0, cost)

    def padding(self, lengths: Sequence[int]) -> int:
        """The tokens of padding in a pass."""
        return max(lengths) * len(lengths) - sum(lengths)

    def _tokenize(self, *columns: list[str]) -> list[Row]:
        """Takes texts, or the two sides of pairs. What the model cannot read is cut off."""
        tokenizer, limit = self._tokenizer, self._max_length
        side = tokenizer.truncation_side
        cut = [[shorten(tokenizer, text, limit, side) for text in texts] for texts in columns]
        tokens = tokenizer(*cut, truncation=True, max_length=limit, return_attention_mask=False)
        types = tokens.get("token_type_ids") or [None] * len(columns[0])
        rows = [Row(*row) for row in zip(tokens["input_ids"], types, strict=True)]
        for number, row in enumerate(rows):
            if not row.ids:
                raise invalid(f"text {number} has no tokens, so this model has no answer for it")
            if max(row.ids) >= self._vocabulary:
                token = tokenizer.convert_ids_to_tokens(max(row.ids))
                raise invalid(f"text {number} has the token {token!r}, which the model lacks")
        return rows

    def _run_padded(self, rows: Sequence[Row]) -> Any:
        """Pads on the right, so that each token keeps the position that it has alone."""
        longest = max(len(row.ids) for row in rows)

        def padded(lists: list[list[int]], filler: int) -> torch.Tensor:
            filled = [values + [filler] * (longest - len(values)) for values in lists]
            return torch.from_numpy(np.array(filled, np.int64)).to(self._model.device)

        inputs = {
            "input_ids": padded([row.ids for row in rows], self._pad_id),
            "attention_mask": padded([[1] * len(row.ids) for row in rows], 0),
        }
        if rows[0].type_ids is not None:
            inputs["token_type_ids"] = padded([row.type_ids or [] for row in rows], 0)
        return self._model(**inputs)
