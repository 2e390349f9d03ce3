"""The workloads' models as plain functions: the source of the right answers, and the ceiling."""

import functools
import io
import runpy
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks import models

SENTENCE = "The film starts slowly, but its last hour is as good as anything that I saw this year."

# It takes how many copies of the workload's request make the batch.
Model = Callable[[int], NDArray[Any]]


def rate(model: Model, batch: int, seconds: float) -> float:
    model(batch)
    count, start = 0, perf_counter()
    while (elapsed := perf_counter() - start) < seconds:
        model(batch)
        count += batch
    return count / elapsed


def network(size: tuple[int, int], rows: NDArray[Any]) -> NDArray[Any]:
    names: dict[str, Any] = {}
    exec(models.NETWORK, names)
    return names["network"](*size)(rows)


def sentiment() -> Model:
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSequenceClassification.from_pretrained(name)

    @torch.inference_mode()
    def scores(batch: int) -> NDArray[Any]:
        tokens = tokenizer([SENTENCE] * batch, return_tensors="pt", return_token_type_ids=False)
        return model(**tokens).logits.softmax(-1).max(-1).values.numpy()

    return scores


@functools.cache
def photo() -> bytes:
    from PIL import Image

    file = io.BytesIO()
    Image.effect_mandelbrot((500, 375), (-2, -1, 1, 1), 50).convert("RGB").save(file, "JPEG")
    return file.getvalue()


def resnet(repository: Path) -> Model:
    import torch

    decode = runpy.run_path(str(repository / "decode/1/model.py"))["decode"]
    model = torch.jit.load(repository / "resnet/1/model.pt")

    @torch.inference_mode()
    def scores(batch: int) -> NDArray[Any]:
        pixels = torch.from_numpy(np.stack([decode(photo()) for _ in range(batch)]))
        return model(pixels).softmax(-1).topk(5).values.numpy()

    return scores
