"""What a model's own files say about it: where its parts are, and which task it does."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from inferlane.core.errors import LoadError
from inferlane.core.text_models import CLASSIFY, EMBED, GENERATE, RERANK

_GENERATORS = ("ForCausalLM", "LMHeadModel")
_ENCODERS = ("Model", "ForMaskedLM", "ForPreTraining")
_CLASSIFIERS = ("ForSequenceClassification",)
_TASK_OF_SENTENCE_MODEL = {"SentenceTransformer": EMBED, "CrossEncoder": RERANK}


class Stage(NamedTuple):
    """An entry of a sentence-transformers `modules.json`."""

    kind: str  # such as "Pooling"; for code from elsewhere, its whole import path
    folder: Path


def read_json(file: Path) -> Any:
    """An empty object if there is no such file."""
    try:
        return json.loads(file.read_bytes()) if file.exists() else {}
    except ValueError as error:
        raise LoadError(f"{file} is not valid JSON: {error}") from None


class ModelFolder:
    def __init__(self, path: Path) -> None:
        stages = [
            Stage(_kind(entry["type"]), path / entry["path"])
            for entry in read_json(path / "modules.json")
        ]
        if stages and stages[0].kind != "Transformer":
            raise unsupported_stage(stages[0])
        self.transformer = stages[0].folder if stages else path
        self.later_stages = stages[1:]
        self.config = read_json(self.transformer / "config.json")
        if not self.config:
            raise LoadError(f"{self.transformer / 'config.json'} is missing or empty")
        self.architecture: str = (self.config.get("architectures") or [""])[0]
        # The rest is empty unless sentence-transformers saved the model.
        self.sentence_model = read_json(path / "config_sentence_transformers.json")
        named = sorted(self.transformer.glob("sentence_*_config.json"))
        self.sentence_config = read_json(named[0]) if named else {}

    def infer_task(self) -> str:
        """Raises LoadError for a model of any other kind."""
        kind = self.sentence_model.get("model_type", "SentenceTransformer")
        if self.later_stages or kind != "SentenceTransformer":
            if kind not in _TASK_OF_SENTENCE_MODEL:
                raise self.unsupported(f"it is saved as a {kind}")
            return _TASK_OF_SENTENCE_MODEL[kind]
        if not self.architecture:
            raise LoadError(
                "config.json names no architecture, so the model's task is unknown; "
                "give it as the setting inferlane.task"
            )
        if self.architecture.endswith(_GENERATORS):
            return GENERATE
        if self.architecture.endswith(_CLASSIFIERS):
            return RERANK if len(self.config.get("id2label", ())) == 1 else CLASSIFY
        if self.architecture.endswith(_ENCODERS) and "vision_config" not in self.config:
            return EMBED
        raise self.unsupported()

    def unsupported(self, reason: str = "") -> LoadError:
        name = self.architecture or self.config.get("model_type", "of this model")
        reason = reason or (
            "the transformers backend serves text embedders, rerankers, sequence classifiers and "
            "decoder-only language models"
        )
        return LoadError(
            f"the architecture {name} is not supported: {reason}. A Python model can serve it"
        )


def unsupported_stage(stage: Stage) -> LoadError:
    return LoadError(
        f"the stage {stage.kind} in modules.json is not supported: the transformers backend runs "
        "a Transformer, then Pooling, then Dense and Normalize. A Python model can serve it"
    )


def _kind(import_path: str) -> str:
    is_the_librarys = import_path.startswith("sentence_transformers.")
    return import_path.rpartition(".")[2] if is_the_librarys else import_path
