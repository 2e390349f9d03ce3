"""Whole servers on a device, simulated or real."""

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.clients import infer, infer_later
from tests.support.metrics import statistics
from tests.support.models import out, parameter, step
from tests.support.server import eventually
from tests.worker.devices import scenarios
from tests.worker.devices.kernels_simulated import FAULT_WIDTH, OUT_OF_MEMORY_WIDTH
from tests.worker.devices.rig import BATCHED, KINDS, ON_DEVICE, Rig, report, rows

_ADDRESSES = """
class TritonPythonModel:
    def execute(self, requests):
        x = on_device(requests[0])
        y = kernels.add(x, 1)
        addresses = np.array([[kernels.address(x), kernels.address(y)]], np.uint64)
        tensors = [pb_utils.Tensor.from_dlpack("Y", y), pb_utils.Tensor("AT", addresses)]
        return [pb_utils.InferenceResponse(tensors)]
"""
_PADDED = (
    "dynamic_batching { preferred_batch_size: 4 max_queue_delay_microseconds: 60000000 }\n"
    + parameter("inferlane.length_axis", 1)
    + parameter("inferlane.output_length_axis", "Y=1")
)
_HELD = """
class TritonPythonModel:
    def execute(self, requests):
        print("holding")
        while not requests[0].is_cancelled():
            time.sleep(0.005)
        return [pb_utils.InferenceResponse([])]
"""


@pytest.fixture(scope="module", params=KINDS)
def server(request, tmp_path_factory):
    rig = Rig(request.param, tmp_path_factory.mktemp("models"))
    scenarios.build(rig, onnx=False)  # which needs a build of its own on CUDA
    rig.add_python("addresses", _ADDRESSES, BATCHED + ON_DEVICE + out("AT", "UINT64", [2]))
    rig.add_python("held", _HELD, BATCHED + ON_DEVICE)
    rig.add_chain("to_held", "one", "held")
    rig.repository.add_ensemble(
        "same_memory",
        BATCHED + out("FIRST", "UINT64", [2]) + out("LAST", "UINT64", [2]),
        step("one", {"X": "X"}, {"Y": "a"}),
        step("addresses", {"X": "a"}, {"Y": "b", "AT": "FIRST"}),
        step("ten_in_place", {"X": "b"}, {"Y": "c"}),
        step("addresses", {"X": "c"}, {"Y": "Y", "AT": "LAST"}),
    )
    rig.add_module("padded", 100, config=_PADDED)
    rig.add_chain("through_padded", "one", "padded", "ten_in_place")
    with rig.serve() as server:
        yield server.ready()


def assert_nothing_is_left(client):
    eventually(lambda: report(client)["allocated"] == 0, "device memory to be freed")


@pytest.mark.parametrize("model", [m for m in scenarios.EXPECTED if m not in scenarios.WITH_ONNX])
def test_answers_are_right_and_every_tensor_is_freed(client, model):
    for _ in range(3):
        assert scenarios.wrong_answers(client, model) == []
    assert_nothing_is_left(client)


def test_steps_see_the_same_device_memory(client):
    answer = infer(client, "same_memory", {"X": rows(0)})
    assert np.array_equal(answer["Y"], rows(13))
    assert answer["FIRST"][0, 1] == answer["LAST"][0, 0]


@pytest.mark.parametrize(("model", "added"), [("padded", 100), ("through_padded", 111)])
def test_tensors_of_unequal_length_share_a_batch(client, model, added):
    before = statistics(client, "padded").execution_count
    inputs = [rows(0, 1, width=3), rows(1000, 2, width=5), rows(2000, 1, width=9)]
    futures = [infer_later(client, model, {"X": x}) for x in inputs]
    for x, future in zip(inputs, futures, strict=True):
        assert np.array_equal(future.result(60)["Y"], x + added)
    assert_nothing_is_left(client)
    eventually(lambda: statistics(client, "padded").execution_count == before + 1, "one batch")


def test_models_on_one_gpu_share_a_worker(server):
    assert len(server.workers()) == 2  # the GPU's, and that of "elsewhere"


def test_out_of_memory_fails_only_its_batch(client):
    worker = report(client)["pid"]
    inputs = [rows(0), rows(0, width=OUT_OF_MEMORY_WIDTH), rows(5)]
    before, guilty, after = (infer_later(client, "three_steps", {"X": x}) for x in inputs)
    assert "out of memory" in str(guilty.exception(60))
    assert np.array_equal(before.result(60)["Y"], rows(111))
    assert np.array_equal(after.result(60)["Y"], rows(116))
    assert report(client)["pid"] == worker
    assert_nothing_is_left(client)


def test_cancelling_frees_the_tensors_of_running_and_queued_steps(server, client):
    futures = [infer_later(client, "to_held", {"X": rows(index)}) for index in range(4)]
    server.wait_for_log(r"\[held\] holding")
    assert report(client)["allocated"] > 0
    for future in futures:
        future.call.cancel()
    assert_nothing_is_left(client)


def test_a_sticky_error_replaces_the_worker(server, client):
    worker = report(client)["pid"]
    with pytest.raises(InferenceServerException, match=r"lost its GPU context.*assert"):
        infer(client, "one", {"X": rows(0, width=FAULT_WIDTH)})
    assert scenarios.wrong_answers(client, "through_capsule") == []
    assert report(client)["pid"] != worker
    assert_nothing_is_left(client)
