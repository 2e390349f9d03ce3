"""A forest, read and run by the library that trained it wherever that is possible."""

import codecs
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from inferlane.core.errors import LoadError
from inferlane.core.forests import library_for, model_type
from inferlane.core.spec import FOREST
from inferlane.worker.runtimes.base import Config
from inferlane.worker.runtimes.extras import explained

Predict: TypeAlias = Callable[[NDArray[np.float32]], NDArray[Any]]


class Forest(NamedTuple):
    """Each function takes rows of features, in which NaN is a missing value."""

    features: int
    scores: Predict  # by row, target and class; a regression or a lone probability is one class
    shapley_values: Predict | None  # for each score, one for each feature and then the bias
    predicts_class: bool = False  # its own prediction is the best class, and not the scores


def open_forest(file: Path, config: Config, threads: int) -> Forest:
    """Raises LoadError."""
    library, kind = library_for(file, config), model_type(file, config)
    try:
        if library == "treelite":
            return _treelite(file, threads, is_checkpoint=kind == "treelite_checkpoint")
        return (_xgboost if library == "xgboost" else _lightgbm)(file, threads)
    except ModuleNotFoundError as error:
        raise explained(FOREST, error) from None
    except Exception as error:
        # XGBoost and Treelite put a time and a source line before the cause, and a stack after.
        cause = re.sub(r"^\[[\d:]+\] \S+: ", "", str(error).strip()).partition("\n")[0]
        raise LoadError(f"cannot read {file} as the model_type {kind}: {cause}") from None


def _xgboost(file: Path, threads: int) -> Forest:
    import xgboost

    booster = xgboost.Booster()
    booster.load_model(bytearray(file.read_bytes().removeprefix(codecs.BOM_UTF8).lstrip()))
    booster.set_param({"nthread": threads, "device": "cpu"})
    learner = json.loads(booster.save_config())["learner"]
    targets = int(learner["learner_model_param"]["num_target"])
    is_linear = learner["gradient_booster"]["name"] == "gblinear"
    # This objective predicts the best class, and the same trees also give probabilities.
    if predicts_class := learner["objective"]["name"] == "multi:softmax":
        booster.set_param({"objective": "multi:softprob"})

    def scores(rows: NDArray[np.float32]) -> Any:
        if is_linear:  # only trees can predict in place
            flat = booster.predict(xgboost.DMatrix(rows, nthread=threads), validate_features=False)
        else:
            flat = booster.inplace_predict(rows, validate_features=False)
        return flat.reshape(len(rows), targets, -1)

    def shapley_values(rows: NDArray[np.float32]) -> Any:
        matrix = xgboost.DMatrix(rows, nthread=threads)
        return booster.predict(matrix, pred_contribs=True, validate_features=False)

    return Forest(booster.num_features(), scores, shapley_values, predicts_class)


def _lightgbm(file: Path, threads: int) -> Forest:
    import lightgbm

    # As text, since the file records the size of each tree as it is without carriage returns.
    text = file.read_text("utf-8-sig")
    if "\nend of trees" not in text:  # LightGBM would read past the end, and may crash
        raise ValueError("it has no line 'end of trees', so it is cut short or is no such model")
    booster = lightgbm.Booster(model_str=text)

    def scores(rows: NDArray[np.float32]) -> Any:
        return np.asarray(booster.predict(rows, num_threads=threads)).reshape(len(rows), 1, -1)

    def shapley_values(rows: NDArray[np.float32]) -> Any:
        return booster.predict(rows, pred_contrib=True, num_threads=threads)

    return Forest(booster.num_feature(), scores, shapley_values)


def _treelite(file: Path, threads: int, *, is_checkpoint: bool) -> Forest:
    import treelite

    if is_checkpoint:
        model = treelite.Model.deserialize(file)
    else:
        model = treelite.frontend.load_xgboost_model_legacy_binary(file)
    return Forest(
        model.num_feature, lambda rows: treelite.gtil.predict(model, rows, nthread=threads), None
    )
