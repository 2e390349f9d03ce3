"""The parts under device tensors that leave a worker."""

import itertools
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, strategies

from inferlane.core.arrays import HostArray
from inferlane.ipc.messages import Export, IpcFailed
from inferlane.worker.devices.platform import CudaPlatform
from inferlane.worker.devices.registry import Devices
from inferlane.worker.sharing.exporter import Exporter
from inferlane.worker.sharing.importer import Importer
from inferlane.worker.sharing.liveness import Liveness
from inferlane.worker.sharing.pool import ExportPool
from inferlane.worker.streams import OutputStreams
from inferlane.worker.tensors import Remote, Tensors
from tests.worker.devices import simulated, simulated_ipc
from tests.worker.devices.rig import KINDS

MIB = 1 << 20


@pytest.fixture(scope="module", params=KINDS)
def device(request):
    return (CudaPlatform() if request.param == "cuda" else simulated.Platform()).open(0)


@pytest.fixture(scope="module")
def ipc(device):
    return simulated_ipc.Ipc(device) if isinstance(device, simulated.Device) else device.open_ipc()


def test_a_process_cannot_open_its_own_handle_or_a_made_up_one(ipc):
    memory, handle = ipc.allocate(2 * MIB)
    assert (memory.nbytes, len(handle)) == (2 * MIB, 64)
    for refused in (handle, bytes(64)):
        with pytest.raises(RuntimeError, match="CUDA_ERROR_"):
            ipc.open_memory(refused)


def test_an_event_passes_with_its_stream_each_time_it_is_recorded(device, ipc):
    (event, _), stream = ipc.new_event(), device.new_stream()
    for _ in range(2):
        if isinstance(device, simulated.Device):
            stream.stall()
        event.record(stream)
        assert not (isinstance(device, simulated.Device) and event.query())
        stream.record().synchronize()
        assert event.query()


@given(strategies.lists(strategies.integers(-5, 40 * MIB).filter(bool), max_size=20))
def test_slots_never_overlap(ipc, steps):
    """A step takes a slot of its size, or drops one if it is negative."""
    pool, slots = ExportPool(ipc), []
    for step in steps:
        if step > 0:
            slots.append(pool.take(step))
        elif slots:
            del slots[step % len(slots)]
        spans = sorted((slot.memory.address, slot.memory.nbytes) for slot in slots)
        assert all(a + size <= b for (a, size), (b, _) in itertools.pairwise(spans))
        assert len({slot.event_handle for slot in slots}) == len(slots) == pool.slots_in_use


@pytest.mark.parametrize(("size", "most"), [(1, 256), (64 * MIB, 16), (1024 * MIB, 1)])
def test_a_full_pool_refuses_until_a_slot_is_dropped(ipc, size, most):
    pool = ExportPool(ipc)
    slots = [pool.take(size) for _ in range(most)]
    with pytest.raises(MemoryError):
        pool.take(size)
    address = slots.pop(0).memory.address
    assert pool.take(size).memory.address == address


def test_an_exporter_whose_device_faults_tells_its_readers(monkeypatch):
    """A Python model's worker goes on until a request of its own fails."""

    def fault():
        raise simulated.DeviceFault("illegal address")

    monkeypatch.setattr(simulated.Device, "open_ipc", lambda d: simulated_ipc.Ipc(d), raising=False)
    devices, resigned = Devices(simulated.Platform()), threading.Event()
    exporter = Exporter(devices, SimpleNamespace(own=1, resign=resigned.set), pytest.fail)
    stream = devices[0].device.new_stream()
    stream.stall()
    stream.launch(fault)
    assert exporter.export(devices[0].device.allocate("FP32", (4,), stream), stream)
    assert resigned.wait(60)


def test_the_outputs_of_a_response_download_with_one_wait():
    devices = Devices(simulated.Platform())
    values = {name: np.full(2, index, np.float32) for index, name in enumerate("ABCD")}
    arrays = [(n, devices[0].transfers.gather([HostArray("FP32", v)])) for n, v in values.items()]
    before = devices[0].device.queued.copy()
    *fetched, kept = OutputStreams(devices).download(arrays, ["D"])
    queued = devices[0].device.queued - before
    assert (queued["download"], queued["record"]) == (3, 1)
    assert [array.values.tolist() for _, array in fetched] == [[0, 0], [1, 1], [2, 2]]
    assert kept == arrays[3]


@pytest.mark.parametrize(("error", "reports"), [(RuntimeError, 1), (MemoryError, 0)])
def test_a_full_gpu_is_no_reason_to_give_up_ipc(monkeypatch, error, reports):
    def refuse(ipc, handle):
        raise error("cuIpcOpenMemHandle failed")

    monkeypatch.setattr(simulated.Device, "open_ipc", lambda d: simulated_ipc.Ipc(d), raising=False)
    monkeypatch.setattr(simulated_ipc.Ipc, "open_memory", refuse)
    monkeypatch.setattr(Liveness, "__init__", lambda liveness, fd: None)
    monkeypatch.setattr(Liveness, "is_alive", lambda liveness, exporter: True)
    monkeypatch.setattr(Importer, "_sweep", lambda importer: None)
    sent = []
    tensors = Tensors(SimpleNamespace(send=sent.append), Devices(simulated.Platform()), None, 0, -1)
    assert tensors.read(Remote("FP32", (1,), Export(1, 0, b"", 0, b""), None)) is None
    assert [type(message) for message in sent] == [IpcFailed] * reports
