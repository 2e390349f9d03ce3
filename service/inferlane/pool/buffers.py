"""The front end's hold on tensors in shared memory and in workers.

Python's reference counts are the bookkeeping: a handle is freed when nothing refers to it, so
success, error, cancellation and a worker's death need no code of their own.
"""

import itertools
import math
import os
from collections.abc import Callable, Iterable

from inferlane.core.datatypes import STORAGE
from inferlane.core.errors import Code, InferenceError
from inferlane.core.request import Handle, Tensor
from inferlane.ipc.arena import MIN_SHARED_BYTES, REGION_BYTES, Allocator, Arena, create_arena
from inferlane.ipc.messages import Payload, Release, WireTensor
from inferlane.pool.channel import Channel

_MAX_REGIONS = 1 << 16


class Block:
    """A buffer in the arena."""

    __slots__ = ("_arena", "_free", "nbytes", "offset")

    def __init__(self, arena: Arena, offset: int, nbytes: int, free: Callable[[], None]) -> None:
        self._arena = arena
        self._free = free
        self.offset = offset
        self.nbytes = nbytes

    def view(self) -> memoryview:
        return self._arena.view(self.offset, self.nbytes)

    def __del__(self) -> None:
        self._free()


class Resident:
    """A tensor that stays in the worker that made it."""

    __slots__ = ("channel", "nbytes", "token")

    def __init__(self, channel: Channel, token: int, nbytes: int) -> None:
        self.channel = channel
        self.token = token
        self.nbytes = nbytes

    def view(self) -> memoryview:
        raise InferenceError(Code.INTERNAL, "a tensor was left in a worker that cannot consume it")

    def __del__(self) -> None:
        self.channel.send_from_finalizer(Release(self.token))


class Region:
    """A worker's part of the arena. It outlives the worker while its buffers are in use."""

    def __init__(self, number: int, recycle: Callable[[int], None]) -> None:
        self.number = number
        self._recycle = recycle

    def __del__(self) -> None:
        self._recycle(self.number)


class SharedMemory:
    """The arena, whose first region is the front end's own."""

    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        self._allocator = Allocator(arena, 0)
        self._unused = itertools.count(1)
        self._recycled: list[int] = []

    @classmethod
    def create(cls) -> "SharedMemory | None":
        arena = create_arena(_MAX_REGIONS)
        return cls(arena) if arena else None

    def new_region(self) -> Region:
        return Region(self._recycled.pop() if self._recycled else next(self._unused), self._recycle)

    def store(self, data: bytes | memoryview) -> Block:
        offset, size = self._allocator.store(data), len(data)
        return Block(self.arena, offset, size, lambda: self._allocator.free(offset, size))

    def _recycle(self, number: int) -> None:
        self.arena.discard(number * REGION_BYTES, REGION_BYTES)
        self._recycled.append(number)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.arena.fd)


class Payloads:
    """Converts tensors for one channel, and holds what its peer has borrowed."""

    def __init__(
        self, channel: Channel, memory: SharedMemory | None = None, region: Region | None = None
    ) -> None:
        self._channel = channel
        self._memory = memory
        self._region = region
        self._tokens = itertools.count(1)
        self._lent: dict[int, Block] = {}

    def pack(self, tensors: Iterable[Tensor]) -> list[WireTensor]:
        """Raises InferenceError, with nothing lent, if a tensor cannot go to this peer."""
        loans: dict[int, Block] = {}
        packed = []
        for tensor in tensors:
            payload = self._payload(tensor, loans)
            packed.append((tensor.name, tensor.datatype, tensor.shape, payload, tensor.shared))
        if loans:
            self._lent.update(loans)
        return packed

    def unpack(self, tensors: list[WireTensor]) -> list[Tensor]:
        return [
            Tensor(name, datatype, shape, payload, shared)
            if isinstance(payload, bytes)
            else Tensor(name, datatype, shape, self._handle(datatype, shape, payload), shared)
            for name, datatype, shape, payload, shared in tensors
        ]

    def release(self, token: int) -> None:
        del self._lent[token]

    def close(self) -> None:
        """Only once the peer is dead: until then it may write to what it has borrowed."""
        self._lent.clear()
        self._region = None

    def _payload(self, tensor: Tensor, loans: dict[int, Block]) -> Payload:
        data = tensor.data
        if isinstance(data, bytes) and len(data) < MIN_SHARED_BYTES:
            return data
        if isinstance(data, Resident):
            if data.channel is not self._channel:
                message = f"tensor '{tensor.name}' was lost with the worker that held it"
                raise InferenceError(Code.UNAVAILABLE, message)
            return data.token
        try:
            if self._memory is None:
                return bytes(tensor.content())
            if not isinstance(data, Block):
                data = tensor.data = self._memory.store(tensor.content())
                tensor.shared = False
        except (MemoryError, OSError) as error:
            message = f"no memory for the {tensor.nbytes} bytes of '{tensor.name}': {error}"
            raise InferenceError(Code.UNAVAILABLE, message) from None
        token = next(self._tokens)
        loans[token] = data
        return (data.offset, data.nbytes, token)

    def _handle(
        self, datatype: str, shape: tuple[int, ...], payload: tuple[int, int, int] | int
    ) -> Handle:
        channel = self._channel
        if isinstance(payload, int):
            return Resident(channel, payload, math.prod(shape) * STORAGE[datatype].itemsize)
        assert self._memory
        offset, size, token = payload

        def free(region: Region | None = self._region) -> None:  # the argument keeps it alive
            channel.send_from_finalizer(Release(token))

        return Block(self._memory.arena, offset, size, free)
