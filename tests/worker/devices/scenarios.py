"""Pipelines that between them take every path by which a tensor crosses streams."""

import itertools

import numpy as np
import onnx.parser
import onnxruntime

from tests.support.clients import infer_later
from tests.support.models import ADD_ONE, out, parameter, step
from tests.worker.devices.rig import BATCHED, ON_DEVICE, on_gpu, rows

_BY_CAPSULE = """
class TritonPythonModel:
    def execute(self, requests):
        results = [kernels.to_capsule(kernels.add(on_device(r), 1000)) for r in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor.from_dlpack("Y", y)]) for y in results]
"""
_ON_SIDE_STREAM = """
class TritonPythonModel:
    def execute(self, requests):
        responses = []
        for request in requests:
            with kernels.on_side_stream():
                y = pb_utils.Tensor.from_dlpack("Y", kernels.add(on_device(request), 1000))
            responses.append(pb_utils.InferenceResponse([y]))
        return responses
"""
_FROM_THREAD = """
class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            threading.Thread(target=self.answer, args=(request,)).start()

    def answer(self, request):
        with kernels.on_side_stream():
            y = pb_utils.Tensor.from_dlpack("Y", kernels.add(on_device(request), 1000))
            request.get_response_sender().send(pb_utils.InferenceResponse([y]), FINAL)
"""
_CALLER = """
class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(pb_utils.get_input_tensor_by_name(r, "X")) for r in requests]

    def answer(self, x):
        for _ in range(2):  # the callee writes in place, which must not reach our tensor
            call = pb_utils.InferenceRequest(
                model_name="ten_in_place", inputs=[x], requested_output_names=["Y"]
            )
            y = pb_utils.get_output_tensor_by_name(call.exec(), "Y")
        assert not y.is_cpu()
        return pb_utils.InferenceResponse([y])
"""
_REUSING_CALLER = """
class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        buffer = kernels.add(on_device(request), 0)
        x = pb_utils.Tensor.from_dlpack("X", buffer)
        call = pb_utils.InferenceRequest(
            model_name="hundred", inputs=[x], requested_output_names=["Y"]
        )
        y = pb_utils.get_output_tensor_by_name(call.exec(), "Y")
        kernels.add(buffer, 5000, in_place=True)  # the call is over, so this must not reach it
        return pb_utils.InferenceResponse([y])
"""
# On Triton an input is ready for every stream, so this model orders its own after no other.
_LENT_TO_SIDE_STREAM = """
class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(on_device(request)) for request in requests]

    def answer(self, x):
        with kernels.on_side_stream():
            {first}
            y = pb_utils.Tensor.from_dlpack("Y", kernels.add(x, 1000))
        return pb_utils.InferenceResponse([y])
"""
# Y = X. ONNX Runtime has the operators of ai.onnx.ml only on the CPU.
_ONNX_ON_CPU = """
<ir_version: 10, opset_import: ["" : 20, "ai.onnx.ml" : 1]>
on_cpu (float[n, m] X) => (float[n, m] Y) {
    Y = ai.onnx.ml.Scaler<offset = [0.0], scale = [1.0]>(X)
}
"""

# What each model adds to X, by output.
EXPECTED = {
    "one": {"Y": 1},
    "three_steps": {"Y": 111},
    "fan_out": {"Y": 11, "Z": 101},
    "through_capsule": {"Y": 1101},
    "through_side_stream": {"Y": 1101},
    "through_thread": {"Y": 1101},
    "through_host": {"Y": 102},
    "through_other_worker": {"Y": 102},
    "through_bls": {"Y": 111},
    "reusing_a_bls_input": {"Y": 101},
    "ending_in_python": {"Y": 1001},
    "nested": {"Y": 112},
    "through_onnx": {"Y": 106},
    "past_onnx": {"Y": 101},
    "through_onnx_on_cpu": {"Y": 101},
    "read_early_on_side_stream": {"Y": 1101},
    "read_late_on_side_stream": {"Y": 1101},
}
WITH_ONNX = ("through_onnx", "past_onnx", "through_onnx_on_cpu")


_calls = itertools.count()


def runs_onnx(kind):
    return kind != "cuda" or "CUDAExecutionProvider" in onnxruntime.get_available_providers()


def _add_onnx_on_cpu(rig, name):
    folder = rig.repository.path / name / "1"
    folder.mkdir(parents=True)
    onnx.save(onnx.parser.parse_model(_ONNX_ON_CPU), folder / "model.onnx")
    (folder.parent / "config.pbtxt").write_text(BATCHED + on_gpu())


def build(rig, onnx=True):
    if onnx and runs_onnx(rig.kind):
        rig.add_onnx("onnx")
        _add_onnx_on_cpu(rig, "onnx_on_cpu")
        rig.add_chain("through_onnx_on_cpu", "one", "onnx_on_cpu", "hundred")
        rig.add_chain("through_onnx", "one", "onnx", "hundred")
        rig.repository.add_ensemble(
            "past_onnx",
            BATCHED,
            step("one", {"X": "X"}, {"Y": "a"}),
            step("onnx", {"X": "a"}, {"X": "b"}),
            step("hundred", {"X": "b"}, {"Y": "Y"}),
        )
    batching = "dynamic_batching {}\n"
    rig.add_module("one", 1, config=batching, instances=on_gpu(2))
    rig.add_module("ten_in_place", 10, in_place=True)
    rig.add_module("hundred", 100, config=batching)
    rig.add_python("by_capsule", _BY_CAPSULE, BATCHED + ON_DEVICE)
    rig.add_python("on_side_stream", _ON_SIDE_STREAM, BATCHED + ON_DEVICE)
    rig.add_python("from_thread", _FROM_THREAD, BATCHED + ON_DEVICE)
    rig.add_python("caller", _CALLER, BATCHED + ON_DEVICE)
    rig.add_python("reusing_caller", _REUSING_CALLER, BATCHED + ON_DEVICE)
    rig.add_python("on_host", ADD_ONE, BATCHED + parameter("inferlane.worker_group", "gpu"))
    rig.add_python("elsewhere", ADD_ONE, BATCHED)
    for when, first in (("early", "pass"), ("late", "kernels.delay()")):
        rig.add_python(when, _LENT_TO_SIDE_STREAM.format(first=first), BATCHED + ON_DEVICE)
        rig.add_chain(f"read_{when}_on_side_stream", "one", when, "hundred")
    rig.add_chain("three_steps", "one", "ten_in_place", "hundred")
    rig.add_chain("through_capsule", "one", "by_capsule", "hundred")
    rig.add_chain("through_side_stream", "one", "on_side_stream", "hundred")
    rig.add_chain("through_thread", "one", "from_thread", "hundred")
    rig.add_chain("through_host", "one", "on_host", "hundred")
    rig.add_chain("through_other_worker", "one", "elsewhere", "hundred")
    rig.add_chain("through_bls", "one", "caller", "hundred")
    rig.add_chain("reusing_a_bls_input", "one", "reusing_caller")
    rig.add_chain("ending_in_python", "one", "by_capsule")
    rig.add_chain("nested", "one", "three_steps")
    rig.repository.add_ensemble(
        "fan_out",
        BATCHED + out("Z"),
        step("one", {"X": "X"}, {"Y": "both"}),
        step("ten_in_place", {"X": "both"}, {"Y": "Y"}),
        step("hundred", {"X": "both"}, {"Y": "Z"}),
    )


def wrong_answers(client, model, requests=6, expected=None):
    """Send requests of mixed sizes all at once. Any error is raised."""
    # The values differ from call to call, or reused memory could still hold the right answer.
    first = 13 * (next(_calls) % 500)
    inputs = [rows(first + 10_000 * index, 1 + index % 3) for index in range(requests)]
    futures = [infer_later(client, model, {"X": x}) for x in inputs]
    answers = [future.result(60) for future in futures]
    return [
        (name, x, answer[name])
        for x, answer in zip(inputs, answers, strict=True)
        for name, amount in (expected or EXPECTED[model]).items()
        if not np.array_equal(answer[name], x + amount)
    ]


def _check(model):
    def check(server, client):
        is_left_out = model in WITH_ONNX and not client.is_model_ready("onnx")
        return not is_left_out and wrong_answers(client, model)

    return check


CHECKS = {model: _check(model) for model in EXPECTED}
