"""Recognises a checkpoint: a folder that transformers or sentence-transformers has saved."""

import contextlib
import json
import os
import posixpath
from pathlib import Path
from typing import Any

from inferlane.core.errors import LoadError
from inferlane.core.spec import TRANSFORMERS
from inferlane.server.repository.config.backends import MODEL_FILES, is_ensemble
from inferlane.server.repository.discovery.layouts import Layout, has_triton_model
from inferlane_protocol.model_config_pb2 import ModelConfig

CONFIG, MODULES = "config.json", "modules.json"
# In the order in which transformers looks for them.
WEIGHTS = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
NO_WEIGHTS = "no weights that transformers reads (model.safetensors or pytorch_model.bin)"
NO_STAGES = "not a JSON list of stages, each with a path"


def is_checkpoint(folder: Path, *, is_version: bool = False) -> bool:
    """Any other backend's file decides a version folder. Elsewhere it may be a mere export."""
    if not any(os.path.isfile(folder / name) for name in (CONFIG, MODULES)):
        return False
    if has_triton_model(folder):
        return False
    transformer = _transformer_folder(folder)
    config = _read_config(transformer)
    others = {name for name in MODEL_FILES if os.path.exists(folder / name)}
    if '"model.' in json.dumps(config.get("auto_map")):
        others.discard("model.py")  # it is the checkpoint's remote code
    if _has_weights(transformer):
        return not (is_version and others)
    has_stages = os.path.isfile(folder / MODULES) and any(folder.glob(f"[0-9]*_*/{CONFIG}"))
    return ("model_type" in config or has_stages) and not others


def checkpoint_layout(folder: Path, config: ModelConfig, *, is_version: bool) -> Layout | None:
    """None if the model is another backend's. Raises LoadError for a missing or faulty file."""
    named, file = config.backend or config.platform, config.default_model_filename
    if named not in ("", TRANSFORMERS) or is_ensemble(config):
        return None
    if file:
        is_ours = named or posixpath.basename(file) in (CONFIG, MODULES)
        return Layout(TRANSFORMERS, file) if is_ours else None
    if not (named or is_checkpoint(folder, is_version=is_version)):
        return None
    if (folder / MODULES).exists() and not stage_paths((folder / MODULES).read_bytes()):
        raise LoadError(f"{folder / MODULES} is {NO_STAGES}")
    transformer = _transformer_folder(folder)
    if (transformer / CONFIG).exists() and not _has_weights(transformer):
        raise LoadError(f"{transformer} has a {CONFIG}, but {NO_WEIGHTS}")
    return Layout(TRANSFORMERS, CONFIG if transformer == folder else MODULES)


def stage_paths(modules_json: bytes) -> list[str]:
    """The folder of each sentence-transformers stage. Empty if the file is faulty."""
    match parse_json(modules_json):
        case [*stages]:
            paths = (stage.get("path") for stage in stages if isinstance(stage, dict))
            return [posixpath.normpath(path) for path in paths if isinstance(path, str)]
    return []


def parse_json(content: bytes) -> Any:
    """None if it is not JSON."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(content)
    return None


def _transformer_folder(folder: Path) -> Path:
    """Early releases of sentence-transformers saved the transformer in a subfolder."""
    return folder / next(iter(stage_paths(_read(folder / MODULES))), "")


def _has_weights(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in WEIGHTS)


def _read_config(folder: Path) -> dict[str, Any]:
    config = parse_json(_read(folder / CONFIG))
    return config if isinstance(config, dict) else {}


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except (OSError, ValueError):
        return b""
