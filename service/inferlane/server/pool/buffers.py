"""The front end's references to tensors in shared memory and in workers.

Python's reference counts are the bookkeeping: a handle is freed when nothing refers to it, so
success, error, cancellation and a worker's death need no code of their own.
"""

import asyncio
import itertools
import math
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

from inferlane.core.datatypes import BYTES, STORAGE
from inferlane.core.errors import Code, InferenceError, LoadError
from inferlane.core.request import Handle, Tensor
from inferlane.ipc.arena import MIN_SHARED_BYTES, REGION_BYTES, Allocator, Arena, create_arena
from inferlane.ipc.messages import Download, Export, Message, OnDevice, Payload, Release, WireTensor
from inferlane.server.pool.channel import Channel
from inferlane.server.pool.cuda_ipc import IpcAvailability

_MAX_REGIONS = 1 << 16
_POLL_SECONDS = 0.01

Ask: TypeAlias = Callable[..., Awaitable[Any]]  # `WorkerConnection.ask`


@dataclass(slots=True, eq=False)
class Block:
    """A buffer in the arena."""

    _arena: Arena
    offset: int
    nbytes: int
    _free: Callable[[], None]

    def view(self) -> memoryview:
        return self._arena.view(self.offset, self.nbytes)

    def __del__(self) -> None:
        self._free()


@dataclass(slots=True, eq=False)
class Resident:
    """A tensor that stays in the worker that made it."""

    channel: Channel
    token: int
    nbytes: int

    def view(self) -> memoryview:
        raise InferenceError(Code.INTERNAL, "a tensor was left in a worker that cannot consume it")

    def __del__(self) -> None:
        self.channel.send_from_finalizer(Release(self.token))


class DeviceHandle(ABC):
    """Implements `Handle` for a tensor on a GPU that any worker can be given."""

    nbytes: int

    def view(self) -> memoryview:
        raise InferenceError(Code.INTERNAL, "a tensor was left on a GPU, where it cannot be read")

    @abstractmethod
    async def fetch(self, gpu: int | None) -> bytes | Handle:
        """A copy in host memory, or an export on that GPU. Raises InferenceError.

        Do not cancel it, or the worker's copy would never be released.
        """


class Exported(DeviceHandle):
    """A resident that other workers on its GPU can open."""

    def __init__(self, resident: Resident, export: Export, origin: "Payloads") -> None:
        self.nbytes = resident.nbytes
        self.resident = resident
        self.export = export
        self._origin = origin

    async def fetch(self, gpu: int | None) -> bytes | Handle:
        try:
            return await self._origin.ask_for_copy(self.nbytes, Download, self.resident.token)
        except LoadError as error:
            message = f"it was lost with the worker that held it ({error})"
            raise InferenceError(Code.UNAVAILABLE, message) from None


class Region:
    """A worker's part of the arena. It outlives the worker while its buffers are in use."""

    def __init__(self, number: int, recycle: Callable[[int], None]) -> None:
        self.number = number
        self._recycle = recycle

    def __del__(self) -> None:
        self._recycle(self.number)


class SharedMemory:
    """The arena, with this process's own region. Only the owner of the first hands out others."""

    def __init__(self, arena: Arena, region: int = 0) -> None:
        self.arena = arena
        self._allocator = Allocator(arena, region)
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


_Loan: TypeAlias = Block | tuple[DeviceHandle, int | None]  # with the reader's GPU


class Payloads:
    """Converts tensors for one channel, and holds what its peer has borrowed."""

    def __init__(
        self,
        channel: Channel,
        memory: SharedMemory | None = None,
        region: Region | None = None,
        cuda_ipc: IpcAvailability | None = None,
        ask: Ask | None = None,
    ) -> None:
        self._cuda_ipc = cuda_ipc
        self._ask = ask
        self._exports = weakref.WeakSet[Exported]()
        self._channel = channel
        self._memory = memory
        self._region = region
        self._tokens = itertools.count(1)
        self._lent: dict[int, _Loan] = {}

    @property
    def has_ipc(self) -> bool:
        return self._cuda_ipc is not None and self._cuda_ipc.is_on

    def pack(self, tensors: Iterable[Tensor], gpu: int | None = None) -> list[WireTensor]:
        """Raises InferenceError, with nothing lent, if a tensor cannot go to this peer.

        `gpu` is where the reader takes device tensors, if it does.
        """
        loans: dict[int, _Loan] = {}
        packed = []
        for tensor in tensors:
            payload = self._payload(tensor, loans, gpu)
            name, datatype, shape = tensor.name, tensor.datatype, tensor.shape
            packed.append((name, datatype, shape, payload, tensor.shared, tensor.parameters))
        if loans:
            self._lent.update(loans)
        return packed

    def unpack(self, tensors: list[WireTensor]) -> list[Tensor]:
        unpacked = []
        for name, datatype, shape, payload, shared, parameters in tensors:
            data = payload if isinstance(payload, bytes) else self._handle(datatype, shape, payload)
            unpacked.append(Tensor(name, datatype, shape, data, shared, parameters))
        return unpacked

    async def ask_for_copy(
        self, nbytes: int, kind: Callable[..., Message], *fields: object
    ) -> bytes | Handle:
        """Ask a question whose answer is a payload, and unpack that. Raises LoadError."""
        assert self._ask
        payload = await self._ask(kind, *fields)
        if self._channel.closed:  # its part of the arena may have been erased since it answered
            raise LoadError("the worker has ended")
        return payload if isinstance(payload, bytes) else self._handle("UINT8", (nbytes,), payload)

    async def refetch(self, token: int) -> Payload:
        """Another payload for a lent tensor that the peer cannot open. Raises InferenceError."""
        loan = self._lent.get(token)
        if isinstance(loan, tuple):
            handle, gpu = loan
            data = await handle.fetch(gpu)
            if not self._channel.closed:
                return self.pack([Tensor("", "UINT8", (handle.nbytes,), data)], gpu)[0][3]
        raise InferenceError(Code.UNAVAILABLE, "its reader has gone")

    @property
    def has_exports(self) -> bool:
        return bool(self._exports)

    async def exports_released(self) -> None:
        """Wait until nobody needs the tensors that the peer has exported so far."""
        waiting = weakref.WeakSet(self._exports)
        while waiting and not self._channel.closed:  # noqa: ASYNC110 (a finalizer sets no event)
            await asyncio.sleep(_POLL_SECONDS)

    def release(self, token: int) -> None:
        del self._lent[token]

    def close(self) -> None:
        """Only once the peer is dead: until then it may write to what it has borrowed."""
        self._lent.clear()
        self._region = None

    def _payload(self, tensor: Tensor, loans: dict[int, _Loan], gpu: int | None) -> Payload:
        data = tensor.data
        if isinstance(data, bytes) and len(data) < MIN_SHARED_BYTES:
            return data
        if isinstance(data, Exported) and data.resident.channel is self._channel:
            return data.resident.token
        if isinstance(data, DeviceHandle):
            token = next(self._tokens)
            gpu = gpu if self.has_ipc and tensor.datatype != BYTES else None
            loans[token] = (data, gpu)
            export = data.export if isinstance(data, Exported) else None
            fields = export[:] if export and export.device_id == gpu else None
            return OnDevice(token=token, nbytes=data.nbytes, export=fields)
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
        self, datatype: str, shape: tuple[int, ...], payload: tuple[int, int, int] | int | OnDevice
    ) -> Handle:
        channel = self._channel
        if isinstance(payload, int):
            return Resident(channel, payload, math.prod(shape) * STORAGE[datatype].itemsize)
        if isinstance(payload, dict):
            assert payload["export"]
            resident = Resident(channel, payload["token"], payload["nbytes"])
            self._exports.add(exported := Exported(resident, Export(*payload["export"]), self))
            return exported
        assert self._memory
        offset, size, token = payload

        def free(region: Region | None = self._region) -> None:  # the argument keeps it alive
            channel.send_from_finalizer(Release(token), is_urgent=False)

        return Block(self._memory.arena, offset, size, free)
