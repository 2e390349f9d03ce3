"""Pads the inputs of merged requests on the right, and trims their outputs again."""

from collections.abc import Sequence

import numpy as np

from inferlane.core.arrays import HostArray
from inferlane.core.datatypes import BYTES
from inferlane.core.padding import Axes, Padding, with_length
from inferlane.worker.task import RequestTask


def lengths_of(tasks: Sequence[RequestTask], padding: Padding) -> list[int]:
    """Empty if no input has a length. The front end has checked that a request's inputs agree."""
    for name, _ in tasks[0].inputs:
        if axes := padding.inputs.get(name):
            return [dict(task.inputs)[name].shape[axes[0]] for task in tasks]
    return []


def pad(array: HostArray, axes: Axes, length: int, element: bytes) -> HostArray:
    values = array.values
    padded = np.empty(with_length(values.shape, axes, length), values.dtype)
    padded.fill(element if array.datatype == BYTES else np.frombuffer(element, values.dtype)[0])
    padded[tuple(map(slice, values.shape))] = values
    return HostArray(array.datatype, padded)


def trim(array: HostArray, axes: Axes, length: int) -> HostArray:
    kept = array.values[tuple(map(slice, with_length(array.shape, axes, length)))]
    return HostArray(array.datatype, np.ascontiguousarray(kept), array.shared)
