"""The models under soak, and what each must answer."""

from pathlib import Path

RESPONSES = 3  # of a decoupled model

CODE = """
import json, os, signal, time
import triton_python_backend_utils as pb_utils

def reply(y, *names):
    return pb_utils.InferenceResponse([pb_utils.Tensor(name, y) for name in ("Y", *names)])

class TritonPythonModel:
    def execute(self, requests):
        responses = [self.answer(request) for request in requests]
        return responses if responses[0] else None

    def answer(self, request):
        parameters = json.loads(request.parameters())
        x = pb_utils.get_input_tensor_by_name(request, "X").as_numpy()
        time.sleep(parameters.get("nap", 0))
        if parameters.get("die"):
            os.kill(os.getpid(), signal.SIGKILL)
"""
ADD = """
        if parameters.get("fail"):
            return pb_utils.InferenceResponse(error=pb_utils.TritonError("failed as told"))
        x += 1  # in place, which no other reader may notice
        return reply(x)
"""
CALL = """
        call = pb_utils.InferenceRequest(
            model_name="step", inputs=request.inputs(), requested_output_names=["Y"],
            parameters=parameters,
        )
        return call.exec()
"""
COUNT = f"""
        sender = request.get_response_sender()
        for number in range({RESPONSES}):
            sender.send(reply(x + number))
        sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
SUM = """
        return reply(x + pb_utils.get_input_tensor_by_name(request, "OLD").as_numpy(), "NEW")
"""
TENSORS = """max_batch_size: 8
input { name: "X" data_type: TYPE_INT32 dims: -1 }
output { name: "Y" data_type: TYPE_INT32 dims: -1 }
"""
DECOUPLED = "model_transaction_policy { decoupled: true }"
STATEFUL = """sequence_batching {
  max_sequence_idle_microseconds: 30000000
  oldest { max_candidate_sequences: 4096 }
  state {
    input_name: "OLD" output_name: "NEW" data_type: TYPE_INT32 dims: -1
    initial_state { name: "zero" data_type: TYPE_INT32 dims: 1 zero_data: true }
  }
}"""
MODELS = {
    "plain": (ADD, ""),
    "batched": (ADD, "dynamic_batching { } instance_group { count: 2 kind: KIND_CPU }"),
    "merged": (
        ADD,
        'dynamic_batching { } parameters { key: "inferlane.merge_requests" '
        'value { string_value: "true" } }',
    ),
    "step": (ADD, "dynamic_batching { }"),
    "caller": (CALL, ""),
    "counter": (COUNT, DECOUPLED),
    "source": (COUNT, DECOUPLED),
    "summer": (SUM, STATEFUL),
}
ENSEMBLES = {"chain": ("step", "step"), "fan": ("source", "step")}
# What a model adds to X in each of its responses. No other model calls these.
ADDS = {
    **dict.fromkeys(("plain", "batched", "merged", "caller"), range(1, 2)),
    "chain": range(2, 3),
    "counter": range(RESPONSES),
    "fan": range(1, RESPONSES + 1),
}
# The others live throughout, so that a leak in a worker shows too.
VICTIMS = ("plain", "step", "source", "summer", "batched", "caller")
# On demand, these are called now and then, and there is room for only a few of them.
TENANTS = tuple(f"tenant_{number}" for number in range(12))
MAX_LOADED = len(MODELS) + 2


def write_repository(root: Path, *, on_demand: bool) -> None:
    tenants = dict.fromkeys(TENANTS if on_demand else (), (ADD, ""))
    for name, (code, config) in (MODELS | tenants).items():
        (root / name / "1").mkdir(parents=True)
        (root / name / "1" / "model.py").write_text(CODE + code)
        (root / name / "config.pbtxt").write_text(TENSORS + config)
    for name, members in ENSEMBLES.items():
        steps = [
            f'step {{ model_name: "{member}" model_version: -1 '
            f'input_map {{ key: "X" value: "{x}" }} output_map {{ key: "Y" value: "{y}" }} }}'
            for member, x, y in zip(members, "XT", "TY", strict=True)
        ]
        (root / name).mkdir()
        config = f'platform: "ensemble" {TENSORS} ensemble_scheduling {{ {" ".join(steps)} }}'
        (root / name / "config.pbtxt").write_text(config)
