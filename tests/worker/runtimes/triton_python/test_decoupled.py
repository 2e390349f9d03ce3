"""Response senders, in decoupled models and in plain ones."""

import asyncio
import os
import sys
import threading
from concurrent import futures

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

import triton_python_backend_utils as pb_utils
from tests.support.clients import Stream, floats, infer, infer_later, to_arrays
from tests.support.inside import FINAL, get, raised, reply, until, wait_for
from tests.support.models import DECOUPLED
from tests.support.scripted import add_scripted, evaluate, script


def build(repository):
    add_scripted(repository)
    add_scripted(repository, "stream", DECOUPLED)
    add_scripted(repository, "async_stream", DECOUPLED, is_async=True)


@pytest.fixture
def stream(client):
    with Stream(client) as stream:
        yield stream


@pytest.fixture
def gate(tmp_path):
    return tmp_path / "gate"


def send_one(request, value=1):
    request.get_response_sender().send(reply(value), FINAL)


def values(responses):
    return [value for response in responses for value in response["Y"].tolist()]


def is_final(result):
    return result.get_response().parameters["triton_final_response"].bool_param


def assert_nothing_more(stream):
    stream.send("stream", {}, parameters=script(send_one, 99))
    assert values(stream.collect()) == [99]


def test_a_response_arrives_while_execute_still_runs(stream, gate):
    def execute(request, gate):
        request.get_response_sender().send(reply(1))
        wait_for(gate)
        request.get_response_sender().send(reply(2), FINAL)

    stream.send("stream", {}, parameters=script(execute, str(gate)))
    first = stream.receive()
    gate.touch()
    second = stream.receive()
    assert [(r.as_numpy("Y"), is_final(r)) for r in (first, second)] == [(1, False), (2, True)]


@pytest.mark.parametrize("size", [1, 100_000])
def test_a_thread_sends_its_input_twice_after_later_requests_have_run(stream, gate, size):
    def execute(request, gate):
        def work(sender, tensor):
            wait_for(gate)
            output = pb_utils.Tensor.from_dlpack("Y", tensor.to_dlpack())
            response = pb_utils.InferenceResponse([output])
            sender.send(response)
            sender.send(response)
            sender.send(flags=FINAL)

        arguments = (request.get_response_sender(), request.inputs()[0])
        threading.Thread(target=work, args=arguments).start()

    sent = np.arange(size, dtype=np.float32)
    stream.send("stream", {"X": sent}, parameters=script(execute, str(gate)))
    for _ in range(3):
        stream.send("stream", {"X": sent + 1}, parameters=script(send_one))
        assert values(stream.collect()) == [1]
    gate.touch()
    assert values(stream.collect()) == sent.tolist() * 2


@pytest.mark.parametrize("size", [1, 100_000])
def test_an_array_may_be_overwritten_as_soon_as_it_is_sent(stream, size):
    def execute(request, size):
        array = np.empty(size, np.float32)
        response = pb_utils.InferenceResponse([pb_utils.Tensor("Y", array)])
        for number in range(10):
            array[:] = number
            request.get_response_sender().send(response, FINAL if number == 9 else 0)

    stream.send("stream", {}, parameters=script(execute, size))
    assert [set(response["Y"]) for response in stream.collect()] == [{n} for n in range(10)]


def test_threads_share_one_sender_and_each_keeps_its_order(stream):
    def execute(request):
        def work(thread):
            for number in range(600):  # together, more than one window of responses
                request.get_response_sender().send(reply(thread, number))

        with futures.ThreadPoolExecutor(4) as threads:
            list(threads.map(work, range(4)))
        request.get_response_sender().send(flags=FINAL)

    stream.send("stream", {}, parameters=script(execute))
    pairs = [response["Y"].tolist() for response in stream.collect()]
    for thread in range(4):
        assert [number for sender, number in pairs if sender == thread] == list(range(600))


def test_an_error_drops_its_tensors_and_does_not_end_the_stream(stream):
    def execute(request):
        def work(sender):
            error = pb_utils.TritonError("the first one failed")
            sender.send(pb_utils.InferenceResponse(reply(1).output_tensors(), error))
            sender.send(reply(2))
            sender.send(flags=FINAL)

        threading.Thread(target=work, args=[request.get_response_sender()]).start()

    stream.send("stream", {}, parameters=script(execute))
    with pytest.raises(InferenceServerException, match=r"^the first one failed$"):
        stream.receive()
    assert values(stream.collect()) == [2]


def test_an_exception_follows_the_responses_already_sent(stream):
    def execute(request):
        request.get_response_sender().send(reply(1))
        raise pb_utils.TritonModelException("too many: " + len(request.inputs()))

    stream.send("stream", {}, parameters=script(execute))
    assert to_arrays(stream.receive()) == {"Y": 1}
    with pytest.raises(InferenceServerException, match="'stream_0', message: TypeError: can only"):
        stream.receive()
    assert_nothing_more(stream)


def test_returning_responses_is_an_error(stream):
    def execute(request):
        return [reply(1)]

    stream.send("stream", {}, parameters=script(execute))
    with pytest.raises(InferenceServerException, match="execute function must return None"):
        stream.receive()


def test_a_send_after_final_is_logged_and_never_reaches_the_client(server, stream):
    def execute(request):
        request.get_response_sender().send(flags=FINAL)
        request.get_response_sender().send(reply(1))

    stream.send("stream", {}, parameters=script(execute))
    assert stream.collect() == []
    server.wait_for_log(r"\[stream\] .*TritonModelException: .*sender has been closed")
    assert_nothing_more(stream)


def test_a_mistaken_send_raises_and_leaves_the_sender_usable(client):
    def attempt(request):
        sender = request.get_response_sender()
        assert isinstance(sender, pb_utils.InferenceResponseSender)
        return [
            raised(sender.send),
            raised(sender.send, reply(1), flags=2),
            raised(sender.send, [reply(1)]),
            raised(sender.send, flags=FINAL),
        ]

    nothing, flag, kind, early = evaluate(client, attempt)
    assert nothing.startswith("TritonModelException: Inference Response object must be provided")
    assert flag.startswith("TritonModelException: Unable to send response. Unsupported flag")
    assert kind.startswith("TypeError")
    assert "Non-decoupled model cannot send complete final before sending a response" in early


def forget_final(request):
    request.get_response_sender().send(reply(1))


def die_in_a_thread(request):
    def work(sender):
        sender.send(reply(1))
        sender.send(pb_utils.InferenceResponse(error="text is not an error"), FINAL)

    threading.Thread(target=work, args=[request.get_response_sender()]).start()


def die_in_a_pool(request):
    def work(sender):
        sender.send(reply(1))
        raise ValueError

    futures.ThreadPoolExecutor(1).submit(work, request.get_response_sender())


async def die_in_a_task(request):
    async def work(sender):
        sender.send(reply(1))
        raise ValueError

    asyncio.create_task(work(request.get_response_sender()))  # noqa: RUF006


@pytest.mark.parametrize(
    ("model", "execute"),
    [
        ("stream", forget_final),
        ("stream", die_in_a_thread),
        ("stream", die_in_a_pool),
        ("async_stream", die_in_a_task),
    ],
)
def test_a_dropped_sender_fails_its_request(server, stream, model, execute):
    stream.send(model, {}, parameters=script(execute))
    assert to_arrays(stream.receive()) == {"Y": 1}
    with pytest.raises(InferenceServerException, match="without sending the FINAL flag"):
        stream.receive()
    if execute is die_in_a_thread:
        server.wait_for_log(r"\[stream\] TypeError: error must be a TritonError")


def test_a_forked_child_cannot_send(stream):
    def execute(request):
        sender = request.get_response_sender()
        if (child := os.fork()) == 0:
            os._exit("forked child" not in str(raised(sender.send, reply(-1), FINAL)))
        sender.send(reply(os.waitpid(child, 0)[1]), FINAL)

    stream.send("stream", {}, parameters=script(execute))
    assert values(stream.collect()) == [0]


def test_async_calls_of_a_decoupled_model_overlap(stream, gate):
    async def first(request, gate):
        await asyncio.to_thread(wait_for, gate)
        request.get_response_sender().send(reply(1), FINAL)

    async def second(request):
        request.get_response_sender().send(reply(2), FINAL)

    stream.send("async_stream", {}, parameters=script(first, str(gate)))
    stream.send("async_stream", {}, parameters=script(second))
    assert values(stream.collect()) == [2]
    gate.touch()
    assert values(stream.collect()) == [1]


def test_an_async_exception_fails_its_request(stream):
    async def execute(request):
        await asyncio.sleep(0)
        raise KeyError("late")

    stream.send("async_stream", {}, parameters=script(execute))
    with pytest.raises(InferenceServerException, match="KeyError: 'late'"):
        stream.receive()


@pytest.mark.parametrize("how", ["exit", "stop"])
def test_the_loop_outlives_a_model_that_stops_it(stream, how):
    async def execute(request, how):
        loop = asyncio.get_running_loop()
        loop.call_soon(sys.exit if how == "exit" else loop.stop)
        for _ in range(3):
            await asyncio.sleep(0)
        request.get_response_sender().send(reply(1), FINAL)

    stream.send("async_stream", {}, parameters=script(execute, how))
    assert values(stream.collect()) == [1]


def test_a_thread_sees_its_client_leave_and_may_go_on_sending(server, client):
    def execute(request):
        def work(sender):
            sender.send(reply(sender.is_cancelled()))
            until(sender.is_cancelled)
            for _ in range(5000):  # more than the window, which nobody reopens
                sender.send(reply(1))
            sender.send(flags=FINAL)
            print(f"the request says {request.is_cancelled()}")

        threading.Thread(target=work, args=[request.get_response_sender()]).start()

    with Stream(client) as stream:
        stream.send("stream", {}, parameters=script(execute))
        assert to_arrays(stream.receive()) == {"Y": 0}
    server.wait_for_log("the request says True")


@pytest.mark.parametrize("how", ["cancel", "deadline"])
def test_a_running_execute_sees_its_cancellation(server, client, how):
    def execute(request, how):
        print(f"waiting for the {how}")
        until(request.is_cancelled)
        print(f"saw the {how}")
        return [reply(1)]

    timeout = 2 if how == "deadline" else None
    answer = infer_later(
        client, "scripted", {}, parameters=script(execute, how), client_timeout=timeout
    )
    server.wait_for_log(f"waiting for the {how}")
    if how == "cancel":
        answer.call.cancel()
    server.wait_for_log(f"saw the {how}")


def with_final(request):
    request.get_response_sender().send(reply(1), FINAL)


def final_apart(request):
    request.get_response_sender().send(reply(1))
    request.get_response_sender().send(flags=FINAL)
    return [None]


def also_returned(request):
    request.get_response_sender().send(reply(1), FINAL)
    return [reply(2)]


def from_a_thread(request):
    arguments = (reply(get(request, "X")[0]), FINAL)
    threading.Timer(0.01, request.get_response_sender().send, arguments).start()


@pytest.mark.parametrize("execute", [with_final, final_apart, also_returned, from_a_thread])
def test_a_plain_model_may_answer_through_its_sender(client, execute):
    assert infer(client, "scripted", {"X": floats(1)}, parameters=script(execute)) == {"Y": 1}


def test_a_plain_model_cannot_send_twice(server, client):
    def execute(request):
        request.get_response_sender().send(reply(1))
        print(raised(request.get_response_sender().send, reply(2)))

    assert infer(client, "scripted", {}, parameters=script(execute)) == {"Y": 1}
    server.wait_for_log("TritonModelException: Non-decoupled model cannot send more than one")
