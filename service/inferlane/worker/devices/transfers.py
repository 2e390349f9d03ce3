"""Copies to, from and within one device, on streams of their own so that they overlap compute."""

from collections.abc import Sequence

import numpy as np

from inferlane.core.arrays import Array, DeviceArray, Event, HostArray
from inferlane.core.spec import Shape
from inferlane.worker.devices.base import Device, Stream
from inferlane.worker.devices.event_waiter import EventWaiter
from inferlane.worker.devices.staging import Staging


class Transfers:
    """One lane's copies. Another lane's never queue behind them."""

    def __init__(self, device: Device, staging: Staging, waiter: EventWaiter) -> None:
        self._device = device
        self._staging = staging
        self._waiter = waiter
        self._inbound = device.new_stream()
        self._outbound = device.new_stream()

    def gather(self, parts: Sequence[Array]) -> DeviceArray:
        """Queue the copies that join the parts by rows in new device memory."""
        stream = self._inbound
        target = self._device.allocate(parts[0].datatype, joined_shape(parts), stream)
        sources: list[Array]
        if all(isinstance(part, HostArray) for part in parts):
            sources = [self._stage(parts)]
        else:
            sources = [p if isinstance(p, DeviceArray) else self._stage([p]) for p in parts]
        try:
            if len(sources) == 1:
                _copy(stream, target, sources[0])
            else:
                start = 0
                for source in sources:
                    _copy(stream, target.rows(start, start + source.shape[0]), source)
                    start += source.shape[0]
        finally:
            target.ready = stream.record()
            self._waiter.hold(target.ready, sources)
        return target

    def download(self, arrays: Sequence[DeviceArray]) -> tuple[list[HostArray], Event]:
        """Queue copies to the host. The arrays hold garbage until the event has passed."""
        stream = self._outbound
        targets = [self._staging.take(array.datatype, array.shape) for array in arrays]
        try:
            for target, array in zip(targets, arrays, strict=True):
                _copy(stream, target, array)
        finally:
            done = stream.record()
            self._waiter.hold(done, (arrays, targets))
        return targets, done

    def _stage(self, parts: Sequence[Array]) -> HostArray:
        staged = self._staging.take(parts[0].datatype, joined_shape(parts))
        values = [part.values for part in parts if isinstance(part, HostArray)]
        if len(values) == 1:
            np.copyto(staged.values, values[0])
        else:
            np.concatenate(values, out=staged.values)
        return staged


def joined_shape(parts: Sequence[Array]) -> Shape:
    if len(parts) == 1:
        return parts[0].shape
    return (sum(part.shape[0] for part in parts), *parts[0].shape[1:])


def _copy(stream: Stream, target: Array, source: Array) -> None:
    if isinstance(source, DeviceArray) and source.ready is not None:
        stream.wait(source.ready)
    if source.nbytes:
        stream.copy(target, source)
