"""A stream that waits for another model does not keep its instance from that model for ever."""

import numpy as np
import pytest

from tests.server.transports.test_backpressure import COPY, MB, SOURCE
from tests.support.clients import Stream, floats, infer
from tests.support.gates import unique
from tests.support.inside import call
from tests.support.models import DECOUPLED, X_TO_Y, step
from tests.support.scripted import add_scripted, evaluate

FLAGS = ("--stream-stall-timeout-secs=1",)

# Streams for a client's [count, size], and answers an earlier step's large array with its first.
BOTH = """
class TritonPythonModel:
    def execute(self, requests):
        x, sender = get(requests[0], "X"), requests[0].get_response_sender()
        if x.size == 2:
            (HERE.parent.parent / f".{HERE.parent.name}").touch()
            wait_for_file("../../.p")
            wait_for_file("../../.q")
            for n in range(int(x[0])):
                sender.send(reply(Y=np.full(int(x[1]), n, np.float32)))
        else:
            sender.send(reply(Y=x[:1]))
        sender.send(flags=FINAL)
"""
CALLS_BACK = """
class TritonPythonModel:
    def execute(self, requests):
        x = pb_utils.Tensor("X", np.array([1, 1], np.float32))
        call = pb_utils.InferenceRequest("back", 0, [x], ["Y"], "source")
        list(call.exec(decoupled=True))
        return [reply(Y=get(requests[0], "X")[:1])]
"""
LASTING_TASK = """
import asyncio

class TritonPythonModel:
    queue = None

    async def execute(self, requests):
        if self.queue is None:
            self.queue = asyncio.Queue()
            self.task = asyncio.create_task(self.pump())
        self.queue.put_nowait(requests[0])
        while requests[0].request_id() == "first" and not requests[0].is_cancelled():
            await asyncio.sleep(0.005)
        print(f"left {requests[0].request_id()}")

    async def pump(self):
        while request := await self.queue.get():
            name, sender = request.request_id(), request.get_response_sender()
            call = pb_utils.InferenceRequest(name, 0, request.inputs(), ["Y"], "copy")
            answer = call.async_exec()
            print(f"called for {name}")
            sender.send(await answer, 0 if name == "first" else FINAL)
            self.kept = [*getattr(self, "kept", ()), sender]
"""


def build(repository):
    def chain(name, first, second):
        steps = step(first, {"X": "X"}, {"Y": "t"}), step(second, {"X": "t"}, {"Y": "Y"})
        repository.add_ensemble(name, X_TO_Y, *steps)

    repository.add("source", SOURCE, X_TO_Y + DECOUPLED)
    repository.add("calls_back", CALLS_BACK)
    repository.add("copy", COPY)
    repository.add("lasting", LASTING_TASK, X_TO_Y + DECOUPLED)
    for name in "pq":
        repository.add(name, BOTH, X_TO_Y + DECOUPLED)
    chain("pq", "p", "q")
    chain("qp", "q", "p")
    chain("loop", "source", "calls_back")
    add_scripted(repository)


def firsts(stream):
    return [outputs["Y"][0] for outputs in stream.collect()]


def test_a_later_step_may_call_the_streaming_step(client):
    with Stream(client) as stream:
        stream.send("loop", {"X": floats(100, 25_000)}, request_id=unique("loop"))
        assert firsts(stream) == list(range(100))


def test_two_ensembles_may_use_two_streaming_models_in_opposite_orders(server):
    with Stream(server.client()) as one, Stream(server.client()) as other:
        one.send("pq", {"X": floats(60, 25_000)})
        other.send("qp", {"X": floats(60, 25_000)})
        assert firsts(one) == firsts(other) == list(range(60))


@pytest.mark.parametrize(("megabytes", "is_whole"), [(90, True), (200, False)])
def test_an_unread_iterator_does_not_block_its_callee(client, megabytes, is_whole):
    def nested(request, count, size):
        unread = call("source", x=(count, size), request_id="unread").exec(decoupled=True)
        list(call("source", x=(1, 1), request_id="second").exec(decoupled=True))
        return [r.error().message() for r in unread if r.has_error()]

    errors = evaluate(client, nested, megabytes, MB // 4)
    assert len(errors) == (not is_whole)
    assert all("read nothing for 1 s while other requests waited" in error for error in errors)


def test_a_task_that_one_request_began_is_not_cancelled_with_it_while_it_serves_another(server):
    with Stream(server.client()) as second:
        with Stream(server.client()) as first:
            first.send("lasting", {"X": floats(1)}, request_id="first")
            first.receive()
            second.send("lasting", {"X": floats(2)}, request_id="hold-second")
            server.wait_for_log("called for hold-second")
        server.wait_for_log("left first")
        server.repository.touch("copy", "hold-second")
        assert firsts(second) == [2]
    assert np.array_equal(infer(server.client(), "copy", {"X": floats(3)})["Y"], [3])
