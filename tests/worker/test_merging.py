"""`inferlane.merge_requests` and `inferlane.isolate_failures`."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.clients import floats, infer_later
from tests.support.models import DECOUPLED, inp, out, parameter

FLAGS = ["--exit-on-error=false"]
MERGE = parameter("inferlane.merge_requests", "true")
ISOLATE = parameter("inferlane.isolate_failures", "true")
SIGNATURE = (
    "max_batch_size: 8\n"
    + inp("X", extra="allow_ragged_batch: true")
    + inp("TAG", "BYTES", [1], "optional: true")
    + out("Y")
    + out("TEXT", "BYTES", [1])
    + out("ROWS", "INT64", [1])
)
BRIEFLY = "dynamic_batching { max_queue_delay_microseconds: 5000 }\n"
FOUR_AT_ONCE = "dynamic_batching { preferred_batch_size: 4 max_queue_delay_microseconds: 60000000 }"

# Its answer depends on all that a model can see of a request, but for the id.
LOOPING = """
class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        x = get(request, "X")
        print(f"ran {len(x)} rows")
        if (x == -1).any():
            raise ValueError("raised")
        if (x == -2).any():
            return pb_utils.InferenceResponse(error=pb_utils.TritonError("refused"))
        if (x == -3).any():
            return reply(Y=x[1:])
        tag = pb_utils.get_input_tensor_by_name(request, "TAG")
        tags = [b""] * len(x) if tag is None else tag.as_numpy()[:, 0]
        seen = (request.parameters(), sorted(request.requested_output_names()), request.flags())
        text = np.array([[f"{tag} {seen} {request.correlation_id()}"] for tag in tags], object)
        x *= 2
        return reply(Y=x, TEXT=text, ROWS=np.full((len(x), 1), len(x)))
"""
FROM_A_THREAD = LOOPING.replace(
    "return [self.answer(request) for request in requests]",
    "[request] = requests\n"
    "        send = request.get_response_sender().send\n"
    "        threading.Thread(target=lambda: send(self.answer(request), FINAL)).start()",
)


def build(repository):
    repository.add("plain", LOOPING, SIGNATURE + BRIEFLY)
    repository.add("merged", LOOPING, SIGNATURE + BRIEFLY + MERGE + ISOLATE)
    repository.add("four", LOOPING, SIGNATURE + MERGE + FOUR_AT_ONCE)
    repository.add("isolating", LOOPING, SIGNATURE + MERGE + ISOLATE + FOUR_AT_ONCE)
    repository.add("threaded", FROM_A_THREAD, SIGNATURE + MERGE + ISOLATE + FOUR_AT_ONCE)
    repository.add("decoupled", LOOPING, SIGNATURE + BRIEFLY + MERGE + DECOUPLED)
    repository.add("sequence", LOOPING, SIGNATURE + MERGE + "sequence_batching {}")
    repository.add("unbatched", config=MERGE)
    repository.add("misspelt", config=parameter("inferlane.merge_requests", "yes please"))


def send(client, model, values, **options):
    return [infer_later(client, model, {"X": floats([value])}, **options) for value in values]


def test_the_model_gets_the_batch_as_one_request(client):
    inputs = [floats([1]), floats([2], [3]), floats([4])]
    futures = [infer_later(client, "four", {"X": x}) for x in inputs]
    for x, future in zip(inputs, futures, strict=True):
        assert future.result(60)["Y"].tolist() == (x * 2).tolist()
        assert future.result()["ROWS"].tolist() == [[4]] * len(x)


@pytest.mark.parametrize(
    "other", [{"parameters": {"n": True}}, {"outputs": ["ROWS"]}, {"sequence_id": 5}]
)
def test_requests_that_the_model_can_tell_apart_are_merged_only_with_their_like(client, other):
    usual = {"parameters": {"n": 1}}
    futures = send(client, "four", [1, 2, 3], **usual) + send(client, "four", [4], **usual | other)
    assert [future.result(60)["ROWS"].item() for future in futures] == [3, 3, 3, 1]


FAILURES = [(-1, "raised"), (-2, "refused"), (-3, "rows but returned output 'Y'")]


@pytest.mark.parametrize(("guilty", "text"), FAILURES)
def test_a_failure_fails_the_whole_batch_by_default(client, guilty, text):
    assert all(text in str(f.exception(60)) for f in send(client, "four", [1, guilty, 3, 4]))


@pytest.mark.parametrize(("guilty", "text"), FAILURES)
@pytest.mark.parametrize("model", ["isolating", "threaded"])
def test_isolation_fails_only_the_guilty_request(client, model, guilty, text):
    futures = send(client, model, [1, guilty, 3, 4])
    if (model, text) == ("threaded", "raised"):  # the server sees only the sender that it drops
        text = "dropped a request"
    assert text in str(futures.pop(1).exception(60))
    assert [future.result(60)["Y"].item() for future in futures] == [2, 6, 8]
    assert sorted(future.result()["ROWS"].item() for future in futures) == [1, 2, 2]


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ("decoupled", "a decoupled model cannot be split by rows"),
        ("sequence", "each request of a sequence model has its own state"),
        ("unbatched", "unless max_batch_size is above 0"),
        ("misspelt", "config.pbtxt:2: inferlane.merge_requests must be true or false"),
    ],
)
def test_what_cannot_be_merged_is_refused_at_load(client, model, reason):
    index = client.get_model_repository_index().models
    assert reason in next(entry.reason for entry in index if entry.name == model)


@st.composite
def requests(draw):
    rows, width = draw(st.integers(1, 3)), draw(st.sampled_from([2, 2, 2, 0, 9000]))
    arrays = {"X": np.arange(rows * width, dtype=np.float32).reshape(rows, width)}
    arrays["X"] += draw(st.integers(-2, 50))
    if draw(st.booleans()):
        tags = draw(st.lists(st.binary(max_size=3), min_size=rows, max_size=rows))
        arrays["TAG"] = np.array(tags, object).reshape(rows, 1)
    options = {
        "outputs": draw(st.sampled_from([["Y", "TEXT"], ["TEXT", "Y"], ["TEXT"]])),
        "parameters": draw(st.sampled_from([None, None, None, {"n": 1}, {"n": True}])),
    }
    return arrays, options


def outcome(future):
    if error := future.exception(60):
        return error.status(), error.message().rpartition(": ")[2]
    return {name: (array.shape, array.tolist()) for name, array in future.result().items()}


def test_merged_and_unmerged_answers_are_the_same(server, client):
    @settings(max_examples=40)
    @given(st.lists(requests(), min_size=2, max_size=12))
    def check(batch):
        merged = [infer_later(client, "merged", arrays, **options) for arrays, options in batch]
        for future, (arrays, options) in zip(merged, batch, strict=True):
            assert outcome(future) == outcome(infer_later(client, "plain", arrays, **options))

    check()
    server.wait_for_log(r"\[merged\] ran [4-8] rows")  # more than any one request has
