"""Turns a worker's arrays into message payloads and back, and tracks who still needs them."""

import itertools

from inferlane.core import strings
from inferlane.core.arrays import Array, HostArray, as_bytes, from_bytes, view_memory
from inferlane.core.datatypes import BYTES
from inferlane.devices.registry import Devices
from inferlane.ipc.arena import MIN_SHARED_BYTES, Allocator, Arena
from inferlane.ipc.messages import Payload, Release, WireTensor
from inferlane.worker.channel import Outbox
from inferlane.worker.residents import Residents


class _Lease:
    """Another process's buffer. It is reused only after the model drops its last view of it."""

    __slots__ = ("_outbox", "_release")

    def __init__(self, outbox: Outbox, token: int) -> None:
        self._outbox = outbox
        self._release = Release(token)

    def __del__(self) -> None:
        self._outbox.post(self._release)


class Tensors:
    def __init__(self, outbox: Outbox, devices: Devices, arena: Arena | None, region: int) -> None:
        self._outbox = outbox
        self._devices = devices
        self._arena = arena
        self._allocator = Allocator(arena, region) if arena else None
        self._tokens = itertools.count(1)
        self._buffers: dict[int, tuple[int, int]] = {}
        self._residents = Residents()

    def claim(self, tensor: WireTensor) -> Array:
        """Call once for every tensor received. Raises ValueError for malformed BYTES."""
        _, datatype, shape, payload, shared = tensor
        if isinstance(payload, bytes):
            return HostArray(datatype, from_bytes(datatype, shape, payload))
        if isinstance(payload, int):
            array = self._residents.get(payload).reshaped(shape)
            array.shared |= shared
            return array
        assert self._arena
        offset, size, token = payload
        lease = _Lease(self._outbox, token)
        if datatype == BYTES:
            data = bytes(self._arena.view(offset, size))
            return HostArray(datatype, from_bytes(datatype, shape, data))
        values = view_memory(self._arena.address(offset, size), datatype, shape, lease)
        return HostArray(datatype, values, shared)

    def offer(
        self, arrays: list[tuple[str, Array]], keep: tuple[str, ...], producer: int = 0
    ) -> list[WireTensor]:
        """Copy the arrays out, but for those in `keep`, which stay here until released."""
        tensors: list[WireTensor] = []
        try:
            for name, array in arrays:
                payload: Payload
                if name in keep and array.datatype != BYTES:
                    payload = next(self._tokens)
                    siblings = [t[3] for t in tensors if isinstance(t[3], int)]
                    self._residents.add(payload, array, producer, siblings)
                else:
                    payload = self._copy_out(array)
                tensors.append((name, array.datatype, array.shape, payload, False))
        except BaseException as error:
            for _, _, _, payload, _ in tensors:
                if not isinstance(payload, bytes):
                    self.release(payload if isinstance(payload, int) else payload[2])
            if isinstance(error, UnicodeError):
                raise ValueError(f"tensor '{name}' cannot be sent: {error}") from None
            raise
        return tensors

    def evict(self, tensor: WireTensor) -> WireTensor:
        """The same tensor, for a reader in another worker."""
        name, datatype, shape, token, _ = tensor
        if not isinstance(token, int):
            return tensor
        payload = self._copy_out(self._residents.get(token))
        self.release(token)
        return (name, datatype, shape, payload, False)

    def release(self, token: int) -> None:
        if not self._residents.remove(token):
            assert self._allocator
            self._allocator.free(*self._buffers.pop(token))

    def _copy_out(self, array: Array) -> Payload:
        values = (array if isinstance(array, HostArray) else self._devices.to_host(array)).values
        data: bytes | memoryview
        if array.datatype == BYTES:
            data = strings.pack(values.ravel().tolist())
        elif values.nbytes < MIN_SHARED_BYTES:
            return values.tobytes()
        else:
            data = as_bytes(values).data
        if self._allocator is None or len(data) < MIN_SHARED_BYTES:
            return bytes(data)
        token = next(self._tokens)
        buffer = self._buffers[token] = (self._allocator.store(data), len(data))
        return (*buffer, token)
