"""What an ensemble holds between its steps is bounded, whatever its shape."""

from concurrent.futures import as_completed

from tests.support.clients import Stream, floats, infer_later
from tests.support.gates import failure, unique
from tests.support.memory import Growth
from tests.support.models import DECOUPLED, X_TO_Y, inp, parameter, step
from tests.support.server import PATIENCE

FLAGS = ("--stream-stall-timeout-secs=0.5",)
MIB = 1 << 20
LIMIT = parameter("inferlane.max_queue_bytes", 8 * MIB)

# X is [MiB of each output, count of outputs].
LARGE = """
class TritonPythonModel:
    def execute(self, requests):
        x = get(requests[0], "X")
        if x[1] == 0:  # as the first of a stream's responses has
            wait_for_file(requests[0].request_id())
        if x[1] > 1:  # results that came before the stream's end could hold back its last steps
            wait_for_file("../../counts/1/.sent")
        print(f"made {requests[0].request_id()}")
        return [reply(Y=np.ones(int(x[0]) << 18, np.float32))]
"""
STREAMS = """
class TritonPythonModel:
    def execute(self, requests):
        x, sender = get(requests[0], "X"), requests[0].get_response_sender()
        for _ in range(int(x[1])):
            if not sender.is_cancelled():
                sender.send(reply(Y=np.ones(int(x[0]) << 18, np.float32)))
        sender.send(flags=FINAL)
"""
COUNTS = """
class TritonPythonModel:
    def execute(self, requests):
        (size, count), sender = get(requests[0], "X"), requests[0].get_response_sender()
        for n in range(int(count)):
            sender.send(reply(Y=np.float32([size, n])))
        (HERE / ".sent").touch()
        sender.send(flags=FINAL)
"""
WAITS = """
class TritonPythonModel:
    def execute(self, requests):
        wait_for_file(requests[0].request_id())
        return [reply(Y=get(requests[0], "X")[:1])]
"""


def build(repository):
    repository.add("large", LARGE, X_TO_Y + "instance_group { count: 2 }")
    repository.add("streams", STREAMS, X_TO_Y + DECOUPLED)
    repository.add("counts", COUNTS, X_TO_Y + DECOUPLED)
    repository.add("waits", WAITS)
    repository.add("join", config=X_TO_Y + inp("LARGE"))
    repository.add_ensemble(
        "forked",
        X_TO_Y + LIMIT,
        step("large", {"X": "X"}, {"Y": "large"}),
        step("waits", {"X": "X"}, {"Y": "late"}),
        step("join", {"X": "late", "LARGE": "large"}, {"Y": "Y"}),
    )
    for name, first, second in (("twice", "streams", "streams"), ("unordered", "counts", "large")):
        steps = step(first, {"X": "X"}, {"Y": "t"}), step(second, {"X": "t"}, {"Y": "Y"})
        repository.add_ensemble(name, X_TO_Y + LIMIT, *steps)


def test_tensors_that_wait_for_a_slower_branch_are_bounded_across_requests(server, client):
    for _ in range(2):  # the second time shows that all of the room came back
        name = unique("go")
        calls = [
            infer_later(client, "forked", {"X": floats(2, 1)}, request_id=name) for _ in range(20)
        ]
        ended = as_completed(calls, PATIENCE)
        refused = [next(ended) for _ in range(16)]
        for call in refused:
            status, message = failure(call.result)
            assert (status, "tensors between its steps" in message) == ("UNAVAILABLE", True)
        server.repository.touch("waits", name)
        assert [call.result()["Y"] for call in ended] == [3] * 4


def test_a_lone_request_may_hold_more_than_the_limit(server, client):
    call = infer_later(client, "forked", {"X": floats(20, 1)}, request_id=(name := unique("go")))
    server.wait_for_log(f"made {name}")
    server.repository.touch("waits", name)
    assert call.result()["Y"] == 21


def test_responses_that_wait_for_an_earlier_one_count_against_other_requests(server, client):
    with Stream(client) as stream, Stream(server.client()) as other:
        stream.send("unordered", {"X": floats(4, 10)}, request_id=(name := unique("go")))
        server.wait_for_log(f"made {name}", 9)
        other.send("unordered", {"X": floats(0, 1)})
        assert "tensors between its steps" in failure(other.receive)[1]
        server.repository.touch("large", name)
        assert [outputs["Y"].nbytes for outputs in stream.collect()] == [4 * MIB] * 10


def test_a_stream_that_a_later_step_must_wait_for_is_ended_before_it_takes_the_memory(
    server, client
):
    with Stream(client) as stream, Growth(server) as growth:
        stream.send("twice", {"X": floats(1, 1500)})
        assert "--stream-stall-timeout-secs" in failure(stream.collect)[1]
        stream.send("twice", {"X": floats(1, 3)})
        assert len(stream.collect()) == 3
    assert growth.peak < 150 * MIB
