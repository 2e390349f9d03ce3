"""What is padded when requests of unequal length share a batch, and what is trimmed afterwards."""

from typing import NamedTuple, TypeAlias

Axes: TypeAlias = tuple[int, ...]  # of a tensor as the model sees it; 0 is the batch

# The settings, which messages on both sides name.
LENGTH_AXIS = "inferlane.length_axis"
PAD_VALUE = "inferlane.pad_value"
OUTPUT_LENGTH_AXIS = "inferlane.output_length_axis"


class Padding(NamedTuple):
    """By tensor name. A request has one length, which is the size of every axis named here.

    It holds only built-in types, so it can go to a worker.
    """

    inputs: dict[str, Axes]
    values: dict[str, bytes]  # one element for each of `inputs`
    outputs: dict[str, Axes]


def with_length(shape: tuple[int, ...], axes: Axes, length: int) -> tuple[int, ...]:
    return tuple([length if axis in axes else size for axis, size in enumerate(shape)])
