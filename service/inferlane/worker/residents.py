"""The tensors that wait in this worker for their next consumer."""

import itertools
import threading
from collections.abc import Sequence
from dataclasses import replace

from inferlane.core.arrays import Array, HostArray


class ResidentTensors:
    """A consumer may write to what it gets, so memory that is handed out twice is marked shared."""

    def __init__(self) -> None:
        self._arrays: dict[int, tuple[Array, tuple[int, int]]] = {}
        self._by_origin: dict[tuple[int, int], set[int]] = {}
        self._lock = threading.Lock()

    def add(self, token: int, array: Array, producer: int, siblings: Sequence[int]) -> None:
        """`siblings` are the tokens of the same response."""
        array = replace(array)
        if isinstance(array, HostArray) and not array.values.flags.writeable:
            array.shared = True
        # Keyed by producer too, because a step that works in place returns its input's address.
        start = array.address
        origin = (producer, start)
        with self._lock:
            same_start = self._by_origin.setdefault(origin, set())
            for other_token in (*siblings, *itertools.islice(same_start, 1)):
                other, (_, other_start) = self._arrays[other_token]
                if start < other_start + other.nbytes and other_start < start + array.nbytes:
                    array.shared = other.shared = True
            same_start.add(token)
            self._arrays[token] = (array, origin)

    def get(self, token: int) -> Array:
        return self._arrays[token][0]

    def remove(self, token: int) -> bool:
        if token not in self._arrays:
            return False
        with self._lock:
            array, origin = self._arrays.pop(token)
            self._by_origin[origin].remove(token)
            if not self._by_origin[origin]:
                del self._by_origin[origin]
        del array  # outside the lock: freeing it may run a model's finalizers
        return True
