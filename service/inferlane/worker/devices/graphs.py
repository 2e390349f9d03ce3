"""What inferlane needs of a device to record work once and replay it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from inferlane.core.arrays import Array
from inferlane.worker.devices.base import Stream

Outputs: TypeAlias = Sequence[tuple[str, Array]]


class Graph(NamedTuple):
    replay: Callable[[], None]  # queues the work on the current stream, at the same addresses
    outputs: Outputs  # a replay of any graph of the pool may overwrite them


class GraphPool(Protocol):
    """Graphs that share their working memory, and so must be replayed on one stream."""

    def capture(self, work: Callable[[Stream], Outputs]) -> Graph:
        """Record what `work` queues on the stream, which is current. None of it runs.

        Raises if `work` does, or if it waits for the device. The device is still usable then,
        and so are the earlier graphs, but this pool captures no more.
        """

    def reserved_bytes(self) -> int: ...

    def close(self) -> None:
        """Free the graphs. No replay may still be queued."""
