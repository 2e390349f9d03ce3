"""Batching by length, for Python, ONNX and torch models."""

import warnings

import numpy as np
import onnx.parser
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.clients import floats, infer, infer_later
from tests.support.gates import GATE, GATE_CONFIG, Held, failure
from tests.support.metrics import enqueue, metric, samples, statistics, wait_for_pending
from tests.support.models import X_TO_Y, inp, out, parameter, step
from tests.support.server import eventually

GROUP = parameter("inferlane.worker_group", "all")
FOUR_AT_ONCE = (
    "dynamic_batching { preferred_batch_size: 4 max_queue_delay_microseconds: 60000000 }\n"
)


def by_length(outputs, axis="1", **others):
    given = {"length_axis": axis, "output_length_axis": outputs, **others}
    lines = [parameter(f"inferlane.{key}", value) for key, value in given.items()]
    return "max_batch_size: 8\n" + "".join(lines) + GROUP


# Each row of SEEN has the whole batch as the model got it.
ECHO = """
class TritonPythonModel:
    def execute(self, requests):
        [request] = requests
        if request.request_id().startswith("hold"):
            print(f"{HERE.parent.name} began {request.request_id()}.")
            wait_for_file(request.request_id())
        inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        seen = repr({name: array.tolist() for name, array in sorted(inputs.items())})
        rows = len(next(iter(inputs.values())))
        outputs = {name.replace("X", "Y", 1): array for name, array in inputs.items()}
        return [reply(SEEN=np.full((rows, 1), seen, object), **outputs)]
"""
SEEN = out("SEEN", "BYTES", [1])
MIXED = (
    inp("X_IDS", "INT64")
    + inp("X_MASK", "BOOL")
    + inp("X_AUDIO", dims=[2, -1], extra="optional: true")
    + inp("X_WORDS", "BYTES", extra="optional: true")
    + inp("X_FLAT", dims=[1, -1], extra="optional: true reshape { shape: [-1] }")
    + inp("X_TAGS", "INT32", extra="optional: true")
    + inp("X_FIXED", dims=[2], extra="optional: true")
    + out("Y_IDS", "INT64")
    + out("Y_MASK", "BOOL")
    + out("Y_AUDIO", dims=[2, -1])
    + out("Y_WORDS", "BYTES")
    + out("Y_FLAT", dims=[1, -1], extra="reshape { shape: [-1] }")
    + out("Y_TAGS", "INT32")
    + out("Y_FIXED", dims=[2])
    + SEEN
    + by_length(
        "Y_IDS=1, Y_MASK=1, Y_AUDIO=2, Y_WORDS=1, Y_FLAT=2, Y_TAGS=none",
        "1, X_AUDIO=2, X_FLAT=2, X_TAGS=none",
        pad_value="X_IDS=1, X_AUDIO=-inf, X_WORDS=[PAD]",
    )
)
SHAPES = """
class TritonPythonModel:
    def execute(self, requests):
        x = get(requests[0], "X")
        if (x == -1).any():
            raise ValueError("raised")
        pooled = np.repeat(x.sum(1, keepdims=True), 4, 1)
        pairs = x[:, :, None] * x[:, None]
        return [reply(FIXED=pooled, FREE=pooled, PAIRS=pairs, HALF=x[:, ::2].copy())]
"""
CALLER = """
class TritonPythonModel:
    async def execute(self, requests):
        import asyncio

        xs = [np.arange(1, n + 1, dtype=np.float32)[None] for n in (1, 4, 2, 3)]
        calls = [
            pb_utils.InferenceRequest(
                model_name="four", inputs=[pb_utils.Tensor("X", x)], requested_output_names=["Y"]
            )
            for x in xs
        ]
        answers = await asyncio.gather(*(call.async_exec() for call in calls))
        ys = [pb_utils.get_output_tensor_by_name(each, "Y").as_numpy()[0] for each in answers]
        return [reply(Y=np.concatenate(ys))]
"""
PRIORITIES = """dynamic_batching {
  priority_levels: 2
  default_priority_level: 2
  default_queue_policy { max_queue_size: 5 allow_timeout_override: true }
}
"""
ONNX_GRAPH = """<ir_version: 10, opset_import: ["" : 20]>
g (float[n, m] X) => (float[n, m] Y, float[n, 1] TOTAL) <int64[1] axis = {1}> {
    Y = Neg(X)
    TOTAL = ReduceSum(X, axis)
}"""


class NegateAndSum(torch.nn.Module):
    def forward(self, x):
        return -x, x.sum(1, keepdim=True)


def file_of(repository, name, file, tensors=""):
    (repository.path / name / "1").mkdir(parents=True)
    (repository.path / name / "config.pbtxt").write_text(by_length("Y=1") + FOUR_AT_ONCE + tensors)
    return repository.path / name / "1" / file


def build(repository):
    echo = X_TO_Y + SEEN + by_length("Y=1", max_batch_tokens=1280)
    repository.add("echo", ECHO, echo + PRIORITIES)
    repository.add("ordered", ECHO, echo + "dynamic_batching { preserve_ordering: true }")
    repository.add("four", ECHO, echo + FOUR_AT_ONCE)
    repository.add("mixed", ECHO, MIXED)
    repository.add("mixed_four", ECHO, MIXED + FOUR_AT_ONCE)
    outputs = out("FIXED", dims=[4]) + out("FREE") + out("PAIRS", dims=[-1, -1]) + out("HALF")
    shapes = by_length("FREE=none, PAIRS=1 2, HALF=1", isolate_failures="true")
    repository.add("shapes", SHAPES, inp("X") + outputs + shapes + FOUR_AT_ONCE)
    repository.add("caller", CALLER, X_TO_Y + GROUP)
    repository.add("unpadded", GATE, "max_batch_size: 8 dynamic_batching {}" + GATE_CONFIG + GROUP)

    onnx.save(onnx.parser.parse_model(ONNX_GRAPH), file_of(repository, "onnx", "model.onnx"))
    repository.add_ensemble(
        "chain",
        "max_batch_size: 8\n" + X_TO_Y + out("TOTAL", dims=[1]),
        step("onnx", {"X": "X"}, {"Y": "a"}),
        step("four", {"X": "a"}, {"Y": "b"}),
        step("onnx", {"X": "b"}, {"Y": "Y", "TOTAL": "TOTAL"}),
    )


def ramp(length, rows=1):
    return np.arange(1, rows * length + 1, dtype=np.float32).reshape(rows, length)


def lengths_seen(future):
    """Those of the rows in the request's batch, before they were padded."""
    rows = eval(future.result(60)["SEEN"][0, 0])["X"]
    return [np.count_nonzero(row) for row in rows]


def enqueue_lengths(server, model, lengths, **options):
    return [enqueue(server, model, {"X": ramp(length)}, **options) for length in lengths]


def assert_own_lengths(client, model, sign=-1):
    inputs = [ramp(3), ramp(7, rows=2), ramp(0)]
    futures = [infer_later(client, model, {"X": x}) for x in inputs]
    for x, future in zip(inputs, futures, strict=True):
        answer = future.result(60)
        assert np.array_equal(answer["Y"], sign * x)
        assert np.array_equal(answer["TOTAL"], -sign * x.sum(1, keepdims=True))


def test_an_onnx_model_gives_each_caller_its_own_length(client):
    before = statistics(client, "onnx").execution_count
    assert_own_lengths(client, "onnx")
    eventually(lambda: statistics(client, "onnx").execution_count == before + 1, "one batch")


def test_steps_in_one_worker_are_padded_and_trimmed(client):
    assert_own_lengths(client, "chain", sign=1)


@pytest.mark.slow
def test_a_torch_model_gives_each_caller_its_own_length(repository, serve):
    file = file_of(repository, "torch", "model.pt", X_TO_Y + out("TOTAL", dims=[1]))
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated
        torch.jit.script(NegateAndSum()).save(file)
    client = serve().client()
    assert_own_lengths(client, "torch")
    eventually(lambda: statistics(client, "torch").execution_count == 1, "one batch")


@pytest.mark.slow
def test_a_text_model_batches_any_requests_up_to_its_budget(repository, serve):
    from tests.support.text_models import write_classifier  # it is slow to import

    write_classifier(repository.path / "text" / "1")
    config = 'backend: "transformers" max_batch_size: 8\n' + FOUR_AT_ONCE
    config += parameter("inferlane.max_batch_tokens", 64)
    (repository.path / "text" / "config.pbtxt").write_text(config)
    client = serve().client()

    def texts(*rows):
        return np.array(rows, object)[:, None]

    requests = [{"TEXT": texts("a", "bb", "ccc")}, {"TEXT": texts("d"), "TEXT_PAIR": texts("e")}]
    futures = [infer_later(client, "text", arrays) for arrays in requests]
    assert [len(future.result(60)["LABEL"]) for future in futures] == [3, 1]
    eventually(lambda: statistics(client, "text").execution_count == 1, "one batch")
    # It fills the budget, so it does not wait out the delay for three more rows.
    assert (
        len(infer(client, "text", {"TEXT": texts("long " * 60)}, client_timeout=30)["LABEL"]) == 1
    )


def test_calls_from_a_model_are_padded_and_trimmed(client):
    answer = infer(client, "caller", {"X": floats(0)})
    assert answer["Y"].tolist() == [1, 1, 2, 3, 4, 1, 2, 1, 2, 3]


def test_padding_is_counted(server, client):
    def counts():
        names = ("inferlane_prompt_tokens_total", "inferlane_padding_tokens_total")
        return np.array([metric(server, name, model="four") for name in names])

    before = counts()
    for future in [infer_later(client, "four", {"X": x}) for x in (ramp(2, rows=3), ramp(7))]:
        future.result(60)
    assert (counts() - before).tolist() == [13, 15]
    assert not samples(server, "inferlane_padding_ratio", model="unpadded")


def mixed(length, rows=1, optional=("AUDIO", "WORDS", "FLAT", "TAGS", "FIXED"), tags=3):
    x = ramp(length, rows) + 4
    arrays = {
        "IDS": x.astype(np.int64),
        "MASK": x > 0,
        "AUDIO": np.stack([x, -x], 1),
        "WORDS": x.astype(np.int64).astype(bytes).astype(object),
        "FLAT": x[:, None],
        "TAGS": ramp(tags, rows).astype(np.int32),
        "FIXED": ramp(2, rows),
    }
    return {f"X_{name}": arrays[name] for name in ("IDS", "MASK", *optional)}


def assert_echoed(arrays, future):
    answer = future.result(60)
    for name, array in arrays.items():
        assert np.array_equal(answer[name.replace("X", "Y", 1)], array), name


def test_each_input_is_padded_on_its_own_axis_with_its_own_value(client):
    requests = [mixed(1), mixed(3, rows=3)]
    futures = [infer_later(client, "mixed_four", arrays) for arrays in requests]
    for arrays, future in zip(requests, futures, strict=True):
        assert_echoed(arrays, future)
    seen = eval(futures[0].result()["SEEN"][0, 0], {"inf": np.inf})
    row = seen["X_MASK"].index([True, False, False])
    assert {name: rows[row] for name, rows in seen.items()} == {
        "X_IDS": [5, 1, 1],
        "X_MASK": [True, False, False],
        "X_AUDIO": [[5, -np.inf, -np.inf], [-5, -np.inf, -np.inf]],
        "X_WORDS": [b"5", b"[PAD]", b"[PAD]"],
        "X_FLAT": [5, 0, 0],
        "X_TAGS": [1, 2, 3],
        "X_FIXED": [1, 2],
    }


_MIXED = st.builds(
    mixed,
    st.sampled_from([*range(8), 4200]),
    st.integers(1, 3),
    st.sampled_from([(), ("AUDIO", "FIXED"), ("WORDS", "FLAT", "TAGS")]),
    st.integers(2, 3),
)


@settings(max_examples=10)
@given(st.lists(_MIXED, min_size=4, max_size=10))
def test_no_mix_of_requests_changes_an_answer(server, requests):
    client = server.client()
    futures = [infer_later(client, "mixed", arrays) for arrays in requests]
    for arrays, future in zip(requests, futures, strict=True):
        assert_echoed(arrays, future)


def test_inputs_that_disagree_in_length_are_refused(client):
    status, message = failure(infer, client, "mixed", mixed(3) | {"X_MASK": ramp(2) > 0})
    assert status == "INVALID_ARGUMENT"
    assert "inferlane.length_axis" in message
    assert "2 in 'X_MASK'" in message


def test_only_the_named_axes_of_outputs_are_trimmed(client):
    inputs = [ramp(length) for length in (1, 4, 2, 3)]  # the longest is the pooled size
    names = ["FIXED", "FREE", "PAIRS"]
    futures = [infer_later(client, "shapes", {"X": x}, names) for x in inputs]
    for x, future in zip(inputs, futures, strict=True):
        answer = future.result(60)
        assert answer["FIXED"].tolist() == answer["FREE"].tolist() == [[x.sum()] * 4]
        assert np.array_equal(answer["PAIRS"], np.outer(x, x)[None])


def test_an_output_of_another_length_is_an_error_even_for_a_lone_request(client):
    _, message = failure(infer, client, "shapes", {"X": ramp(6, rows=4)})
    assert "given the length 6 but returned output 'HALF' with the shape [4,3]" in message
    assert "inferlane.output_length_axis" in message


def test_a_failure_can_be_isolated(client):
    inputs = [ramp(1), -ramp(4), ramp(2), ramp(3)]
    futures = [infer_later(client, "shapes", {"X": x}, ["PAIRS"]) for x in inputs]
    assert "raised" in str(futures.pop(1).exception(60))
    assert [future.result(60)["PAIRS"].shape[1] for future in futures] == [1, 2, 3]


def test_like_lengths_share_a_batch(server):
    held = Held(server, server.repository, "echo", {"X": ramp(1)})  # it waited for no other
    futures = enqueue_lengths(server, "echo", [90, 10, 95, 12, 9])
    held.release()
    long, short = [90, 95], [10, 12, 9]
    assert list(map(lengths_seen, futures)) == [long, short, long, short, short]


def test_preserve_ordering_forbids_overtaking(server):
    held = Held(server, server.repository, "ordered", {"X": ramp(1)})
    futures = enqueue_lengths(server, "ordered", [10, 12, 90, 9])
    held.release()
    assert list(map(lengths_seen, futures)) == [[10, 12], [10, 12], [90], [9]]


def test_priorities_timeouts_cancels_and_the_queue_size_hold(server, client):
    held = Held(server, server.repository, "echo", {"X": ramp(1)})
    assert "timeout expired" in failure(infer, client, "echo", {"X": ramp(9)}, timeout=1)[1]
    cancelled, *low = enqueue_lengths(server, "echo", [13, 11, 91, 200, 300])
    assert "max_queue_size of 5" in failure(infer, client, "echo", {"X": ramp(9)})[1]
    high = enqueue_lengths(server, "echo", [10, 90], priority=1)
    cancelled.call.cancel()
    wait_for_pending(server, "echo", 6)
    held.release()
    assert list(map(lengths_seen, high + low)) == [[10], [90, 91], [11], [90, 91], [200], [300]]


def test_a_request_over_the_budget_runs_and_the_log_says_so_once(server, client):
    for _ in range(2):
        assert np.array_equal(infer(client, "echo", {"X": ramp(1281)})["Y"], ramp(1281))
    Held(server, server.repository, "echo", {"X": ramp(1)}).release()  # the log has caught up
    assert server.log.count("length 1281 runs alone") == 1
    assert "raise inferlane.max_batch_tokens" in server.log


def test_unequal_shapes_are_pointed_out_once(server):
    def run(*lengths):
        held = Held(server, server.repository, "unpadded", {"X": ramp(1)})
        futures = enqueue_lengths(server, "unpadded", lengths)
        held.release()
        for future in futures:
            future.result(60)
        Held(server, server.repository, "unpadded", {"X": ramp(1)}).release()
        return [line for line in server.log.split("\n") if "rows of input 'X' differ" in line]

    assert run(2, 2) == []
    [line] = run(2, 3, 4)
    assert "[unpadded]" in line
    assert "[2] and [3]" in line
    assert 'set the parameter inferlane.length_axis to "1"' in line
