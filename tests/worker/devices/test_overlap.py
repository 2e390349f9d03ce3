"""What the simulated device's own record shows: how much is copied, and what runs side by side."""

import itertools
from collections import Counter

import numpy as np
import pytest

from tests.support.clients import infer, infer_later
from tests.worker.devices.rig import Rig, on_gpu, report, rows


@pytest.fixture
def rig(tmp_path):
    return Rig("simulated", tmp_path)


def run_at_once(client, model, count, amount):
    futures = [infer_later(client, model, {"X": rows(index)}) for index in range(count)]
    for index, future in enumerate(futures):
        assert np.array_equal(future.result(60)["Y"], rows(index + amount))


def overlapping(timeline):
    return {
        frozenset((first[0], second[0]))
        for first, second in itertools.combinations(timeline, 2)
        if first[2] < second[3] and second[2] < first[3]
    }


def copies(client):
    return Counter(kind for kind, *_ in report(client)["timeline"])


def test_a_three_step_ensemble_makes_one_upload_and_one_download(rig):
    for name in "abc":
        rig.add_module(name, 1)
    rig.add_chain("chain", *"abc")
    with rig.serve() as server:
        client = server.ready().client()
        run_at_once(client, "chain", 1, 3)
        assert copies(client) == {"upload": 1, "kernel": 3, "download": 1}
        for _ in range(10):
            run_at_once(client, "chain", 1, 3)
        assert report(client)["pinned"] <= 3  # reused, not pinned anew for each copy


def test_a_stacked_batch_makes_one_upload_and_one_download(rig):
    batching = "dynamic_batching { preferred_batch_size: 4 max_queue_delay_microseconds: 60000000 }"
    rig.add_module("model", 1, config=batching)
    with rig.serve() as server:
        client = server.ready().client()
        run_at_once(client, "model", 4, 1)
        assert copies(client) == {"upload": 1, "kernel": 1, "download": 1}


def test_two_lanes_compute_side_by_side(rig):
    rig.add_module("model", 1, instances=on_gpu(2))
    with rig.serve(hold_for_kernels=2) as server:
        client = server.ready().client()
        run_at_once(client, "model", 2, 1)
        assert frozenset({"kernel"}) in overlapping(report(client)["timeline"])


def test_one_lane_copies_while_it_computes(rig):
    rig.add_module("model", 1)
    with rig.serve(hold_for_kernels=3) as server:
        client = server.ready().client()
        run_at_once(client, "model", 3, 1)
        together = overlapping(report(client)["timeline"])
        assert {frozenset({"upload", "kernel"}), frozenset({"download", "kernel"})} <= together
        assert frozenset({"kernel"}) not in together


def test_an_ensemble_over_two_gpus_keeps_each_request_on_one(rig):
    for name in "ab":
        rig.add_module(name, 1, instances=on_gpu(gpus=(0, 1)))
    rig.add_chain("chain", *"ab")
    with rig.serve(gpus=2) as server:
        client = server.ready().client()
        assert len(server.workers()) == 2
        run_at_once(client, "chain", 6, 2)
        assert copies(client) == {"upload": 3, "kernel": 6, "download": 3}  # GPU 0's half


def test_a_tensor_goes_to_another_gpu_through_the_host(rig):
    rig.add_module("a", 1, instances=on_gpu(gpus=(1,)))
    rig.add_module("b", 1)
    rig.add_chain("chain", *"ab")
    with rig.serve(gpus=2) as server:
        client = server.ready().client()
        assert np.array_equal(infer(client, "chain", {"X": rows(0)})["Y"], rows(2))
        assert report(client)["devices"] == [0]
        assert copies(client) == {"upload": 1, "kernel": 1, "download": 1}


def test_a_gpu_that_is_not_there_is_refused(rig):
    rig.add_module("model", 1, instances=on_gpu(gpus=(0, 2)))
    with rig.serve(gpus=2) as server:
        assert server.wait() == 1
        assert "asks for GPU 2, but the GPUs here are [0, 1]" in server.log
