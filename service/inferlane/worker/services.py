"""What the worker does for the model of one lane."""

import logging
import os

from inferlane.devices.registry import Devices
from inferlane.ipc.launch import Launch
from inferlane.ipc.messages import Fatal, Log
from inferlane.runtimes.base import Incoming, Outgoing
from inferlane.worker.connection import Connections

_EXIT_DEVICE_FAULT = 70


class LaneServices:
    def __init__(
        self, lane_id: int, model: str, connections: Connections, devices: Devices, launch: Launch
    ) -> None:
        self._lane_id = lane_id
        self._model = model
        self._connections = connections
        self._lowest_level = logging.DEBUG if launch.verbose else logging.INFO
        self._warned: set[str] = set()
        self.devices = devices
        self.shares_worker = launch.shared

    def log(self, level: int, text: str, *, wait: bool = True) -> None:
        if level >= self._lowest_level:
            self._connections.current().outbox.send(Log(self._model, level, text), wait=wait)

    def warn_once(self, text: str) -> None:
        if text not in self._warned and len(self._warned) < 100:
            self._warned.add(text)
            self.log(logging.WARNING, text)

    def call(self, call: Outgoing) -> Incoming:
        lane_id = None if self._connections.forked else self._lane_id
        return self._connections.current().calls.invoke(call, lane_id)

    def is_model_ready(self, name: str, version: str) -> bool:
        return self._connections.current().calls.is_model_ready(name, version)

    def exit_if_device_faulted(self) -> None:
        """After an illegal address or a device assert, only a new process can use the GPU."""
        if fault := self.devices.fault():
            self._connections.current().outbox.send(Fatal(f"lost its GPU context ({fault})"))
            os._exit(_EXIT_DEVICE_FAULT)
