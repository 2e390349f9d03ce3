"""Limits how many request bodies arrive at once, so that a flood waits in its senders' memory."""

import asyncio
from collections import deque
from collections.abc import Hashable

from inferlane.core.allocator import bytes_in_use

LARGE_BYTES = 1 << 20

_BUDGET_BYTES = 24 << 20
_FIRST_READS, _MAX_READS = 2, 32
_REMEMBER_SIZE_SECONDS = 2.0
_SMALL_BYTES = 32 << 10
_MAX_SMALL_PEERS = 1024
_CHECK_SECONDS = 0.25
_UNCOUNTED = -1  # the ticket of a read that is outside the limit


class Intake:
    """Gives out turns to read a body. A turn is a ticket, which is handed back to `leave`.

    gRPC tells a message's size only once all of it is here, so the limit follows recent sizes. It
    starts low, and rises while small requests wait for it. Peers take turns.

    Callers that stall must not keep their turns. But on a busy machine large bodies are merely
    slow, and more turns would make them slower still and multiply the memory. So turns are taken
    back only when no read has ended and the heap, in which the bodies pile up, has stopped growing.
    """

    def __init__(self, front_ends: int, may_read: asyncio.Event | None) -> None:
        self._may_read = may_read
        # Each front end has an equal share of the limits, and at least one turn.
        self._front_ends = front_ends
        self._budget_bytes = _BUDGET_BYTES // front_ends
        self._max_reads = _MAX_READS // front_ends
        self._limit = self._first_reads = max(1, _FIRST_READS // front_ends)
        self._reads = 0
        self._generation = 1  # of the tickets that count
        self._size = 0  # the largest of late
        self._expiry: asyncio.TimerHandle | None = None
        self._waiting: dict[Hashable, deque[asyncio.Future[int]]] = {}
        self._small: dict[Hashable, None] = {}  # peers whose last body was small skip the line
        self._timer: asyncio.TimerHandle | None = None
        self._any_ended = False  # since the last check
        self._stalls = 0  # since the line was last empty, or a large body last arrived

    def try_enter(self) -> int:
        """0 if the caller must `enter`."""
        return 0 if self._may_read and not self._may_read.is_set() else self._next_ticket()

    async def enter(self, peer: Hashable) -> int:
        if peer in self._small:
            del self._small[peer]
            return _UNCOUNTED
        turn: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(peer, deque()).append(turn)
        self._admit()
        try:
            await turn
            while self._may_read and not self._may_read.is_set():
                await self._may_read.wait()
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.leave(turn.result(), 0)
            raise
        return turn.result()

    def leave(self, ticket: int, size: int, peer: Hashable = None) -> None:
        """`peer` is the one that was given to `enter`."""
        if peer and 0 < size < _SMALL_BYTES:
            self._small[peer] = None
            if len(self._small) > _MAX_SMALL_PEERS:
                del self._small[next(iter(self._small))]
        if ticket == self._generation:
            self._reads -= 1
            self._any_ended = True
            if size and self._waiting:
                self._limit += 1
                self.expect(size)
        if size >= LARGE_BYTES:
            self._stalls = 0
            self.expect(size)
        if self._waiting:
            self._admit()

    def expect(self, size: int) -> None:
        self._size = max(self._size, size)
        fitting = min(self._budget_bytes // (self._size or 1), self._max_reads)
        self._limit = max(1, min(self._limit, fitting))
        if self._expiry and size >= LARGE_BYTES:  # a flood of them goes on
            self._expiry.cancel()
            self._expiry = None
        if not self._expiry:
            loop = asyncio.get_running_loop()
            self._expiry = loop.call_later(_REMEMBER_SIZE_SECONDS, self._forget_size)

    def _forget_size(self) -> None:
        self._expiry, self._size = None, 0
        self._limit = min(self._limit, self._first_reads) if self._waiting else self._first_reads

    def _next_ticket(self) -> int:
        if self._reads >= self._limit:
            return 0
        self._reads += 1
        return self._generation

    def _admit(self) -> None:
        while self._waiting and self._reads < self._limit:
            if turn := self._take(next(iter(self._waiting)), 0):
                turn.set_result(self._next_ticket())
        if self._waiting and not self._timer:
            self._any_ended = False
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(_CHECK_SECONDS, self._check, bytes_in_use())

    def _take(self, peer: Hashable, index: int) -> asyncio.Future[int] | None:
        """One of the peer's turns, unless its caller has left. The peer goes to the back."""
        turns = self._waiting.pop(peer)
        turn = turns[index]
        del turns[index]
        if turns:
            self._waiting[peer] = turns
        return None if turn.done() else turn

    def _check(self, heap_before: int) -> None:
        self._timer = None
        if not self._waiting:
            self._stalls = 0
        elif self._may_read and not self._may_read.is_set():
            pass  # those with a turn wait for the scheduler, so no client has stalled
        elif not self._any_ended and bytes_in_use() - heap_before < LARGE_BYTES:
            self._generation += 1
            self._reads, self._limit = 0, 1
            # Many connections may have stalled together. So each time, twice as many get a turn,
            # beginning with the newest caller, who is the least likely to be among them.
            turns = max(1, (1 << self._stalls) // self._front_ends)
            for peer in list(reversed(self._waiting))[:turns]:
                if turn := self._take(peer, -1):
                    turn.set_result(self._next_ticket() or _UNCOUNTED)
            self._stalls = min(self._stalls + 1, 16)
        self._admit()
