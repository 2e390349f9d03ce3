"""Turns a worker's arrays into message payloads and back, and tracks who still needs them."""

import itertools
import weakref
from functools import partial
from typing import NamedTuple

from inferlane.core import strings
from inferlane.core.arrays import (
    Array,
    DeviceArray,
    HostArray,
    Lease,
    as_bytes,
    from_bytes,
    view_memory,
)
from inferlane.core.datatypes import BYTES
from inferlane.core.errors import describe, printable
from inferlane.core.spec import Shape
from inferlane.ipc.arena import MIN_SHARED_BYTES, Allocator, Arena
from inferlane.ipc.messages import Export, IpcFailed, OnDevice, Payload, Release, WireTensor
from inferlane.worker.channel import Outbox
from inferlane.worker.devices.registry import Devices
from inferlane.worker.residents import ResidentTensors
from inferlane.worker.runtimes.base import NamedArrays
from inferlane.worker.sharing.exporter import Exporter
from inferlane.worker.sharing.importer import CannotOpen, Importer
from inferlane.worker.sharing.liveness import Liveness
from inferlane.worker.streams import OutputStreams


class Remote(NamedTuple):
    """A tensor on a GPU in another process. Reading it takes a wait, which the inbox must not."""

    datatype: str
    shape: Shape
    export: Export | None
    loan: Lease[Release]


def as_small(arrays: NamedArrays) -> list[WireTensor] | None:
    """The usual case, if it is that: small numeric arrays on the host, which go in the message."""
    tensors: list[WireTensor] = []
    for name, array in arrays:
        if type(array) is not HostArray or type(name) is not str or not name.isascii():
            return None
        datatype, values = array.datatype, array.values
        if datatype == BYTES or values.nbytes >= MIN_SHARED_BYTES:
            return None
        tensors.append((name, datatype, values.shape, values.tobytes(), False, array.parameters))
    return tensors


class Tensors:
    def __init__(
        self,
        outbox: Outbox,
        devices: Devices,
        arena: Arena | None,
        region: int,
        exporters_fd: int | None,
    ) -> None:
        self._outbox = outbox
        self._devices = devices
        self._arena = arena
        self._allocator = Allocator(arena, region) if arena else None
        self._tokens = itertools.count(1)
        self._buffers: dict[int, tuple[int, int]] = {}
        self._residents = ResidentTensors()
        self._streams = weakref.WeakValueDictionary[int, OutputStreams]()
        self._own_streams = self.streams_of(0)  # for the copies that belong to no lane
        self._exporter: Exporter | None = None
        self._importer: Importer | None = None
        self.has_ipc = exporters_fd is not None
        if exporters_fd is not None:
            liveness = Liveness(exporters_fd)
            self._exporter = Exporter(devices, liveness, self._report_ipc_failure)
            self._importer = Importer(devices, liveness)

    def streams_of(self, lane_id: int) -> OutputStreams:
        """They are the same for as long as somebody holds them."""
        known = self._streams.get(lane_id)
        return known or self._streams.setdefault(lane_id, OutputStreams(self._devices))

    def claim(self, tensor: WireTensor) -> Array | Remote:
        """Call once for every tensor received. Raises ValueError for malformed BYTES."""
        _, datatype, shape, payload, shared, _ = tensor
        if isinstance(payload, bytes):
            return HostArray(datatype, from_bytes(datatype, shape, payload))
        if isinstance(payload, int):
            array = self._residents.get(payload).reshaped(shape)
            array.shared |= shared
            return array
        if isinstance(payload, dict):
            export = Export(*payload["export"]) if payload["export"] else None
            # Sent at once, or an idle reader would fill the exporter's pool and delay its unload.
            loan = Lease(Release(payload["token"]), partial(self._outbox.send, wait=False))
            return Remote(datatype, shape, export, loan)
        assert self._arena
        offset, size, token = payload
        # The other process reuses its buffer only after the model drops its last view of it.
        lease = Lease(Release(token), self._outbox.post)
        if datatype == BYTES:
            data = bytes(self._arena.view(offset, size))
            return HostArray(datatype, from_bytes(datatype, shape, data))
        values = view_memory(self._arena.address(offset, size), datatype, shape, lease)
        return HostArray(datatype, values, shared)

    def read(self, remote: Remote) -> DeviceArray | None:
        """A private copy, or None if the tensor cannot be read where it is."""
        if remote.export and self._importer:
            try:
                return self._importer.read(remote.export, remote.datatype, remote.shape)
            except CannotOpen as error:
                if not isinstance(cause := error.args[0], MemoryError):  # that may not last
                    self._report_ipc_failure(cause)
        return None

    def offer(
        self,
        arrays: NamedArrays,
        keep: tuple[str, ...],
        export: tuple[tuple[str, int], ...] = (),
        streams: OutputStreams | None = None,
        *,
        may_change: bool = True,
    ) -> list[WireTensor]:
        """Copy the arrays into payloads. Those in `keep` stay in this worker until released.

        If the arrays `may_change` after this returns, it waits for the copies that it exports.
        """
        if not keep and (small := as_small(arrays)) is not None:
            return small
        streams = streams or self._own_streams
        tensors: list[WireTensor] = []
        exported: dict[int, OnDevice] = {}
        try:
            if export:
                # The reader of a kept array may write to it, and another output may be its alias.
                self._export(arrays, keep, export, streams, exported, may_change or bool(keep))
            staying = (*keep, *[arrays[index][0] for index in exported]) if exported else keep
            arrays = streams.download(arrays, staying)
            for index, (name, array) in enumerate(arrays):
                payload: Payload
                if index in exported:
                    payload = exported.pop(index)
                elif name in keep and array.datatype != BYTES:
                    payload = next(self._tokens)
                    siblings = [t[3] for t in tensors if isinstance(t[3], int)]
                    self._residents.add(payload, array, id(streams), siblings)
                else:
                    payload = self._copy_out(array)
                name = printable(name)
                tensors.append(
                    (name, array.datatype, array.shape, payload, False, array.parameters)
                )
        except BaseException as error:
            for payload in (*exported.values(), *(tensor[3] for tensor in tensors)):
                self._withdraw(payload)
            if isinstance(error, UnicodeError):
                raise ValueError(f"tensor '{name}' cannot be sent: {error}") from None
            raise
        return tensors

    def evict(self, tensors: list[WireTensor], streams: OutputStreams) -> list[WireTensor]:
        """The same tensors, for a reader in another worker. They are released even if it raises."""
        kept = {index: t[3] for index, t in enumerate(tensors) if isinstance(t[3], int)}
        try:
            arrays = [(tensors[i][0], self._residents.get(token)) for i, token in kept.items()]
            evicted = dict(zip(kept, self.offer(arrays, (), (), streams), strict=True))
        except BaseException:
            for tensor in tensors:
                self._withdraw(tensor[3])
            raise
        for token in kept.values():
            self.release(token)
        return [evicted.get(index, tensor) for index, tensor in enumerate(tensors)]

    def download(self, token: int) -> Payload:
        """A copy in host memory of a tensor that was exported."""
        return self.offer([("", self._residents.get(token))], ())[0][3]

    def _withdraw(self, payload: Payload) -> None:
        """Release a payload that will not be sent."""
        if isinstance(payload, dict):
            self.release(payload["token"])
        elif not isinstance(payload, bytes):
            self.release(payload if isinstance(payload, int) else payload[2])

    def release(self, token: int) -> None:
        if not self._residents.remove(token):
            assert self._allocator
            self._allocator.free(*self._buffers.pop(token))

    def _export(
        self,
        arrays: NamedArrays,
        keep: tuple[str, ...],
        export: tuple[tuple[str, int], ...],
        streams: OutputStreams,
        exported: dict[int, OnDevice],
        waits: bool,
    ) -> None:
        """Fills `exported` by index, so that the caller can release them if this raises."""
        events = {}
        for index, (name, array) in enumerate(arrays):
            if not (self._exporter and isinstance(array, DeviceArray)) or name in keep:
                continue
            if (name, array.device_id) in export and (
                result := self._exporter.export(array, streams.for_export(array.device_id))
            ):
                # It is a resident too, because a process cannot open its own handle.
                (copy, where), token = result, next(self._tokens)
                self._residents.add(token, copy, id(streams), ())
                exported[index] = OnDevice(token=token, nbytes=array.nbytes, export=where[:])
                events[array.device_id] = copy.ready
        for event in events.values():
            if waits and event is not None:
                event.synchronize()

    def _report_ipc_failure(self, error: Exception) -> None:
        if not self._devices.fault():  # a new worker cures that
            self._outbox.send(IpcFailed(printable(describe(error))))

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
