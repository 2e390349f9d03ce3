"""Pipelines whose tensors cross between the workers of a GPU, and to and from a client's memory."""

import itertools

import numpy as np

from tests.support.models import ADD_ONE, parameter
from tests.worker.devices import client_memory, scenarios
from tests.worker.devices.rig import BATCHED, rows

FLAGS = ("--cuda-ipc", "--allow-client-shm")
METHODS = ("_poll",)

TAKES_DEVICE_TENSORS = parameter("FORCE_CPU_ONLY_INPUT_TENSORS", "no")

_REUSES_ITS_OUTPUT = """
class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            buffer = kernels.add(on_device(request), 1000)
            y = pb_utils.Tensor.from_dlpack("Y", buffer)
            request.get_response_sender().send(pb_utils.InferenceResponse([y]), FINAL)
            kernels.add(buffer, 5000, in_place=True)  # it has been sent, so this must not reach it
"""

EXPECTED = {"three_workers": 111, "through_reuser": 1101, "ending_in_reuser": 1001}

_calls = itertools.count()
_kind = None


def in_group(name):
    return parameter("inferlane.worker_group", name)


def build(rig):
    global _kind
    _kind = rig.kind
    rig.add_module("one", 1, config="dynamic_batching {}\n")
    rig.add_module("ten_in_place", 10, in_place=True, config=in_group("b"))
    rig.add_module("hundred", 100, config="dynamic_batching {}\n" + in_group("c"))
    rig.add_python("reuser", _REUSES_ITS_OUTPUT, BATCHED + TAKES_DEVICE_TENSORS + in_group("b"))
    rig.repository.add("on_cpu", ADD_ONE, BATCHED + in_group("c"))
    rig.add_chain("three_workers", "one", "ten_in_place", "hundred")
    rig.add_chain("through_reuser", "one", "reuser", "hundred")
    rig.add_chain("ending_in_reuser", "one", "reuser")


def wrong_answers(client, model, added):
    return scenarios.wrong_answers(client, model, expected={"Y": added})


def from_a_cpu_model_to_a_region(server, client):
    x = rows(next(_calls))
    with client_memory.region(client, _kind, 2 * x.nbytes) as memory:
        client.infer("on_cpu", **client_memory.in_and_out(memory, x))
        return not np.array_equal(client_memory.output(memory, x), x + 1)


def _check(model):
    return lambda server, client: wrong_answers(client, model, EXPECTED[model])


CHECKS = {model: _check(model) for model in EXPECTED} | {"region": from_a_cpu_model_to_a_region}
