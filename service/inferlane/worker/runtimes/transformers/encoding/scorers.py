"""The tasks of a model with a classification head: reranking and classifying."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from inferlane.core.arrays import HostArray
from inferlane.core.errors import LoadError
from inferlane.core.request import Parameter
from inferlane.core.text_models import DOCUMENT, LABEL, QUERY, SCORE, SCORES, TEXT, TEXT_PAIR
from inferlane.worker.runtimes.base import NamedArrays
from inferlane.worker.runtimes.transformers.encoding.encoder import Encoder, Row
from inferlane.worker.runtimes.transformers.encoding.stages import activation
from inferlane.worker.runtimes.transformers.folder import ModelFolder
from inferlane.worker.runtimes.transformers.settings import Settings
from inferlane.worker.runtimes.transformers.tensors import Declared, text_array


class Reranker(Encoder):
    """Scores pairs as `CrossEncoder.predict` does."""

    inputs = (Declared(QUERY), Declared(DOCUMENT))

    def __init__(self, folder: ModelFolder, settings: Settings, device: torch.device) -> None:
        if folder.later_stages:
            raise folder.unsupported("a reranker must get its score from a classification head")
        super().__init__(folder, transformers.AutoModelForSequenceClassification, settings, device)
        if (labels := self._model.config.num_labels) != 1:
            raise LoadError(
                f"a reranker gives one score, but this model has {labels} labels; "
                "set inferlane.task to classify"
            )
        saved = folder.sentence_model
        name = (
            saved.get("activation_fn")
            or folder.config.get("sentence_transformers", {}).get("activation_fn")
            or folder.config.get("sbert_ce_default_activation_function")
        )
        self._activate = activation(name, settings.trust_remote_code) if name else torch.sigmoid
        self._prompt = saved.get("prompts", {}).get(saved.get("default_prompt_name")) or ""

    def outputs(self, width: int) -> list[Declared]:
        return [Declared(SCORE, "FP32")]

    def read(
        self, texts: Mapping[str, list[str]], parameters: Mapping[str, Parameter]
    ) -> list[Row]:
        return self._tokenize([self._prompt + query for query in texts[QUERY]], texts[DOCUMENT])

    def run(self, rows: Sequence[Row]) -> torch.Tensor:
        return self._activate(self._run_padded(rows).logits.float())

    def answer(self, vectors: NDArray[np.float32]) -> NamedArrays:
        return [(SCORE, HostArray("FP32", vectors))]


class Classifier(Encoder):
    """Classifies as the `text-classification` pipeline does, with truncation."""

    inputs = (Declared(TEXT), Declared(TEXT_PAIR, optional=True))

    def __init__(self, folder: ModelFolder, settings: Settings, device: torch.device) -> None:
        super().__init__(folder, transformers.AutoModelForSequenceClassification, settings, device)

    def outputs(self, width: int) -> list[Declared]:
        return [Declared(LABEL), Declared(SCORE, "FP32"), Declared(SCORES, "FP32", width)]

    def read(
        self, texts: Mapping[str, list[str]], parameters: Mapping[str, Parameter]
    ) -> list[Row]:
        return self._tokenize(*(texts[name] for name in (TEXT, TEXT_PAIR) if name in texts))

    def run(self, rows: Sequence[Row]) -> torch.Tensor:
        logits: torch.Tensor = self._run_padded(rows).logits.float()
        config = self._model.config
        if config.problem_type == "regression":
            return logits
        if config.problem_type == "multi_label_classification" or config.num_labels == 1:
            return logits.sigmoid()
        return logits.softmax(-1)

    def answer(self, vectors: NDArray[np.float32]) -> NamedArrays:
        labels = [str(self._model.config.id2label[best]) for best in vectors.argmax(1).tolist()]
        return [
            (LABEL, text_array(labels).reshaped((len(labels), 1))),
            (SCORE, HostArray("FP32", vectors.max(1, keepdims=True))),
            (SCORES, HostArray("FP32", vectors)),
        ]
