"""A language model with its cache, which reads chunks of many sequences in one pass."""

import contextvars
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers

from inferlane.core.errors import describe
from inferlane.worker.runtimes.transformers.folder import ModelFolder
from inferlane.worker.runtimes.transformers.generation import attention
from inferlane.worker.runtimes.transformers.generation.attention import Attend, Layer, Step
from inferlane.worker.runtimes.transformers.generation.scheduler import Chunk
from inferlane.worker.runtimes.transformers.lengths import group_by_length
from inferlane.worker.runtimes.transformers.loading import are_close
from inferlane.worker.runtimes.transformers.weights import halve_weights, transpose_weights

_FULL, _SLIDING = "full_attention", "sliding_attention"
# For the tokens of answers: what one attention call may read, and its fixed cost, in cached tokens.
_MAX_GROUP_TOKENS = {"cpu": 8192, "cuda": 65536}
_GROUP_COST = {"cpu": 256, "cuda": 16384}
_SAMPLE_LENGTH = 6


class Decoder:
    """Constructing it raises LoadError unless the model gives its own logits here too."""

    def __init__(self, model: Any, folder: ModelFolder) -> None:
        self._model = model
        self._device: torch.device = model.device
        self._layers: list[Layer] = []
        self.vocabulary = 0
        kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
        if others := kinds - {_FULL, _SLIDING}:
            raise folder.unsupported(f"continuous batching cannot run its {min(others)} layers")
        try:
            problem = "" if self._take_over_attention() else "its answers would change"
        except Exception as error:
            problem = describe(error)
        if problem:
            raise folder.unsupported(f"continuous batching cannot run its attention ({problem})")
        self.token_bytes = sum(part[:, :, 0].nbytes for layer in self._layers for part in layer[:2])

    def allocate(self, slots: int) -> None:
        self._layers = [layer.resized(slots) for layer in self._layers]

    @torch.inference_mode()
    def step(self, chunks: Sequence[Chunk]) -> dict[int, torch.Tensor]:
        """The logits of the next token of each chunk that is a last one, by its index."""
        singles = [index for index, chunk in enumerate(chunks) if len(chunk.tokens) == 1]
        kind = self._device.type
        lengths = [len(chunks[index].slots) for index in singles]
        alike = group_by_length(lengths, _MAX_GROUP_TOKENS[kind], _GROUP_COST[kind])
        groups = [[singles[n] for n in group] for group in alike]
        groups += [[index] for index, chunk in enumerate(chunks) if len(chunk.tokens) > 1]
        order = list(itertools.chain(*groups))
        ends = itertools.accumulate(len(chunks[index].tokens) for index in order)
        wanted = {
            index: end - 1 for index, end in zip(order, ends, strict=True) if chunks[index].is_last
        }
        step = Step([[chunks[n] for n in group] for group in groups], self._layers, self._device)
        tokens = [token for index in order for token in chunks[index].tokens]
        logits = self._forward(tokens, step.positions, list(wanted.values()), step.attend)
        return dict(zip(wanted, logits, strict=True))

    def _forward(
        self, tokens: list[int], positions: torch.Tensor, wanted: list[int], attend: Attend
    ) -> torch.Tensor:
        context = contextvars.copy_context()
        context.run(attention.current.set, attend)
        logits: torch.Tensor = context.run(
            self._model,
            input_ids=torch.tensor([tokens], device=self._device),
            position_ids=positions[None],
            logits_to_keep=torch.tensor(wanted, dtype=torch.int64, device=self._device),
            use_cache=False,
        ).logits
        return logits[0].float()

    @torch.inference_mode()
    def _take_over_attention(self) -> bool:
        """Returns whether two sequences, read together and in parts, get their own logits."""
        size = self._model.get_input_embeddings().num_embeddings
        samples = np.random.default_rng(0).integers(size, size=(2, _SAMPLE_LENGTH))
        ids = torch.from_numpy(samples).to(self._device)
        expected = self._model(input_ids=ids, use_cache=False).logits[:, -1]
        self.vocabulary = expected.shape[1]
        halve_weights(self._model)
        transpose_weights(self._model)
        transformers.AttentionInterface.register(attention.IMPLEMENTATION, attention.attend)
        self._model.set_attn_implementation(attention.IMPLEMENTATION)
        self._forward([0], ids.new_zeros(1), [0], self._add_layer)
        self.allocate(samples.size)
        slots = np.arange(samples.size).reshape(samples.shape)
        pairs = list(zip(samples.tolist(), slots, strict=True))
        self.step([Chunk(tokens[:-1], own[:-1], False) for tokens, own in pairs])
        logits = self.step([Chunk(tokens[-1:], own, True) for tokens, own in pairs])
        got = torch.stack([logits[0], logits[1]])
        return bool(self._layers) and are_close(got, expected, self._model.dtype)

    def _add_layer(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None
    ) -> torch.Tensor:
        """Stands in for attention once, to learn the shapes that the cache must have."""
        config = self._model.config.get_text_config()
        kinds = getattr(config, "layer_types", None)
        is_sliding = not kinds or kinds[len(self._layers)] == _SLIDING
        window = getattr(config, "sliding_window", None) if is_sliding else None
        self._layers.append(Layer(key, value, window))
        return value.new_zeros(1, 1, query.shape[1], value.shape[3])
