"""Copies the device tensors that other workers have exported into this worker's own memory."""

import threading
import time
from dataclasses import dataclass, field

from inferlane.core.arrays import DeviceArray
from inferlane.core.errors import Code, InferenceError
from inferlane.core.spec import Shape
from inferlane.ipc.messages import Export
from inferlane.worker.devices.base import Ipc, IpcEvent, Stream
from inferlane.worker.devices.registry import Devices
from inferlane.worker.sharing.liveness import Liveness

_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 2e-5, 1e-3
_SWEEP_SECONDS = 0.25


class CannotOpen(Exception):
    """The exporter is alive, but this worker cannot open its handles."""


@dataclass(slots=True)
class _Opened:
    """Of one exporter, by handle."""

    memory: dict[bytes, DeviceArray] = field(default_factory=dict)
    events: dict[bytes, IpcEvent] = field(default_factory=dict)


class Importer:
    """Nothing is defined about a dead exporter's memory and events, so two rules hold.

    No stream waits for another process, since it could then wait for ever. The calling thread
    polls the ready event instead. And a copy counts only if its exporter outlived it.
    """

    def __init__(self, devices: Devices, liveness: Liveness) -> None:
        self._devices = devices
        self._liveness = liveness
        self._gpus: dict[int, tuple[Ipc, Stream]] = {}
        self._opened: dict[int, _Opened] = {}
        self._lock = threading.Lock()
        self._sweeper: threading.Thread | None = None

    def read(self, export: Export, datatype: str, shape: Shape) -> DeviceArray:
        """Waits for the copy. Raises CannotOpen, or InferenceError if the exporter is gone."""
        try:
            memory, event, stream = self._open(export)
        except Exception as error:
            self._require_alive(export)
            raise CannotOpen(error) from None
        self._poll(event, export)
        self._require_alive(export)  # a copy from freed memory could cost this worker its context
        copy = self._devices[export.device_id].device.allocate(datatype, shape, stream)
        stream.copy(copy, memory.rows(export.offset, export.offset + copy.nbytes))
        stream.record().synchronize()
        self._require_alive(export)
        return copy

    def _poll(self, event: IpcEvent, export: Export) -> None:
        delay = _MIN_POLL_SECONDS
        while self._liveness.is_alive(export.exporter) and not event.query():
            time.sleep(delay)
            delay = min(delay * 1.25, _MAX_POLL_SECONDS)

    def _require_alive(self, export: Export) -> None:
        if not self._liveness.is_alive(export.exporter):
            raise InferenceError(Code.UNAVAILABLE, "it was lost with the worker that held it")

    def _open(self, export: Export) -> tuple[DeviceArray, IpcEvent, Stream]:
        with self._lock:
            if export.device_id not in self._gpus:
                device = self._devices[export.device_id].device
                self._gpus[export.device_id] = (device.open_ipc(), device.new_stream())
            if self._sweeper is None:
                self._sweeper = threading.Thread(target=self._sweep, name="imports", daemon=True)
                self._sweeper.start()
            ipc, stream = self._gpus[export.device_id]
            opened = self._opened.setdefault(export.exporter, _Opened())
            if export.memory not in opened.memory:
                opened.memory[export.memory] = ipc.open_memory(export.memory)
            if export.event not in opened.events:
                opened.events[export.event] = ipc.open_event(export.event)
            return opened.memory[export.memory], opened.events[export.event], stream

    def _sweep(self) -> None:
        """A dead worker's memory stays on the GPU for as long as anybody has it open."""
        while True:
            time.sleep(_SWEEP_SECONDS)
            with self._lock:
                is_alive = self._liveness.is_alive
                self._opened = {key: each for key, each in self._opened.items() if is_alive(key)}
