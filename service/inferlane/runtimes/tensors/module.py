"""What a model file of any tensor format looks like once it is open."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol, TypeAlias

from inferlane.core.arrays import Array
from inferlane.core.spec import Shape
from inferlane.devices.base import Stream
from inferlane.runtimes.base import Config, Instance, NamedArrays, Services


class Port(NamedTuple):
    """An input or output as the model's file describes it."""

    name: str
    datatype: str
    shape: Shape | None  # whole, with -1 for any size; None if even the rank is unknown
    max_rows: int | None = None  # the file's limit on a free first dimension


class Signature(NamedTuple):
    inputs: list[Port]
    outputs: list[Port]


class Module(Protocol):
    @property
    def takes_device_tensors(self) -> bool:
        """Whether, on a GPU, its inputs are to be put there first."""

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


def parameter(config: Config, key: str) -> str | None:
    value = config["parameters"].get(key)
    return None if value is None else str(value["string_value"]).strip()
