"""A forest with the tensors and parameters of Triton's FIL backend."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferlane.core.arrays import Array, HostArray
from inferlane.core.errors import LoadError, invalid
from inferlane.core.forests import INPUT, OUTPUT, SHAP_OUTPUT, read_task
from inferlane.core.spec import Shape
from inferlane.worker.devices.base import Stream
from inferlane.worker.runtimes.base import Config, Instance, NamedArrays, Services, parameter
from inferlane.worker.runtimes.forest.libraries import Forest, open_forest
from inferlane.worker.runtimes.tensors.module import (
    Signature,
    TensorInfo,
    warn_of_unused_parameters,
)
from inferlane.worker.runtimes.tensors.signature import model_dims

_USED = ("model_type", "is_classifier", "output_class", "predict_proba", "threshold", "cpu_nthread")
# These tune FIL's own kernels and change no answer. Most configs have some, so none is logged.
_FOR_FIL = (
    *("algo", "blocks_per_sm", "chunk_size", "layout", "storage_type", "threads_per_tree"),
    *("transfer_threshold", "use_experimental_optimizations", "xgboost_allow_unknown_field"),
)


class ForestModule:
    takes_device_tensors = False

    def __init__(self, instance: Instance, services: Services) -> None:
        self._instance = instance
        self._services = services
        self._forest: Forest | None = None
        self._row_shapes: dict[str, Shape] = {}  # of each output

    def describe(self, config: Config) -> Signature:
        self._task = read_task(config)
        if self._forest is None:
            self._forest = open_forest(Path(self._instance.file), config, self._threads(config))
        features = self._forest.features
        if self._forest.predicts_class:
            self._task = self._task._replace(is_classifier=True)
        _, targets, classes = self._forest.scores(np.zeros((1, features), np.float32)).shape
        scores = targets * classes
        declared = {tensor["name"]: model_dims(tensor) for tensor in config["output"]}
        self._row_shapes = {OUTPUT: self._output_shape(targets, classes, declared.get(OUTPUT))}
        if SHAP_OUTPUT in declared:
            if self._forest.shapley_values is None:
                problem = "needs an XGBoost model saved as JSON or UBJSON, or a LightGBM model"
                raise LoadError(f"the output {SHAP_OUTPUT} {problem}")
            shape = (features + 1,) if scores == 1 else (scores, features + 1)
            self._row_shapes[SHAP_OUTPUT] = _as_declared(shape, declared[SHAP_OUTPUT])
        return Signature(
            [TensorInfo(INPUT, "FP32", (-1, features))],
            [TensorInfo(name, "FP32", (-1, *shape)) for name, shape in self._row_shapes.items()],
        )

    def prepare(self, config: Config) -> None:
        if self._instance.is_first:
            warn_of_unused_parameters(config, (*_USED, *_FOR_FIL), self._services)

    def run(
        self, inputs: Mapping[str, Array], outputs: tuple[str, ...], stream: Stream | None
    ) -> NamedArrays:
        forest, array, results = self._forest, inputs[INPUT], NamedArrays()
        assert forest
        assert isinstance(array, HostArray)
        rows, features = array.shape
        if features != forest.features:  # the config's dims may be [-1]
            raise invalid(f"input '{INPUT}' must have {forest.features} features, got {features}")
        for name in outputs:
            if name == SHAP_OUTPUT and forest.shapley_values:
                values = forest.shapley_values(array.values)
            else:
                values = self._answer(forest.scores(array.values))
            values = np.array(values, np.float32, order="C").reshape(rows, *self._row_shapes[name])
            results.append((name, HostArray("FP32", values)))
        return results

    def _threads(self, config: Config) -> int:
        """FIL takes 0 and -1 for every core."""
        text = parameter(config, "cpu_nthread") or "0"
        if not (text.isascii() and text.removeprefix("-").isdigit() and len(text) < 6):
            raise LoadError(f"parameter cpu_nthread must be a whole number, got '{text}'")
        return max(int(text), 0) or self._instance.threads

    def _output_shape(self, targets: int, classes: int, declared: Shape | None) -> Shape:
        task = self._task
        width = targets if task.is_classifier and not task.predict_proba else targets * classes
        # The config may count two classes as one.
        if task.predict_proba and targets == 1 and classes <= 2:
            width = 1 if declared == (1,) else 2
        return _as_declared((width,), declared)

    def _answer(self, scores: NDArray[Any]) -> NDArray[Any]:
        task, (_, targets, classes) = self._task, scores.shape
        if task.predict_proba:
            if (width := math.prod(self._row_shapes[OUTPUT])) == targets * classes:
                return scores
            return scores[..., 1] if width == 1 else np.dstack([1 - scores, scores])
        if not task.is_classifier:
            return scores
        return scores[..., -1] > task.threshold if classes <= 2 else scores.argmax(axis=2)


def _as_declared(shape: Shape, declared: Shape | None) -> Shape:
    """A config may add dimensions of size 1. An empty one is yet to be completed."""
    fits = (
        declared
        and -1 not in declared
        and [n for n in declared if n != 1] == [n for n in shape if n != 1]
    )
    return declared if declared and fits else shape
