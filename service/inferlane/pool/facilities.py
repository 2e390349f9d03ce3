"""What all of a pool's workers use."""

import weakref
from dataclasses import dataclass, field

from inferlane.core.model_metrics import Families
from inferlane.core.request import Catalog
from inferlane.ipc.messages import Verbosity
from inferlane.pool.buffers import SharedMemory
from inferlane.pool.channel import Channel


class Verbose:
    """Whether workers send their models' verbose messages, which otherwise cost nothing."""

    def __init__(self) -> None:
        self._on = False
        self._channels: weakref.WeakSet[Channel] = weakref.WeakSet()

    def subscribe(self, channel: Channel) -> None:
        self._channels.add(channel)
        channel.send(Verbosity(self._on))

    def set(self, on: bool) -> None:
        self._on = on
        for channel in list(self._channels):
            channel.send(Verbosity(on))


@dataclass(frozen=True)
class Facilities:
    memory: SharedMemory | None
    catalog: Catalog
    metrics: Families = field(default_factory=Families)
    verbose: Verbose = field(default_factory=Verbose)
