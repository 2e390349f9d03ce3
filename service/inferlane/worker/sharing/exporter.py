"""Puts device tensors where other workers can read them."""

import threading
from collections.abc import Callable
from dataclasses import replace

from inferlane.core.arrays import DeviceArray
from inferlane.ipc.messages import Export
from inferlane.worker.devices.base import Stream
from inferlane.worker.devices.registry import Devices
from inferlane.worker.sharing.liveness import Liveness
from inferlane.worker.sharing.pool import ExportPool, Slot


class Exporter:
    def __init__(
        self, devices: Devices, liveness: Liveness, on_failure: Callable[[Exception], None]
    ) -> None:
        self._devices = devices
        self._liveness = liveness
        self._on_failure = on_failure
        self._pools: dict[int, ExportPool] = {}
        self._lock = threading.Lock()
        self._failed = False

    def export(self, array: DeviceArray, stream: Stream) -> tuple[DeviceArray, Export] | None:
        """Queue a copy into the pool. None means that the tensor must go through the host."""
        if (slot := self._take(array)) is None:
            return None
        waiter = self._devices[array.device_id].waiter
        copy = replace(slot.memory, datatype=array.datatype, shape=array.shape, shared=True)
        if array.ready is not None:
            stream.wait(array.ready)
        stream.copy(copy, array)
        slot.event.record(stream)
        copy.ready = stream.record()
        waiter.hold(copy.ready, (array, copy))
        waiter.then(copy.ready, self._on_copied)
        handles = (slot.memory_handle, slot.offset, slot.event_handle)
        return copy, Export(self._liveness.own, array.device_id, *handles)

    def _take(self, array: DeviceArray) -> Slot | None:
        if self._failed or not array.nbytes:
            return None
        device_id = array.device_id
        try:
            with self._lock:
                if device_id not in self._pools:
                    self._pools[device_id] = ExportPool(self._devices[device_id].device.open_ipc())
            return self._pools[device_id].take(array.nbytes)
        except MemoryError:
            return None
        except Exception as error:
            self._failed = True
            self._on_failure(error)
            return None

    def _on_copied(self, error: Exception | None) -> None:
        if error is not None:  # the ready event will never come, and its readers must not wait
            self._failed = True
            self._liveness.resign()
