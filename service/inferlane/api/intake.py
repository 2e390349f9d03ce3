"""Limits how many request bodies arrive at once, so that a flood waits in its senders' memory.

gRPC tells a message's size only once all of it is here, so the limit follows recent sizes:
it starts low, and rises while small requests wait for it.
"""

import asyncio
from collections import deque
from collections.abc import Hashable

LARGE_BYTES = 1 << 20

_BUDGET_BYTES = 24 << 20
_FIRST_READS, _MAX_READS = 2, 32
_MEMORY_SECONDS = 2.0
_MODEST_BYTES = 32 << 10
_MAX_MODEST_PEERS = 1024
# Once none has ended for this long, the reads stop counting: their clients are slow, or gone.
_PATIENCE_SECONDS = 0.25
_SLOWEST_BYTES_PER_SECOND = 100e6


class Intake:
    """Each `try_enter` that succeeds, and each `enter`, gives an era to hand to `leave`."""

    def __init__(self) -> None:
        self._reads = 0
        self._limit = _FIRST_READS
        self._era = 1
        self._size = 0  # the largest of late
        self._expiry: asyncio.TimerHandle | None = None
        self._waiting: dict[Hashable, deque[asyncio.Future[int]]] = {}  # peers take turns
        self._modest: dict[Hashable, None] = {}  # peers whose last body to wait proved small
        self._timer: asyncio.TimerHandle | None = None

    def try_enter(self) -> int:
        """0 if the caller must `enter`."""
        if self._reads >= self._limit:
            return 0
        self._reads += 1
        return self._era

    async def enter(self, peer: Hashable) -> int:
        if peer in self._modest:
            del self._modest[peer]
            return -1
        turn: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(peer, deque()).append(turn)
        self._admit()
        try:
            return await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.leave(turn.result(), 0)
            raise

    def leave(self, era: int, size: int, peer: Hashable = None) -> None:
        """`peer` is the one that was given to `enter`."""
        if peer and 0 < size < _MODEST_BYTES:
            self._modest[peer] = None
            if len(self._modest) > _MAX_MODEST_PEERS:
                del self._modest[next(iter(self._modest))]
        if size >= LARGE_BYTES or (size and self._waiting):
            self._limit += 1
            self.expect(size)
        if era == self._era:
            self._reads -= 1
        if self._waiting:
            self._admit()

    def expect(self, size: int) -> None:
        self._size = max(self._size, size)
        fitting = min(_BUDGET_BYTES // (self._size or 1), _MAX_READS)
        self._limit = max(1, min(self._limit, fitting))
        if not self._expiry:
            self._expiry = asyncio.get_running_loop().call_later(_MEMORY_SECONDS, self._start_over)

    def _start_over(self) -> None:
        self._expiry, self._size, self._limit = None, 0, _FIRST_READS
        self._admit()

    def _admit(self) -> None:
        admitted = False
        while self._waiting and self._reads < self._limit:
            peer = next(iter(self._waiting))
            turns = self._waiting.pop(peer)
            if not (turn := turns.popleft()).done():
                turn.set_result(self.try_enter())
                admitted = True
            if turns:
                self._waiting[peer] = turns
        if self._timer and (admitted or not self._waiting):
            self._timer.cancel()
            self._timer = None
        if self._waiting and not self._timer:
            patience = _PATIENCE_SECONDS + min(self._size / _SLOWEST_BYTES_PER_SECOND, 0.5)
            self._timer = asyncio.get_running_loop().call_later(patience, self._forget)

    def _forget(self) -> None:
        self._timer = None
        self._era += 1
        self._reads, self._limit = 0, min(self._limit, _FIRST_READS)
        self._admit()
