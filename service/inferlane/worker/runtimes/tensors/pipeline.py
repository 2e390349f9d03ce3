"""Runs a lane's batches on a device: upload, compute and download, each on its own stream.

Each also has its own thread, so that none of them waits for another batch's. The lane's thread
stages and uploads, a second launches the model, which may block, and a third waits for results.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from inferlane.core.arrays import Array, DeviceArray, Event
from inferlane.core.datatypes import BYTES
from inferlane.worker.devices.event_waiter import EventWaiter
from inferlane.worker.devices.registry import Devices
from inferlane.worker.devices.transfers import Transfers
from inferlane.worker.runtimes.base import NamedArrays, Task
from inferlane.worker.runtimes.tensors.graphs import GraphedModule
from inferlane.worker.runtimes.tensors.module import Module


class DevicePipeline:
    def __init__(
        self,
        name: str,
        module: Module,
        devices: Devices,
        device_id: int,
        fail: Callable[[Task, BaseException], None],
    ) -> None:
        opened = devices[device_id]
        self._module = module
        self._devices = devices
        self._device_id = device_id
        self._fail = fail
        self._compute = opened.device.new_stream()
        self._launcher = EventWaiter(f"{name} launch")
        self._finisher = EventWaiter(f"{name} finish")
        self._releaser = EventWaiter(f"{name} release")
        self._transfers = Transfers(opened.device, opened.staging, self._releaser)

    def place(self, parts: Sequence[Array]) -> Array:
        if parts[0].datatype == BYTES:
            return self._devices.join_on_host(parts)
        return self._devices.join_on_device(parts, self._device_id, self._transfers)

    def execute(self, task: Task) -> None:
        self._launcher.then(None, lambda _: self._launch(task))

    def when_finished(self, callback: Callable[[], None]) -> None:
        self._launcher.then(None, lambda _: self._finisher.then(None, lambda _: callback()))

    def close(self) -> None:
        def close_the_rest(_: object) -> None:
            if isinstance(module := self._module, GraphedModule):
                self._finisher.then(None, lambda _: module.close())  # after the last batch has run
            self._finisher.close()
            self._releaser.close()

        self._launcher.then(None, close_the_rest)  # a queued launch still needs the other two
        self._launcher.close()
        for waiter in (self._launcher, self._finisher, self._releaser):
            waiter.join()  # their callbacks refer to the model, whose memory is given back next

    def _launch(self, task: Task) -> None:
        try:
            outputs, computed = self._run(task)
            leaving = {
                name: array
                for name, array in outputs
                if isinstance(array, DeviceArray) and not task.header.stays(name, array.device_id)
            }
            if not leaving:
                # The next step can queue its work behind the event without waiting for it.
                task.respond(outputs)
                self._finisher.then(computed, functools.partial(self._report, task))
                return
            copies, downloaded = self._transfers.download(list(leaving.values()))
            fetched = dict(zip(leaving, copies, strict=True))
            outputs = [(name, fetched.get(name, array)) for name, array in outputs]
            self._finisher.then(downloaded, functools.partial(self._finish, task, outputs))
        except BaseException as error:
            self._fail(task, error)

    def _run(self, task: Task) -> tuple[NamedArrays, Event]:
        stream = self._compute
        inputs = dict(task.take_inputs())
        try:
            for array in inputs.values():
                if isinstance(array, DeviceArray) and array.ready is not None:
                    stream.wait(array.ready)
            with stream.activate():
                outputs = self._module.run(inputs, task.header.outputs, stream)
        finally:
            # Other streams allocated the inputs. A model that raised may have queued work too.
            computed = stream.record()
            self._finisher.hold(computed, inputs)
        return [(name, _ready_at(computed, array)) for name, array in outputs], computed

    def _finish(self, task: Task, outputs: NamedArrays, error: Exception | None) -> None:
        if error is None:
            try:
                task.respond(outputs)
            except Exception as failure:
                error = failure
        self._report(task, error)

    def _report(self, task: Task, error: Exception | None) -> None:
        if error is not None:
            self._fail(task, error)


def _ready_at(event: Event, array: Array) -> Array:
    return replace(array, ready=event) if isinstance(array, DeviceArray) else array
