"""A forest and a SavedModel under load, beside the same batches run directly by their libraries."""

import functools
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks import direct
from benchmarks.measure import ratio, sampler
from benchmarks.run import Run
from benchmarks.servers import OURS, serving
from benchmarks.tables import head, row
from benchmarks.verdict import Verdict
from benchmarks.workloads import Workload

FEATURES, IN_FLIGHT = 64, 8

Predict = Callable[[NDArray[Any]], NDArray[Any]]


def forest(folder: Path) -> Predict:
    import xgboost

    rows = _rows(4000)
    labels = np.random.default_rng(1).random(len(rows))  # noise, so that the trees grow deep
    booster = xgboost.train({"max_depth": 8, "eta": 0.01}, xgboost.DMatrix(rows, labels), 1000)
    booster.save_model(folder / "1" / "xgboost.ubj")
    settings = 'parameters { key: "is_classifier" value { string_value: "false" } }'
    _write_config(folder, "fil", settings)
    return functools.partial(booster.inplace_predict, validate_features=False)


def saved_model(folder: Path) -> Predict:
    import keras
    import tensorflow as tf

    layers = [keras.layers.Dense(2048, "relu") for _ in range(3)]
    network = keras.Sequential([keras.Input([FEATURES], name="x"), *layers, keras.layers.Dense(1)])
    network.export(path := str(folder / "1" / "model.savedmodel"), verbose=False)
    _write_config(folder, "tensorflow")
    loaded = tf.saved_model.load(path)
    return lambda rows: loaded.signatures["serving_default"](x=rows)["output_0"].numpy()


# Each with the rows of a request, and the names of its input and output.
CASES = {
    "XGBoost, 1,000 trees of depth 8": (forest, 1024, ("input__0", "output__0")),
    "SavedModel, 3 dense layers of 2,048": (saved_model, 128, ("x", "output_0")),
}


def compare(run: Run) -> None:
    head("Model", "Rows in a request", "Mean batch", "Rows/s", "Times direct calls")
    verdict = Verdict(run.schedule.rounds)
    for case, (train, size, names) in CASES.items():
        (folder := run.scratch / train.__name__ / "model" / "1").mkdir(parents=True)
        batch, ours, theirs = _measure(run, folder.parent, train(folder.parent), size, names)
        times = verdict.rate(case, ratio(ours, theirs))
        row(case, size, batch, f"{statistics.median(ours):,.0f}", times)
    print(verdict)


def _measure(
    run: Run, folder: Path, predict: Predict, size: int, names: tuple[str, str]
) -> tuple[int, list[float], list[float]]:
    """The server's mean batch, its rows a second in each round, and those of direct calls."""
    rows, seconds = _rows(size * IN_FLIGHT), run.schedule.seconds
    requests = rows.reshape(IN_FLIGHT, size, FEATURES)
    answers = predict(rows).reshape(IN_FLIGHT, size)
    with serving(OURS, folder) as server:
        workload = Workload("model", requests, lambda: answers, IN_FLIGHT, names=names)
        sample = sampler(server, workload, seconds)

        def batch() -> int:
            (counts,) = json.loads(server.get("/v2/models/model/stats"))["model_stats"]
            return round(counts["inference_count"] / counts["execution_count"])

        ours, theirs = run.schedule.take_turns(
            [
                lambda: sample().rate * size,
                lambda: direct.rate(lambda count: predict(rows[:count]), batch(), seconds),
            ]
        )
        return batch(), ours, theirs


def _rows(count: int) -> NDArray[np.float32]:
    return np.random.default_rng(0).random((count, FEATURES), np.float32)


def _write_config(folder: Path, backend: str, more: str = "") -> None:
    config = f'backend: "{backend}" max_batch_size: 8192 dynamic_batching {{ }} {more}'
    (folder / "config.pbtxt").write_text(config)
