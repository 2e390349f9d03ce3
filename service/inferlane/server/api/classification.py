"""The classification extension: an output's best classes, in place of its scores."""

import math
from collections.abc import Sequence

import numpy as np

from inferlane.core import strings
from inferlane.core.datatypes import BYTES, STORAGE, widen_bf16
from inferlane.core.errors import invalid
from inferlane.core.request import Tensor


def check(name: str, datatype: str) -> None:
    if datatype in (BYTES, "BOOL"):
        raise invalid(
            f"class result not available for output '{name}' due to unsupported type '{datatype}'"
        )


def classify(tensor: Tensor, count: int, labels: Sequence[bytes], *, batched: bool) -> Tensor:
    """Each element reads `score:index` or `score:index:label`, best first."""
    check(tensor.name, tensor.datatype)
    scores = widen_bf16(tensor.datatype, np.frombuffer(tensor.content(), STORAGE[tensor.datatype]))
    batch = tensor.shape[:1] if batched else ()
    rows = scores.reshape(math.prod(batch), math.prod(tensor.shape[len(batch) :]))
    is_float = rows.dtype.kind == "f"
    # Sort in descending order. Integers are inverted, since negating an unsigned one would wrap.
    best = np.argsort(-rows if is_float else ~rows, axis=1, kind="stable")[:, :count]
    elements = [
        f"{score:{'f' if is_float else 'd'}}:{index}".encode()
        + (b":" + labels[index] if index < len(labels) and labels[index] else b"")
        for indices, values in zip(
            best.tolist(), np.take_along_axis(rows, best, 1).tolist(), strict=True
        )
        for index, score in zip(indices, values, strict=True)
    ]
    return Tensor(tensor.name, BYTES, (*batch, best.shape[1]), strings.pack(elements))
