"""What the worker does for the model of one lane."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from inferlane.core.errors import printable
from inferlane.core.model_metrics import FamilyHandle, Kind, Labels
from inferlane.core.statistics import Usage
from inferlane.ipc import messages as m
from inferlane.worker.connection import Connections
from inferlane.worker.devices.registry import Devices
from inferlane.worker.process import EXIT_DEVICE_FAULT
from inferlane.worker.runtimes.base import BlsCall, BlsResponses


@dataclass(slots=True, eq=False)
class LaneServices:
    lane_id: int
    _model: str
    _connections: Connections
    devices: Devices
    shares_worker: bool
    _warned: set[str] = field(default_factory=set)

    def log(
        self, level: int, text: str, call_ids: Sequence[int] = (), *, wait: bool = True
    ) -> None:
        if level > logging.DEBUG or self._connections.verbose:
            message = m.Log(self._model, level, printable(text), tuple(call_ids), self.lane_id)
            self._connections.current().outbox.send(message, wait=wait)

    def warn_once(self, text: str) -> None:
        if text not in self._warned and len(self._warned) < 100:
            self._warned.add(text)
            self.log(logging.WARNING, text)

    def report_usage(self, usage: Usage, *, flush: bool = False) -> None:
        outbox = self._connections.current().outbox
        (outbox.send if flush else outbox.post)(m.ReportUsage(self.lane_id, usage[:]))

    def call(self, call: BlsCall) -> BlsResponses:
        lane_id = 0 if self._connections.forked else self.lane_id
        return self._connections.current().calls.invoke(call, lane_id)

    def is_model_ready(self, name: str, version: str) -> bool:
        return bool(self._connections.current().calls.ask(m.AskReady, name, version))

    def load_model(self, name: str, config: str, files: Mapping[str, bytes]) -> None:
        self._connections.current().calls.ask(m.Load, self._model, name, config, dict(files))

    def unload_model(self, name: str, dependents: bool) -> None:
        self._connections.current().calls.ask(m.Unload, self._model, name, dependents)

    def declare_family(self, name: str, description: str, kind: Kind) -> FamilyHandle:
        return _RemoteFamily(self._connections, name, description, kind)

    def exit_if_device_faulted(self) -> None:
        """After an illegal address or a device assert, only a new process can use the GPU."""
        if fault := self.devices.fault():
            self._connections.current().outbox.send(m.Fatal(f"lost its GPU context ({fault})"))
            os._exit(EXIT_DEVICE_FAULT)


class _RemoteFamily:
    """Implements `FamilyHandle` for a family that the front end keeps."""

    _declaration: int | None = None

    def __init__(self, connections: Connections, name: str, description: str, kind: Kind) -> None:
        self.kind = kind
        self._name = name
        self._connections = connections
        self._origin = connections.current()
        self._declaration = self._origin.calls.ask(m.DeclareFamily, name, description, int(kind))

    def open(self, labels: Labels, bounds: tuple[float, ...]) -> None:
        self._connections.current().outbox.send(m.OpenSeries(self._name, labels, bounds))

    def update(self, labels: Labels, value: float, replace: bool) -> None:
        self._connections.current().outbox.send(m.UpdateSeries(self._name, labels, value, replace))

    def read(self, labels: Labels) -> float:
        return float(self._connections.current().calls.ask(m.ReadSeries, self._name, labels))

    def __del__(self) -> None:
        if self._declaration is not None:
            self._origin.outbox.send(m.ForgetFamily(self._declaration), wait=False)
