"""Where the pool hands over the messages that it receives. It keeps no request itself."""

from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Protocol, TypeAlias

from inferlane.core.errors import InferenceError
from inferlane.ipc.messages import FromLane, Message
from inferlane.server.pool.buffers import Payloads
from inferlane.server.pool.channel import Channel


class Listener(Protocol):
    """Sends an instance its requests, and knows which of them are in flight."""

    @property
    def is_busy(self) -> bool: ...

    def quiet_seconds(self) -> float:
        """For how long the instance has had work that it could do, and has sent nothing."""

    async def finish_batches(self) -> None: ...

    def handle(self, message: FromLane) -> None: ...

    def on_lost(self, error: InferenceError) -> None:
        """The instance is gone, and so is every request that it had."""


class Lane(Protocol):
    """An instance, as the connection to its worker sees it."""

    model: str
    is_loading: bool  # for the first time, and not after a crash

    def handle(self, message: FromLane) -> None: ...

    def on_worker_exit(self, cause: str, loading: Collection[str]) -> None:
        """`loading` has the models that were loading in the worker."""


class Peer(Protocol):
    """Serves what the models of one process ask for: BLS calls, logging, metrics and loads."""

    def handle(self, message: Message) -> None: ...

    def close(self) -> None: ...


# It is given the process's channel and payloads, the worker, and the worker's lanes by their ids.
OpenPeer: TypeAlias = Callable[[Channel, Payloads, Hashable, Mapping[int, Lane]], Peer]
