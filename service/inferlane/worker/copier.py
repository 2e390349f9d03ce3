"""Makes the device copies that the front end asks for, away from the inbox."""

import os
from concurrent.futures import ThreadPoolExecutor

from inferlane.core.errors import InferenceError, describe, printable
from inferlane.ipc import messages as m
from inferlane.worker.connection import Connection
from inferlane.worker.devices.registry import Devices
from inferlane.worker.process import EXIT_DEVICE_FAULT
from inferlane.worker.sharing.regions import ClientRegions

# A copy may wait for a model's kernels, and others should not wait with it.
_MAX_THREADS = 64


class Copier:
    def __init__(self, connection: Connection, devices: Devices) -> None:
        self._connection = connection
        self._devices = devices
        self._regions = ClientRegions(devices)
        self._threads = ThreadPoolExecutor(_MAX_THREADS, "inferlane copier")

    def handle(self, question: m.ToCopier) -> None:
        self._threads.submit(self._answer, question)

    def _answer(self, question: m.ToCopier) -> None:
        outbox = self._connection.outbox
        try:
            answer = m.Answer(question.question_id, self._copy(question), None)
        except Exception as error:
            if fault := self._devices.fault():
                outbox.send(m.Fatal(f"lost its GPU context ({fault})"))
                os._exit(EXIT_DEVICE_FAULT)
            text = error.message if isinstance(error, InferenceError) else describe(error)
            answer = m.Answer(question.question_id, None, printable(text))
        outbox.send(answer)

    def _copy(self, question: m.ToCopier) -> m.Payload | None:
        tensors = self._connection.tensors
        match question:
            case m.Download(_, token):
                return tensors.download(token)
            case m.OpenRegion(_, region):
                self._regions.open(m.CudaRegion(*region))
            case m.CloseRegion(_, region_id):
                self._regions.close(region_id)
            case m.ReadRegion(_, region, offset, size, gpu):
                memory = self._regions.open(m.CudaRegion(*region)).rows(offset, offset + size)
                export = () if gpu is None else (("", gpu),)
                return tensors.offer([("", memory)], (), export)[0][3]
            case m.WriteRegion(_, region, offset, tensor):
                array = self._connection.calls.fetch(tensor[0], tensors.claim(tensor))
                self._regions.write(m.CudaRegion(*region), offset, array)
        return None
