"""A model calls other models."""

import asyncio
import gc
import json
import multiprocessing
import os
import threading
from concurrent import futures

import numpy as np
import pytest

import triton_python_backend_utils as pb_utils
from tests.support.clients import Stream, floats, infer_later
from tests.support.inside import FINAL, call, get, raised, reply, summary, until, wait_for
from tests.support.models import DECOUPLED, X_TO_Y, inp, out, step
from tests.support.scripted import add_scripted, evaluate, script
from tests.support.server import PATIENCE
from triton_python_backend_utils import TritonError

GATED = """
class TritonPythonModel:
    def execute(self, requests):
        print("gated is busy")
        wait_for_file("open")
        return [reply(Y=get(request, "X")) for request in requests]
"""
TIMEOUTS = """
max_batch_size: 1
dynamic_batching { default_queue_policy { allow_timeout_override: true } }
"""


def build(repository):
    add_scripted(repository)
    add_scripted(repository, "async", is_async=True)
    add_scripted(repository, "async_stream", DECOUPLED, is_async=True)
    add_scripted(repository, "callee", inp("TEXT", "BYTES", extra="optional: true"))
    add_scripted(repository, "stream", DECOUPLED)
    repository.add("add_one")
    repository.add("gated", GATED, X_TO_Y + TIMEOUTS)
    repository.add_ensemble(
        "add_two",
        inp("X") + out("Y"),
        step("add_one", {"X": "X"}, {"Y": "half"}),
        step("add_one", {"X": "half"}, {"Y": "Y"}),
    )


def call_once(request, model, parameters=None, options=()):
    return summary(call(model, parameters, **dict(options)).exec())


def call_stream(request, model, parameters=None):
    return [summary(response) for response in call(model, parameters).exec(decoupled=True)]


def count_to(request, count, final_apart=True):
    sender = request.get_response_sender()
    for number in range(1, count + 1):
        sender.send(reply(number), FINAL if number == count and not final_apart else 0)
    if final_apart:
        sender.send(flags=FINAL)


def run_until_cancelled(request, name):
    sender = request.get_response_sender()

    def work():
        sender.send(reply(1))
        print(f"{name} started")
        until(sender.is_cancelled)
        print(f"{name} saw the cancellation")
        sender.send(flags=FINAL)

    threading.Thread(target=work).start()


def block_until_cancelled(request, name):
    print(f"{name} started")
    until(request.is_cancelled)
    print(f"{name} saw the cancellation")
    return [reply()]


@pytest.mark.parametrize(("model", "expected"), [("add_one", [2]), ("add_two", [3])])
def test_calls_a_model_or_an_ensemble(client, model, expected):
    assert evaluate(client, call_once, model) == expected


def test_the_callee_sees_every_field_of_the_request(client):
    def describe(request):
        fields = [
            request.request_id(),
            request.correlation_id(),
            request.flags(),
            request.timeout(),
            sorted(request.requested_output_names()),
            json.loads(request.parameters())["colour"],
        ]
        text = np.array([json.dumps(fields)], np.object_)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("VALUE", text)], None, {"n": 1})]

    def caller(request, parameters):
        response = call(
            "callee",
            {**parameters, "colour": "rosé"},
            request_id="r1",
            correlation_id="chat",
            flags=3,
            timeout=2**40,
            model_version=1,
            requested_output_names=["VALUE"],
            trace=request.trace(),
            preferred_memory=pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_CPU),
        ).exec()
        return json.loads(get(response, "VALUE")[0]), json.loads(response.parameters())

    fields, parameters = evaluate(client, caller, script(describe))
    assert fields == ["r1", "chat", 3, 2**40, ["VALUE"], "rosé"]
    assert parameters == {"n": 1}


def test_a_preferred_device_need_not_be_a_plain_int(client):
    def caller(request):
        import enum

        answers, x = [], pb_utils.Tensor("X", np.ones(1, np.float32))
        for device in (enum.IntEnum("Gpu", {"FIRST": 0}).FIRST, np.int64(0), object()):
            wish = pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_GPU, device)
            answers += get(call("add_one", inputs=[x], preferred_memory=wish).exec(), "Y").tolist()
        return answers

    assert evaluate(client, caller) == [2, 2, 2]


def test_an_input_can_be_passed_on_and_the_response_returned_as_it_is(client):
    def forward(request):
        return [call("add_one", inputs=request.inputs()).exec()]

    answer = infer_later(client, "scripted", {"X": floats(4, 5)}, parameters=script(forward))
    assert answer.result(PATIENCE)["Y"].tolist() == [5, 6]


def test_text_crosses_in_both_directions(client):
    def join(request):
        text = np.array([b"|".join(get(request, "TEXT"))], np.object_)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("VALUE", text)])]

    def caller(request, parameters):
        text = pb_utils.Tensor("TEXT", np.array(["é", b"\0" * 50_000, 7], np.object_))
        return get(call("callee", parameters, inputs=[text]).exec(), "VALUE").tolist()

    assert evaluate(client, caller, script(join)) == ["é|".encode() + b"\0" * 50_000 + b"|7"]


@pytest.mark.parametrize(
    ("model", "options", "code", "phrase"),
    [
        ("absent", {}, TritonError.NOT_FOUND, "Model 'absent' is not ready."),
        ("add_one", {"model_version": 9}, TritonError.NOT_FOUND, "version 9 is not found"),
        ("add_one", {"inputs": []}, TritonError.INVALID_ARG, "missing required input(s) ['X']"),
        ("add_one", {"x": [[1]]}, TritonError.INVALID_ARG, "unexpected shape for input 'X'"),
        ("add_one", {"requested_output_names": ["Z"]}, TritonError.INVALID_ARG, "output 'Z'"),
        ("stream", {}, TritonError.UNSUPPORTED, "Please use 'decoupled=True'"),
    ],
)
def test_a_refusal_comes_back_in_the_response(client, model, options, code, phrase):
    got, message = evaluate(client, call_once, model, None, options)
    assert got == code
    assert message.startswith(f"Model {model} - Error when running inference: ")
    assert phrase in message


@pytest.mark.parametrize("code", range(8))
def test_the_callees_error_keeps_its_text_and_code(client, code):
    def fail(request, code):
        error = pb_utils.TritonError("no luck", pb_utils.TritonError.ErrorCode(code))
        return [pb_utils.InferenceResponse(reply(1).output_tensors(), error)]

    assert evaluate(client, call_once, "callee", script(fail, code)) == (code, "no luck")


def test_a_timeout_expires_in_the_callees_queue(server, client):
    blocker = infer_later(client, "gated", {"X": floats([1])})
    server.wait_for_log("gated is busy")
    answer = evaluate(client, call_once, "gated", None, {"x": [[1]], "timeout": 1000})
    server.repository.touch("gated", "open")
    assert answer == (TritonError.UNAVAILABLE, "Request timeout expired")
    assert blocker.result(PATIENCE)["Y"].tolist() == [[1]]


def test_asks_whether_a_model_is_ready(client):
    def ask(request, *questions):
        return [pb_utils.is_model_ready(*question) for question in questions]

    questions = [("add_one",), ("add_two", "1"), ("scripted",), ("add_one", "2"), ("absent",)]
    assert evaluate(client, ask, *questions) == [True, True, True, False, False]


def test_large_answers_stay_intact_while_later_calls_run(client):
    def caller(request):
        sent = np.empty(1 << 20, np.float32)
        kept = []
        for number in range(8):
            sent[:] = number
            kept.append(get(call("add_one", x=sent).exec(), "Y"))
            kept[-1][0] = -1  # and they are the caller's to change
        return [(answer[0], answer[1:].min(), answer[1:].max()) for answer in kept]

    assert evaluate(client, caller) == [(-1, n, n) for n in range(1, 9)]


def test_a_callee_that_overwrites_its_input_leaves_the_callers_array_alone(client):
    def overwrite(request):
        get(request, "X")[:] = 0
        return [reply(0)]

    def caller(request, parameters):
        return summary(call("callee", parameters, inputs=request.inputs()).exec()), get(
            request, "X"
        )

    arrays = {"X": np.ones(100_000, np.float32)}
    answer, kept = evaluate(client, caller, script(overwrite), arrays=arrays)
    assert answer == [0]
    assert kept.all()


def test_threads_each_get_their_own_answers(client):
    def caller(request):
        def one(number):
            answer = get(call("add_one", x=np.full(1 + number * 200, number)).exec(), "Y")
            return len(answer), set(answer.tolist())

        with futures.ThreadPoolExecutor(8) as threads:
            return list(threads.map(one, range(200)))

    assert evaluate(client, caller) == [(1 + n * 200, {n + 1}) for n in range(200)]


def test_forked_children_call_and_log_beside_their_parent(server, client):
    def caller(request, counting):
        context = multiprocessing.get_context("fork")
        results = context.SimpleQueue()

        def child(number):
            pb_utils.Logger.log_warn(f"child {number} speaks")
            large = get(call("add_one", x=np.full(100_000, number)).exec(), "Y")
            stream = [summary(r) for r in call("stream", counting).exec(decoupled=True)]
            results.put((set(large.tolist()), stream, pb_utils.is_model_ready("add_one")))

        children = [context.Process(target=child, args=(number,)) for number in range(3)]
        for process in children:
            process.start()
        own = [summary(call("add_one", x=[number]).exec()) for number in range(20)]
        for process in children:
            process.join()
        assert [process.exitcode for process in children] == [0, 0, 0]
        return own, sorted((results.get() for _ in children), key=lambda result: min(result[0]))

    own, children = evaluate(client, caller, script(count_to, 2))
    assert own == [[number + 1] for number in range(20)]
    assert children == [({number + 1}, [[1], [2], None], True) for number in range(3)]
    server.wait_for_log(r"WARNING +\[scripted\] child 2 speaks")


def test_a_forked_child_cannot_take_its_parents_responses(client):
    def caller(request, counting):
        responses = call("stream", counting).exec(decoupled=True)
        if (child := os.fork()) == 0:
            os._exit("forked child" not in str(raised(next, responses)))
        return os.waitpid(child, 0)[1], [summary(response) for response in responses]

    assert evaluate(client, caller, script(count_to, 1)) == (0, [[1], None])


def test_the_call_of_a_child_that_dies_is_cancelled(server, client, tmp_path):
    def caller(request, endless, gate):
        if (child := os.fork()) == 0:
            call("stream", endless).exec(decoupled=True)
            wait_for(gate)
            os._exit(0)
        os.waitpid(child, 0)
        return [reply(1)]

    parameters = script(caller, script(run_until_cancelled, "orphan"), str(tmp_path / "gate"))
    answer = infer_later(client, "scripted", {}, parameters=parameters)
    server.wait_for_log("orphan started")
    (tmp_path / "gate").touch()
    server.wait_for_log("orphan saw the cancellation")
    assert answer.result(PATIENCE)["Y"] == 1


@pytest.mark.parametrize(
    ("count", "final_apart", "expected"),
    [(2, True, [[1], [2], None]), (2, False, [[1], [2]]), (0, True, [None])],
)
def test_an_iterator_ends_with_an_empty_response_if_final_came_alone(
    client, count, final_apart, expected
):
    assert evaluate(client, call_stream, "stream", script(count_to, count, final_apart)) == expected


def test_an_iterator_over_a_plain_model_or_a_refusal_yields_one_response(client):
    assert evaluate(client, call_stream, "add_one") == [[2]]
    ((code, _),) = evaluate(client, call_stream, "absent")
    assert code == TritonError.NOT_FOUND


def test_an_iterator_resumes_midway_and_starts_again_once_exhausted(client):
    def caller(request, counting):
        responses = call("stream", counting).exec(decoupled=True)
        first = summary(next(responses))
        return first, list(map(summary, responses)), list(map(summary, responses))

    first, rest, again = evaluate(client, caller, script(count_to, 2))
    assert (first, rest, again) == ([1], [[2], None], [[1], [2], None])


def test_a_stream_that_is_read_late_arrives_whole_but_only_once(client):
    def flood(request):
        sender = request.get_response_sender()
        for number in range(40):
            tensor = pb_utils.Tensor("Y", np.full(1 << 19, number, np.float32))
            sender.send(pb_utils.InferenceResponse([tensor]), FINAL if number == 39 else 0)

    def caller(request, parameters):
        responses = call("stream", parameters).exec(decoupled=True)
        until(lambda: responses._answers._responses._window.is_open is False)
        values = [np.unique(get(response, "Y")).tolist() for response in responses]
        return values, raised(list, responses)

    values, again = evaluate(client, caller, script(flood))
    assert values == [[number] for number in range(40)]
    assert "can be iterated only once" in again


def test_dropping_an_iterator_that_fell_behind_lets_the_callee_finish(server, client):
    def flood(request):
        sender = request.get_response_sender()
        tensor = pb_utils.Tensor("Y", np.zeros(1 << 19, np.float32))
        for _ in range(50):
            sender.send(pb_utils.InferenceResponse([tensor]))
        sender.send(flags=FINAL)
        print("the flood has ended")

    def caller(request, parameters):
        responses = call("stream", parameters).exec(decoupled=True)
        until(lambda: responses._answers._responses._window.is_open is False)

    evaluate(client, caller, script(flood))
    server.wait_for_log("the flood has ended")


def test_cancelling_an_iterator_reaches_the_callee(server, client):
    def caller(request, endless):
        responses = call("stream", endless).exec(decoupled=True)
        first = summary(next(responses))
        responses.cancel()
        rest = [summary(response)[0] for response in responses]
        responses.cancel()  # harmless once it has ended
        return first, rest

    endless = script(run_until_cancelled, "iterated")
    assert evaluate(client, caller, endless) == ([1], [TritonError.CANCELLED])
    server.wait_for_log("iterated saw the cancellation")


@pytest.mark.parametrize("where", ["execute", "thread"])
def test_a_clients_cancellation_reaches_the_callee(server, client, where):
    def caller(request, blocking, where):
        def work():
            code, _ = summary(call("callee", blocking).exec())
            print(f"{where} got {code.name} then {summary(call('add_one').exec())}")
            request.get_response_sender().send(reply())

        threading.Thread(target=work).start() if where == "thread" else work()

    parameters = script(caller, script(block_until_cancelled, f"below {where}"), where)
    answer = infer_later(client, "scripted", {}, parameters=parameters)
    server.wait_for_log(f"below {where} started")
    answer.call.cancel()
    server.wait_for_log(f"below {where} saw the cancellation")
    server.wait_for_log(rf"{where} got CANCELLED then \[2.0\]")


def test_async_calls_run_side_by_side(client, tmp_path):
    def wait(request, gate):
        wait_for(gate)
        return [reply(7)]

    async def caller(request, waiting, gate):
        slow = call("callee", waiting).async_exec()
        quick = await asyncio.gather(*(call("add_one", x=[n]).async_exec() for n in range(3)))
        early = slow.done()
        os.mkdir(gate)
        return early, list(map(summary, quick)), summary(await slow)

    gate = str(tmp_path / "gate")
    answer = evaluate(client, caller, script(wait, gate), gate, model="async")
    assert answer == (False, [[1], [2], [3]], [7])


def test_many_large_async_calls_at_once(client):
    async def caller(request):
        calls = [call("add_one", x=np.full(1 << 20, n, np.float32)).async_exec() for n in range(16)]
        return [np.unique(get(answer, "Y")).tolist() for answer in await asyncio.gather(*calls)]

    assert evaluate(client, caller, model="async") == [[n + 1] for n in range(16)]


def test_an_async_call_gives_an_iterator_or_an_error(client):
    async def caller(request, counting):
        responses = await call("stream", counting).async_exec(decoupled=True)
        return list(map(summary, responses)), summary(await call("absent").async_exec())[0]

    answer = evaluate(client, caller, script(count_to, 2), model="async")
    assert answer == ([[1], [2], None], TritonError.NOT_FOUND)


def test_a_sync_model_needs_a_loop_of_its_own_for_async_calls(client):
    def caller(request):
        async def main():
            return summary(await call("add_one").async_exec())

        return raised(call("add_one").async_exec), asyncio.run(main())

    assert evaluate(client, caller) == ("RuntimeError: no running event loop", [2])


@pytest.mark.parametrize("begun", [False, True])
def test_cancelling_an_async_call_reaches_the_callee(server, client, tmp_path, begun):
    async def caller(request, blocking, gate, begun):
        pending = call("callee", blocking).async_exec()
        if begun:
            await asyncio.sleep(0)
        wait_for(gate)
        pending.cancel()
        return [reply(1)]

    name, gate = f"awaited {begun}", tmp_path / "gate"
    parameters = script(caller, script(block_until_cancelled, name), str(gate), begun)
    answer = infer_later(client, "async", {}, parameters=parameters)
    server.wait_for_log(f"{name} started")
    gate.touch()
    server.wait_for_log(f"{name} saw the cancellation")
    assert answer.result(PATIENCE)["Y"] == 1


def test_a_task_that_nobody_keeps_survives_the_collector_while_it_awaits_a_call(client, tmp_path):
    def wait(request, gate):
        wait_for(gate)
        return [reply(7)]

    async def caller(request, waiting, gate):
        async def relay(sender):
            sender.send(await call("callee", waiting).async_exec(), FINAL)

        asyncio.create_task(relay(request.get_response_sender()))  # noqa: RUF006
        for _ in range(3):
            await asyncio.sleep(0)
        gc.collect()
        os.mkdir(gate)

    gate = str(tmp_path / "gate")
    with Stream(client) as stream:
        stream.send("async_stream", {}, parameters=script(caller, script(wait, gate), gate))
        assert stream.collect() == [{"Y": 7}]
