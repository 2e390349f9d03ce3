"""What the pool relies on in a `Device`. The simulated one and CUDA must both pass."""

import threading

import numpy as np
import pytest

from inferlane.core import dlpack
from inferlane.core.arrays import HostArray, as_bytes
from inferlane.core.datatypes import BYTES, STORAGE
from inferlane.worker.devices.platform import CudaPlatform
from inferlane.worker.devices.registry import Devices
from tests.worker.devices.rig import KINDS, kernels_for


@pytest.fixture(scope="module", params=KINDS)
def kernels(request):
    return kernels_for(request.param)


@pytest.fixture(scope="module")
def devices(kernels):
    return Devices(getattr(kernels, "platform", None) or CudaPlatform())


@pytest.fixture
def device(devices):
    return devices[0].device


def upload(devices, values, datatype="FP32"):
    return devices[0].transfers.gather([HostArray(datatype, values)])


def pinned(devices, values):
    array = devices[0].staging.take("FP32", values.shape)
    array.values[...] = values
    return array


@pytest.mark.parametrize("datatype", [name for name in STORAGE if name != BYTES])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_every_datatype_and_shape_makes_the_round_trip(devices, datatype, shape):
    values = np.arange(1, 1 + np.prod(shape, dtype=int)).astype(STORAGE[datatype]).reshape(shape)
    back = devices.to_host(upload(devices, values, datatype))
    assert (back.datatype, back.shape) == (datatype, shape)
    assert as_bytes(back.values).tolist() == as_bytes(values).tolist()


def test_a_stream_runs_its_work_in_order(devices, device, kernels):
    stream = device.new_stream()
    source, result = pinned(devices, np.ones(4)), pinned(devices, np.zeros(4))
    array = device.allocate("FP32", (4,), stream)
    stream.copy(array, source)
    with stream.activate():
        kernels.add(kernels.from_capsule(dlpack.export(array)), 2, in_place=True)
    stream.copy(result, array)
    stream.record().synchronize()
    assert result.values.tolist() == [3] * 4


def test_a_wait_orders_one_stream_after_another(devices, device, kernels):
    first, second = device.new_stream(), device.new_stream()
    array, result = upload(devices, np.zeros(4, np.float32)), pinned(devices, np.zeros(4))
    first.wait(array.ready)
    with first.activate():
        for _ in range(5):
            kernels.add(kernels.from_capsule(dlpack.export(array)), 1, in_place=True)
    second.wait(first.record())
    second.copy(result, array)
    second.record().synchronize()
    assert result.values.tolist() == [5] * 4


def test_waiting_for_the_device_covers_a_stream_that_nobody_named(devices, device, kernels):
    array, result = upload(devices, np.zeros(4, np.float32)), pinned(devices, np.zeros(4))
    tensor = kernels.from_capsule(devices.lend(array))
    with kernels.on_side_stream():
        kernels.delay()
        kernels.add(tensor, 1, in_place=True)
        device.current_stream().copy(result, array)
    device.synchronize()
    assert result.values.tolist() == [1] * 4


def test_the_current_stream_belongs_to_the_thread(device):
    default, stream, seen = device.current_stream().handle, device.new_stream(), []
    with stream.activate():
        thread = threading.Thread(target=lambda: seen.append(device.current_stream().handle))
        thread.start()
        thread.join()
        assert device.current_stream().handle == stream.handle != default
    assert seen == [default] == [device.current_stream().handle]


def test_the_default_stream_has_its_number_in_dlpack(device):
    assert device.current_stream().handle == 1


def test_parts_on_both_sides_are_joined_by_rows(devices):
    values = np.arange(12, dtype=np.float32).reshape(6, 2)
    parts = [HostArray("FP32", values[:1]), upload(devices, values).rows(1, 4)]
    joined = devices.join_in_place([*parts, HostArray("FP32", values[4:])])
    assert devices.to_host(joined).values.tolist() == values.tolist()


def test_a_framework_shares_memory_both_ways(devices, kernels):
    array = upload(devices, np.ones(4, np.float32))
    tensor = kernels.add(kernels.from_capsule(devices.lend(array)), 1, in_place=True)
    received = devices.receive(tensor)
    assert received.address == kernels.address(tensor) == array.address
    assert devices.to_host(received).values.tolist() == [2] * 4


def test_a_pinned_buffer_is_reused_only_once_it_is_dropped(devices):
    staging = devices[0].staging
    held = staging.take("UINT8", (3 << 20,))
    address, view = held.address, held.values[10:]
    del held
    other = staging.take("UINT8", (3 << 20,))
    assert other.address != address
    del view
    assert staging.take("UINT8", (3 << 20,)).address == address


def test_a_working_device_has_no_fault(devices):
    devices.to_host(upload(devices, np.ones(4, np.float32)))
    assert devices.fault() is None
