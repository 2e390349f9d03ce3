"""Embeds texts as sentence-transformers does."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from inferlane.core.arrays import HostArray
from inferlane.core.documents import shown
from inferlane.core.errors import printable
from inferlane.core.request import Parameter
from inferlane.core.text_models import EMBEDDING, PROMPT, PROMPT_NAME, TEXT
from inferlane.worker.runtimes.base import NamedArrays
from inferlane.worker.runtimes.transformers.encoding import packing
from inferlane.worker.runtimes.transformers.encoding.encoder import Encoder, Row
from inferlane.worker.runtimes.transformers.encoding.stages import read_stages
from inferlane.worker.runtimes.transformers.folder import ModelFolder
from inferlane.worker.runtimes.transformers.refusals import Refusal
from inferlane.worker.runtimes.transformers.settings import Settings
from inferlane.worker.runtimes.transformers.tensors import Declared

_MAX_PROMPT_LENGTH = 1 << 15  # it is copied for each text of the request


class Embedder(Encoder):
    inputs = (Declared(TEXT),)

    def __init__(self, folder: ModelFolder, settings: Settings, device: torch.device) -> None:
        default_mode = "lasttoken" if folder.architecture.endswith("ForCausalLM") else "mean"
        self._pooling, self._functions = read_stages(
            folder.later_stages, default_mode, device, settings.trust_remote_code
        )
        # T5 and its kin embed with their encoder alone.
        is_half = folder.architecture.endswith("EncoderModel") or folder.config.get(
            "is_encoder_decoder"
        )
        auto_class = transformers.AutoModelForTextEncoding if is_half else transformers.AutoModel
        super().__init__(folder, auto_class, settings, device)
        # The library gives every model these two names, so clients send them to any model.
        self._prompts = {"query": "", "document": "", **folder.sentence_model.get("prompts", {})}
        self._default_prompt_name = folder.sentence_model.get("default_prompt_name")
        self._size: int | None = folder.sentence_model.get("truncate_dim")
        self._is_packed = packing.enable_packing(self._model)

    def outputs(self, width: int) -> list[Declared]:
        return [Declared(EMBEDDING, "FP32", width)]

    def read(
        self, texts: Mapping[str, list[str]], parameters: Mapping[str, Parameter]
    ) -> list[Row]:
        prompt = self._prompt(parameters)
        rows = self._tokenize([prompt + text for text in texts[TEXT]])
        if not prompt or self._pooling.includes_prompt:
            return rows
        ids = self._tokenize([prompt])[0].ids
        length = len(ids) - (ids[-1] in self._tokenizer.all_special_ids)
        return [row._replace(unpooled=min(length, len(row.ids) - 1)) for row in rows]

    def plan(self, lengths: Sequence[int], max_tokens: int) -> list[list[int]]:
        plan = packing.plan_packed if self._is_packed and self.can_batch else super().plan
        return plan(lengths, max_tokens)

    def padding(self, lengths: Sequence[int]) -> int:
        return 0 if self._is_packed else super().padding(lengths)

    def run(self, rows: Sequence[Row]) -> torch.Tensor:
        if self._is_packed:
            hidden = packing.run_packed(self._model, rows)
            starts = [0, *itertools.accumulate(len(row.ids) for row in rows[:-1])]
        else:
            hidden = self._run_padded(rows)[0]
            starts = [number * hidden.shape[1] for number in range(len(rows))]
        vectors = self._pooling(hidden.flatten(0, 1), starts, rows)
        for function in self._functions:
            vectors = function(vectors)
        return vectors[:, : self._size]

    def answer(self, vectors: NDArray[np.float32]) -> NamedArrays:
        return [(EMBEDDING, HostArray("FP32", vectors))]

    def _prompt(self, parameters: Mapping[str, Parameter]) -> str:
        if PROMPT in parameters:
            if PROMPT_NAME in parameters or not isinstance(prompt := parameters[PROMPT], str):
                raise Refusal(
                    PROMPT, f"'{PROMPT}' must be text, and cannot go with '{PROMPT_NAME}'"
                )
            if len(prompt) > _MAX_PROMPT_LENGTH or printable(prompt) != prompt:
                limit = f"up to {_MAX_PROMPT_LENGTH} characters"
                raise Refusal(PROMPT, f"'{PROMPT}' must be valid Unicode of {limit}")
            return prompt
        name = parameters.get(PROMPT_NAME, self._default_prompt_name)
        if PROMPT_NAME in parameters and name not in self._prompts:
            known = ", ".join(self._prompts)
            raise Refusal(PROMPT_NAME, f"'{PROMPT_NAME}' is {shown(name)}; the model has {known}")
        return self._prompts.get(name) or ""
