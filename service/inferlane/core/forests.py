"""The `fil` backend's file formats and parameters, which the server checks and the worker reads."""

import codecs
import contextlib
import math
from pathlib import Path
from typing import Any, NamedTuple

from inferlane.core.errors import ConfigError

INPUT, OUTPUT, SHAP_OUTPUT = "input__0", "output__0", "treeshap_output"
# The default file of each `model_type`.
FILES = {
    "xgboost": "xgboost.model",
    "xgboost_json": "xgboost.json",
    "xgboost_ubj": "xgboost.ubj",
    "lightgbm": "model.txt",
    "treelite_checkpoint": "checkpoint.tl",
}


class Task(NamedTuple):
    is_classifier: bool
    predict_proba: bool
    threshold: float


def read_task(config: dict[str, Any]) -> Task:
    """Raises ConfigError."""
    key = "output_class" if _text(config, "output_class") else "is_classifier"
    if not _text(config, key):
        problem = "a forest needs the parameter is_classifier (or output_class), true or false"
        raise ConfigError(problem, "parameters", key)
    threshold, text = math.nan, _text(config, "threshold") or "0.5"
    with contextlib.suppress(ValueError):
        threshold = float(text)
    if not math.isfinite(threshold):
        raise ConfigError(f"threshold must be a number, got '{text}'", "parameters", "threshold")
    return Task(_flag(config, key), _flag(config, "predict_proba"), threshold)


def model_type(file: Path, config: dict[str, Any]) -> str:
    by_suffix = {Path(name).suffix: kind for kind, name in FILES.items()}
    return _text(config, "model_type") or by_suffix.get(file.suffix.lower(), "xgboost")


def library_for(file: Path, config: dict[str, Any]) -> str:
    """The package that reads the file. Only Treelite still reads XGBoost's old binary format."""
    kind = model_type(file, config)
    if not kind.startswith("xgboost"):
        return kind.removesuffix("_checkpoint")
    # Whatever its name, a file that XGBoost has saved lately is JSON or UBJSON.
    with contextlib.suppress(OSError), file.open("rb") as stream:
        head = stream.read(64).removeprefix(codecs.BOM_UTF8).lstrip()
        if kind == "xgboost" and not head.startswith(b"{"):
            return "treelite"
    return "xgboost"


def _text(config: dict[str, Any], key: str) -> str:
    return str(config["parameters"].get(key, {}).get("string_value", "")).strip().lower()


def _flag(config: dict[str, Any], key: str) -> bool:
    if (text := _text(config, key)) not in ("", "true", "false", "1", "0"):
        raise ConfigError(f"{key} must be true or false, got '{text}'", "parameters", key)
    return text in ("true", "1")
