"""What a model file of any tensor format looks like once it is open."""

import logging
from collections.abc import Callable, Container, Mapping
from typing import NamedTuple, Protocol, TypeAlias

from inferlane.core.arrays import Array, HostArray
from inferlane.core.errors import invalid
from inferlane.core.spec import Shape
from inferlane.worker.devices.base import Stream
from inferlane.worker.runtimes.base import Config, Instance, NamedArrays, Services


class TensorInfo(NamedTuple):
    """An input or output as the model's file describes it."""

    name: str
    datatype: str
    shape: Shape | None  # whole, with -1 for any size; None if even the rank is unknown
    max_rows: int | None = None  # the file's limit on a free first dimension


class Signature(NamedTuple):
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    max_batch_size: int = 0  # for auto-complete to give a config that has none
    pads_scalars: bool = False  # auto-complete gives a row's scalar the dims [1] and a reshape


class Module(Protocol):
    takes_device_tensors: bool  # whether, on a GPU, its inputs are to be put there first

    def describe(self, config: Config) -> Signature | None:
        """What the file says, under the names that the config uses. None if it says nothing."""

    def prepare(self, config: Config) -> None:
        """Get ready to run. Raises LoadError if the config does not fit."""

    def run(
        self, inputs: Mapping[str, Array], outputs: tuple[str, ...], stream: Stream | None
    ) -> NamedArrays:
        """Compute outputs that nothing else refers to.

        With a stream, which is current, inputs and outputs are ready in that stream's order.
        """


ModuleFactory: TypeAlias = Callable[[Instance, Services], Module]


def warn_of_unused_parameters(config: Config, used: Container[str], services: Services) -> None:
    for key in config["parameters"]:
        if key not in used and not key.startswith("inferlane."):
            services.log(logging.WARNING, f"parameter {key} has no effect")


def decode_text(name: str, array: HostArray) -> list[str]:
    """A BYTES input, for the formats whose strings are text."""
    try:
        return [element.decode() for element in array.values.ravel()]
    except UnicodeDecodeError as error:
        raise invalid(f"input '{name}' must hold UTF-8 text: {error}") from None
