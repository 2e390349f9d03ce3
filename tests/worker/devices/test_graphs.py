"""CUDA graphs in whole servers, on a simulated device or a real one."""

import json
import queue
import re
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

from inferlane.core.arrays import HostArray
from inferlane.core.request import RequestHeader
from inferlane.worker.devices.registry import Devices
from inferlane.worker.runtimes.tensors.graphs import MAX_BYTES, MAX_GRAPHS, WARM_UP_RUNS
from inferlane.worker.runtimes.tensors.pipeline import DevicePipeline
from tests.support.clients import infer, infer_later
from tests.support.models import ADD_ONE, inp, step
from tests.support.server import eventually
from tests.worker.devices import kernels_simulated, simulated, simulated_graphs
from tests.worker.devices.rig import BATCHED, IN_GPU_WORKER, KINDS, Rig, on_gpu, report, rows

GRAPHS = "optimization { cuda { graphs: true } }\n"
RUNS = WARM_UP_RUNS + 3
_SEQUENCES = """
sequence_batching {
  max_sequence_idle_microseconds: 600000000
  oldest { max_candidate_sequences: 4 }
  control_input { name: "START" control { kind: CONTROL_SEQUENCE_START fp32_false_true: [0, 1] } }
  state {
    input_name: "STATE" output_name: "NEXT" data_type: TYPE_FP32 dims: [4]
    initial_state { data_type: TYPE_FP32 dims: [4] zero_data: true name: "zero" }
  }
}
"""
_WARM_UP = """
model_warmup {
  name: "zeros" batch_size: 2 count: 4
  inputs { key: "X" value { data_type: TYPE_FP32 dims: [4] zero_data: true } }
}
"""
# What `simulated_graphs.Module` does for each trait, in TorchScript.
FORWARD = {
    "plain": "(self, X):\n  return X + 1",
    "in_place": "(self, X):\n  return X.add_(1)",
    "reads_on_host": "(self, X):\n  return X + (X * 0 + 1).max().item()",
    "counts": "(self, X):\n  self.calls += 1\n  return X + self.calls + 1",
    "text": "(self, X, TEXT: List[str]):\n  return X + len(TEXT[0]) + 1",
    "sequences": (
        "(self, X, START, STATE):\n  y = X + STATE * (1 - START) + 1\n  return {'Y': y, 'NEXT': y}"
    ),
    "scratch_bytes": (
        f"(self, X):\n  return X + (X.flatten()[:1] * 0 + 1).repeat({MAX_BYTES // 4}).max()"
    ),
}


def add(rig, name, trait="plain", config=GRAPHS, instances=None):
    rig.add_module(name, 1, in_place=trait == "in_place", config=config, instances=instances)
    folder = rig.repository.path / name / "1"
    if rig.kind == "simulated":
        (folder / "traits.json").write_text(json.dumps({trait: MAX_BYTES}))
    else:
        save_script(folder / "model.pt", trait)


def save_script(path, trait):
    import torch

    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = 0

    with warnings.catch_warnings(action="ignore"):
        module = torch.jit.script(Counter())
        module.define(f"def forward{FORWARD[trait]}\n")
        torch.jit.save(module, path)


@pytest.fixture(scope="module", params=KINDS)
def server(request, tmp_path_factory):
    rig = Rig(request.param, tmp_path_factory.mktemp("models"))
    for name in ("sizes", "first", "many_shapes", "unloaded"):
        add(rig, name)
    add(rig, "not_asked", config="")
    add(rig, "in_place", "in_place")
    add(rig, "two_lanes", config=GRAPHS + "dynamic_batching {}", instances=on_gpu(2))
    add(rig, "warmed", config=GRAPHS + _WARM_UP)
    add(rig, "reads_on_host", "reads_on_host", instances=on_gpu(2))
    add(rig, "counts", "counts")
    add(rig, "text", "text", GRAPHS + inp("TEXT", "BYTES", [1]))
    add(rig, "sequences", "sequences", GRAPHS + _SEQUENCES)
    add(rig, "large", "scratch_bytes")
    fields = "graph_spec { batch_size: 1 } busy_wait_events: true output_copy_stream: true"
    add(rig, "other_fields", config=f"optimization {{ cuda {{ graphs: true {fields} }} }}")
    on_cpu = "instance_group { kind: KIND_CPU }\n"
    add(rig, "on_cpu", instances=on_cpu)
    add(rig, "partly_on_cpu", instances=on_cpu + on_gpu())
    rig.add_python("in_python", ADD_ONE, BATCHED + GRAPHS + IN_GPU_WORKER)
    rig.add_module("slow", 100)
    # One lane runs twice before the last step reads its first result.
    rig.repository.add_ensemble(
        "reread",
        BATCHED,
        step("first", {"X": "X"}, {"Y": "a"}),
        step("in_place", {"X": "a"}, {"Y": "b"}),
        step("first", {"X": "b"}, {"Y": "c"}),
        step("slow", {"X": "c"}, {"Y": "Y"}),
    )
    with rig.serve("--model-control-mode=explicit", "--load-model=*") as server:
        yield server.ready()


def captured(server, model, count):
    if count:
        server.wait_for_log(rf"\[{model}\] captured a CUDA graph", count)
    return re.findall(rf"\[{model}\] captured a CUDA graph for (.*)", server.log)


def refusals(server, model):
    pattern = rf"\[{model}\] the model cannot be captured as a CUDA graph, and runs as usual: (.*)"
    server.wait_for_log(pattern)
    return re.findall(pattern, server.log)


def check(client, model, inputs, added=1):
    """Sends them all at once, so that a replay follows while the last result still downloads."""
    futures = [infer_later(client, model, {"X": x}) for x in inputs]
    for x, future in zip(inputs, futures, strict=True):
        assert np.array_equal(future.result(60)["Y"], x + added)


def test_each_shape_that_keeps_coming_gets_one_graph(server, client):
    check(client, "not_asked", [rows(index) for index in range(RUNS)])
    check(client, "sizes", [rows(index, 3) for index in range(WARM_UP_RUNS)])
    shapes = [(1, 4), (2, 4), (1, 8)]
    check(client, "sizes", [rows(100 * index, *shapes[index % 3]) for index in range(3 * RUNS)])
    assert sorted(captured(server, "sizes", 3)) == ["X [1,4]", "X [1,8]", "X [2,4]"]
    assert captured(server, "not_asked", 0) == []
    assert not re.search(r"\[sizes\].*no effect", server.log)


def test_a_replay_overwrites_no_result_that_is_still_to_be_read(server, client):
    check(client, "reread", [rows(100 * index) for index in range(12)], added=103)
    assert captured(server, "first", 1) == captured(server, "in_place", 1) == ["X [1,4]"]


def test_lanes_that_share_a_model_have_their_own_buffers(server, client):
    def both_have_captured():
        check(client, "two_lanes", [rows(100 * index, 8) for index in range(12)])
        return len(captured(server, "two_lanes", 0)) == 2

    eventually(both_have_captured, "a graph in each lane")
    assert both_have_captured()


def test_warm_up_samples_capture_before_the_first_request(server, client):
    assert captured(server, "warmed", 1) == ["X [2,4]"]
    check(client, "warmed", [rows(5, 2)])


def test_a_failed_capture_warns_once_and_harms_nobody(server, client):
    check(client, "reads_on_host", [rows(index, 1 + index % 2) for index in range(4 * RUNS)])
    check(client, "warmed", [rows(index) for index in range(RUNS)])
    assert "X [1,4]" in captured(server, "warmed", 2)
    [reason] = refusals(server, "reads_on_host")
    assert "capturing" in reason


def test_a_model_with_state_runs_once_for_each_request(server, client):
    for call in range(1, RUNS):
        assert np.array_equal(infer(client, "counts", {"X": rows(0)})["Y"], rows(call + 1))
    [reason] = refusals(server, "counts")
    assert "may change its own attributes" in reason


def test_text_is_not_frozen_into_a_graph(server, client):
    for length in range(RUNS):
        inputs = {"X": rows(0), "TEXT": np.array([[b"a" * length]], object)}
        assert np.array_equal(infer(client, "text", inputs)["Y"], rows(length + 1))
    assert refusals(server, "text") == ["its input 'TEXT' is in host memory"]


def test_sequences_keep_their_own_state_through_replays(server, client):
    for turn in range(1, 5):
        for sequence in (1, 2):
            x = rows(100 * sequence)
            options = {"sequence_start": turn == 1, "sequence_end": turn == 4}
            answer = infer(client, "sequences", {"X": x}, sequence_id=sequence, **options)
            assert np.array_equal(answer["Y"], (x + 1) * turn)
    assert len(captured(server, "sequences", 1)) == 1


def test_capturing_stops_at_the_limit_on_memory(server, client):
    check(client, "large", [rows(index, 1 + index % 2) for index in range(2 * RUNS)])
    server.wait_for_log(r"\[large\] .* at its limit with 1 CUDA graphs in 10\d\d MiB")
    assert len(captured(server, "large", 1)) == 1


@pytest.mark.slow
def test_capturing_stops_at_the_limit_on_graphs(server, client):
    widths = [20 + index for index in range(MAX_GRAPHS + 1) for _ in range(WARM_UP_RUNS + 1)]
    check(client, "many_shapes", [rows(at, width=width) for at, width in enumerate(widths)])
    server.wait_for_log(rf"\[many_shapes\] .* at its limit with {MAX_GRAPHS} CUDA graphs")
    assert len(captured(server, "many_shapes", MAX_GRAPHS)) == MAX_GRAPHS


def test_unloading_frees_the_graphs(server, client):
    before = report(client)["allocated"]
    check(client, "unloaded", [rows(index, 1 + index % 4) for index in range(4 * RUNS)])
    assert len(captured(server, "unloaded", 4)) == 4
    assert report(client)["allocated"] > before
    client.unload_model("unloaded")
    eventually(lambda: report(client)["allocated"] <= before, "the graphs to be freed")


def test_a_lane_that_closes_with_replays_queued_frees_its_graphs_after_them(tmp_path, monkeypatch):
    """No request can time this, so it drives the pipeline itself."""
    platform = simulated.Platform()
    monkeypatch.setattr(kernels_simulated, "platform", platform)
    kernels_simulated.save_module(file := tmp_path / "model.pt", 1, False)
    instance = SimpleNamespace(file=str(file), kind="GPU", device_id=0, name="lane")
    services = SimpleNamespace(devices=Devices(platform), log=lambda *_: None)
    module = simulated_graphs.open_module(instance, services)
    module.prepare({"optimization": {"cuda": {"graphs": True}}})
    answers = queue.SimpleQueue()
    pipeline = DevicePipeline("lane", module, services.devices, 0, lambda _, e: answers.put(e))
    for index in range(RUNS):
        inputs = {"X": pipeline.place([HostArray("FP32", rows(index))])}
        task = SimpleNamespace(
            header=RequestHeader(outputs=("Y",)),
            take_inputs=inputs.items,
            respond=lambda outputs: answers.put(outputs[0][1].values.tolist()),
        )
        pipeline.execute(task)
    pipeline.close()
    expected = [rows(index + 1).tolist() for index in range(RUNS)]
    assert [answers.get(timeout=60) for _ in expected] == expected


def test_the_other_fields_are_named_in_warnings(server):
    fields = re.findall(r"other_fields.* optimization\.cuda\.?(\w*) is not supported", server.log)
    assert fields == ["busy_wait_events", "graph_spec", "output_copy_stream"]


@pytest.mark.parametrize(
    ("model", "warning"),
    [
        ("on_cpu", "optimization.cuda is not supported and has no effect"),
        ("in_python", "optimization.cuda is not supported and has no effect"),
        ("partly_on_cpu", "graphs has no effect on instances that are not KIND_GPU"),
    ],
)
def test_where_graphs_have_no_effect_the_log_says_so(server, model, warning):
    assert len(re.findall(rf"\[{model}\].*{warning}", server.log)) == 1


@pytest.mark.gpu
def test_cublas_cudnn_and_random_numbers_work_beside_a_failed_capture(tmp_path):
    import torch

    class Noise(torch.nn.Module):
        def forward(self, X):
            return torch.rand_like(X)

    torch.manual_seed(0)
    nn = torch.nn
    layers = nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 8, 3), nn.Flatten(), nn.Linear(16, 4)
    net = nn.Sequential(*layers).eval()
    rig = Rig("cuda", tmp_path)
    add(rig, "reads_on_host", "reads_on_host")
    for name, module in {"traced": net, "exported": net, "noise": Noise()}.items():
        add(rig, name, instances=on_gpu(2))
        file, example = tmp_path / name / "1" / "model.pt", (torch.ones(2, 4),)
        with warnings.catch_warnings(action="ignore"), file.open("wb") as stream:
            if name == "exported":
                shapes = ({0: torch.export.Dim("rows", max=8)},)
                program = torch.export.export(module, example, dynamic_shapes=shapes)
                torch.export.save(program, stream)
            else:
                torch.jit.save(torch.jit.trace(module, example, check_trace=False), stream)
    with rig.serve() as server:
        client = server.ready().client()
        check(client, "reads_on_host", [rows(index) for index in range(RUNS)])
        inputs = [rows(index, 1 + index % 2) / 10 for index in range(8 * RUNS)]
        for model in ("traced", "exported"):
            futures = [infer_later(client, model, {"X": x}) for x in inputs]
            for x, future in zip(inputs, futures, strict=True):
                expected = net(torch.from_numpy(x)).detach().numpy()
                assert np.allclose(future.result(60)["Y"], expected, atol=1e-2)  # cuDNN uses TF32
        noise = {infer(client, "noise", {"X": rows(0)})["Y"].tobytes() for _ in range(2 * RUNS)}
        assert len(noise) == 2 * RUNS
        assert captured(server, "traced", 2)
        assert captured(server, "exported", 2)
