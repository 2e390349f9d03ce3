"""Decides which sequences have room in the cache, and which of their tokens the next step reads.

A sequence is given slots for its prompt and for some of its answer, and more as it grows. When
there are none, the youngest sequence gives its slots up, waits, and later reads its tokens again.
The oldest is never put back, so it always ends.
"""

from collections import deque
from collections.abc import Iterator
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

_GROWTH = 256  # tokens; most answers need no more than they are first given


class Scheduled(Protocol):
    tokens: list[int]
    max_length: int


S = TypeVar("S", bound=Scheduled)


class Chunk(NamedTuple):
    """The tokens of one sequence that a step reads."""

    tokens: list[int]
    slots: NDArray[np.int64]  # of all its tokens so far, which end with these
    is_last: bool  # the sequence has no more to read, so the step gives its next token


class _Place:
    def __init__(self) -> None:
        self.slots = np.empty(0, np.int64)
        self.cached = 0  # tokens whose keys and values are in their slots


class Scheduler(Generic[S]):
    """No sequence's `max_length` may pass `capacity`."""

    def __init__(self, capacity: int, max_running: int, max_prompt_tokens: int) -> None:
        self.running: dict[S, _Place] = {}  # the oldest first
        self.waiting: deque[S] = deque()
        self.used = 0
        self._is_free = np.ones(capacity, bool)
        self._max_running = max_running
        self._max_prompt_tokens = max_prompt_tokens

    def __iter__(self) -> Iterator[S]:
        return iter([*self.running, *self.waiting])

    def add(self, sequence: S) -> None:
        self.waiting.append(sequence)
        self._admit()

    def remove(self, sequence: S) -> None:
        if sequence in self.running:
            self._free(sequence)
        else:
            self.waiting.remove(sequence)
        self._admit()

    def next_step(self) -> dict[S, Chunk]:
        """Every answer advances by a token, and prompts share `max_prompt_tokens`."""
        for sequence, place in list(self.running.items()):
            while sequence in self.running and len(place.slots) < len(sequence.tokens):
                if not self._grow(sequence, place, least=1):
                    youngest = next(reversed(self.running))
                    self._free(youngest)
                    self.waiting.appendleft(youngest)
        unread = {each: len(each.tokens) - place.cached for each, place in self.running.items()}
        prompts = [each for each, count in unread.items() if count > 1]
        shares = share([unread[each] for each in prompts], self._max_prompt_tokens)
        counts = unread | dict(zip(prompts, shares, strict=True))
        return {each: self._take(each, count) for each, count in counts.items() if count}

    def _take(self, sequence: S, count: int) -> Chunk:
        place = self.running[sequence]
        start, end = place.cached, place.cached + count
        place.cached = end
        return Chunk(sequence.tokens[start:end], place.slots[:end], end == len(sequence.tokens))

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self._max_running:
            sequence, place = self.waiting[0], _Place()
            if not self._grow(sequence, place, least=_wanted(sequence)):
                return
            self.running[self.waiting.popleft()] = place

    def _grow(self, sequence: S, place: _Place, least: int) -> bool:
        count = min(_wanted(sequence) - len(place.slots), len(self._is_free) - self.used)
        if count < least:
            return False
        # The lowest, so that they tend to follow each other, and unneeded memory is never touched.
        slots = np.flatnonzero(self._is_free[: self.used + count])[:count]
        self._is_free[slots] = False
        place.slots = np.concatenate([place.slots, slots])
        self.used += count
        return True

    def _free(self, sequence: S) -> None:
        slots = self.running.pop(sequence).slots
        self.used -= len(slots)
        self._is_free[slots] = True


def _wanted(sequence: Scheduled) -> int:
    return min(len(sequence.tokens) + _GROWTH, sequence.max_length)


def share(needs: list[int], budget: int) -> list[int]:
    """The first may take half, so that it is never starved. The rest goes to the smallest first."""
    shares = [0] * len(needs)
    if needs:
        shares[0] = min(needs[0], (budget + 1) // 2)
    for index in sorted(range(len(needs)), key=needs.__getitem__):
        shares[index] += min(needs[index] - shares[index], budget - sum(shares))
    return shares
