"""Runs a batch of requests through an encoder, in as few passes as the token budget allows."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray

from inferlane.core.arrays import HostArray
from inferlane.core.errors import InferenceError, describe
from inferlane.core.spec import DEFAULT_BATCH_TOKENS
from inferlane.core.statistics import Usage
from inferlane.core.text_models import CLASSIFY, EMBED, PROMPT_TOKENS, RERANK
from inferlane.worker.runtimes.base import Config, Services, Task
from inferlane.worker.runtimes.failures import batch_failure, log_failure
from inferlane.worker.runtimes.tensors.module import decode_text
from inferlane.worker.runtimes.transformers.encoding.embedder import Embedder
from inferlane.worker.runtimes.transformers.encoding.encoder import Encoder, Row
from inferlane.worker.runtimes.transformers.encoding.scorers import Classifier, Reranker
from inferlane.worker.runtimes.transformers.folder import ModelFolder
from inferlane.worker.runtimes.transformers.loading import are_close
from inferlane.worker.runtimes.transformers.refusals import refuse
from inferlane.worker.runtimes.transformers.settings import Settings
from inferlane.worker.runtimes.transformers.tensors import declare

_ENCODERS: dict[str, Callable[[ModelFolder, Settings, torch.device], Encoder]] = {
    EMBED: Embedder,
    RERANK: Reranker,
    CLASSIFY: Classifier,
}
_DEFAULT_MAX_ROWS = 256
_SAMPLES = ["A short one.", "Another text, which is a good deal longer than the first."]


class EncoderRunner:
    """Implements `Runner`."""

    def __init__(
        self,
        task: str,
        folder: ModelFolder,
        settings: Settings,
        device: torch.device,
        name: str,
        services: Services,
    ) -> None:
        self._name = name
        self._services = services
        self._encoder = encoder = _ENCODERS[task](folder, settings, device)
        kind = "CPU" if device.type == "cpu" else "GPU"
        self._max_tokens = settings.max_batch_tokens or DEFAULT_BATCH_TOKENS[kind]
        rows = encoder.read({tensor.name: _SAMPLES for tensor in encoder.inputs}, {})
        with torch.inference_mode():
            try:
                alone = torch.cat([encoder.run([row]) for row in rows])
            except Exception as error:
                raise folder.unsupported(f"a text alone fails in it ({describe(error)})") from None
            self._width = alone.shape[1]
            # Some models have no pad token, and in others padding changes the answer.
            try:
                encoder.can_batch = are_close(encoder.run(rows), alone, encoder.dtype)
            except ValueError:
                encoder.can_batch = False
        if not encoder.can_batch:
            services.log(logging.WARNING, "the model cannot take padding, so it reads texts singly")

    def complete(self, config: Config) -> Config:
        return config | {
            "input": declare(config, "input", self._encoder.inputs),
            "output": declare(config, "output", self._encoder.outputs(self._width)),
            "max_batch_size": config["max_batch_size"] or _DEFAULT_MAX_ROWS,
            "dynamic_batching": config.get("dynamic_batching", {}),
        }

    def execute(self, tasks: Sequence[Task]) -> None:
        requests = []
        for task in tasks:
            try:
                inputs = task.take_inputs()
                texts = {name: decode_text(name, cast(HostArray, array)) for name, array in inputs}
                requests.append((task, self._encoder.read(texts, task.header.parameters)))
            except InferenceError as error:
                refuse(task, error)
        if requests:
            self._answer(requests)

    def close(self) -> None:
        """It has no thread to stop."""

    def _answer(self, requests: list[tuple[Task, list[Row]]]) -> None:
        vectors = self._compute(requests)
        start = 0
        for task, rows in requests:
            outputs = self._encoder.answer(vectors[start : start + len(rows)])
            task.respond(outputs, {PROMPT_TOKENS: sum(len(row.ids) for row in rows)}, flush=False)
            start += len(rows)

    @torch.inference_mode()
    def _compute(self, requests: list[tuple[Task, list[Row]]]) -> NDArray[np.float32]:
        """A vector for each row. Those of a cancelled or failed request may be left as zeros."""
        encoder = self._encoder
        rows = [row for _, own in requests for row in own]
        owners = [task for task, own in requests for _ in own]
        vectors = np.zeros((len(rows), self._width), np.float32)
        passes = deque(encoder.plan([len(row.ids) for row in rows], self._max_tokens))
        failed: set[Task] = set()
        while passes:
            planned = passes.popleft()
            chosen = [n for n in planned if not (owners[n] in failed or owners[n].is_cancelled())]
            if not chosen:
                continue
            try:
                vectors[chosen] = encoder.run([rows[index] for index in chosen]).cpu().numpy()
            except Exception as error:
                # Some rows fail only together, as BART's do if their end tokens differ in number.
                if len(chosen) > 1:
                    passes.extend([index] for index in chosen)
                else:
                    failed.add(task := owners[chosen[0]])
                    log_failure(self._services, "a request", error, [task])
                    task.respond(None, error=batch_failure(self._name, error), flush=False)
            else:
                lengths = [len(rows[index].ids) for index in chosen]
                self._services.report_usage(Usage(sum(lengths), encoder.padding(lengths)))
        return vectors
