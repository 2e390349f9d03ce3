"""ModelStreamInfer: errors, the final flag, order, half-close and cancellation."""

import grpc
import pytest
from grpc import StatusCode

from tests.server.transports.grpc import models
from tests.server.transports.grpc.models import EMPTY_FINAL, X, returning, running
from tests.support import wire
from tests.support.server import PATIENCE
from tests.support.wire import OpenStream

ENDING_ON_ERROR = [("triton_grpc_error", "true")]


def build(repository):
    models.add_puppet(repository)
    models.add_streamer(repository)
    repository.add("add_one")


def summary(message):
    """(id, Y or the error's text, the final flag)."""
    response = message.infer_response
    content = message.error_message or wire.values(response).get("Y")
    return response.id, content, wire.parameters(response).get("triton_final_response")


def exchange(stub, *messages):
    return list(map(summary, stub.ModelStreamInfer(iter(messages), PATIENCE)))


def held(gate, **fields):
    return running(f"wait_for_file('{gate}'); result = [reply(Y=X)]", "puppet", **fields)


def test_a_stream_with_no_request_ends_well(grpc_stub):
    assert exchange(grpc_stub) == []


@pytest.mark.parametrize("parameters", [None, EMPTY_FINAL])
def test_a_plain_model_gives_one_final_message(grpc_stub, parameters):
    request = wire.request("add_one", X, parameters=parameters, id="a")
    assert exchange(grpc_stub, request) == [("a", [2, 3], True)]


@pytest.mark.parametrize(
    ("script", "parameters", "expected"),
    [
        ("send(reply(Y=X)); send(None, FINAL)", None, [([1, 2], False)]),
        ("send(reply(Y=X)); send(None, FINAL)", EMPTY_FINAL, [([1, 2], False), (None, True)]),
        ("send(reply(Y=X), FINAL)", None, [([1, 2], True)]),
        ("send(reply(Y=X), FINAL)", EMPTY_FINAL, [([1, 2], True)]),
        ("send(None, FINAL)", None, []),
        ("send(None, FINAL)", dict.fromkeys(EMPTY_FINAL, False), []),
        ("send(None, FINAL)", EMPTY_FINAL, [(None, True)]),
        ("send(reply()); send(reply(), FINAL)", None, [(None, False), (None, True)]),
        ("send(error('no')); send(reply(Y=X), FINAL)", None, [("no", False), ([1, 2], True)]),
        ("send(error('no'), FINAL)", None, [("no", True)]),
        ("send(error(''), FINAL)", None, [("INTERNAL", True)]),
    ],
)
def test_what_a_decoupled_model_sends(grpc_stub, script, parameters, expected):
    received = exchange(grpc_stub, running(script, parameters=parameters, id="a"))
    assert received == [("a", *message) for message in expected]


def test_only_a_message_with_a_response_names_the_version(grpc_stub):
    script = "send(reply()); send(error('no')); send(None, FINAL)"
    messages = grpc_stub.ModelStreamInfer(iter([running(script, parameters=EMPTY_FINAL)]))
    named = [(m.infer_response.model_name, m.infer_response.model_version) for m in messages]
    assert named == [("streamer", "1"), ("streamer", ""), ("streamer", "")]


def test_a_model_cannot_forge_the_final_flag(grpc_stub):
    response = "pb_utils.InferenceResponse(parameters={'triton_final_response': True, 'n': 1})"
    (message,) = grpc_stub.ModelStreamInfer(iter([running(f"send({response}); send(None, FINAL)")]))
    assert wire.parameters(message.infer_response) == {"triton_final_response": False, "n": 1}


def test_only_a_models_error_has_its_name_and_the_flag(grpc_stub):
    requests = [returning("error('no')", id="a"), wire.request("puppet", id="b")]
    failed, refused = grpc_stub.ModelStreamInfer(iter(requests), PATIENCE)
    assert (failed.infer_response.model_name, summary(failed)) == ("puppet", ("a", "no", True))
    assert [field.name for field, _ in refused.infer_response.ListFields()] == ["id"]


@pytest.mark.parametrize(
    "failing",
    [
        returning("error('no', 'NOT_FOUND')"),
        running("send(error('no', 'NOT_FOUND')); send(reply(Y=X), FINAL)"),
    ],
    ids=["plain", "decoupled"],
)
def test_with_the_header_a_models_error_ends_the_stream(grpc_stub, failing):
    with OpenStream(grpc_stub, metadata=ENDING_ON_ERROR) as stream:
        stream.send(wire.request("nobody"), wire.request("add_one", X))
        assert "is not found" in next(stream).error_message
        assert summary(next(stream)) == ("", [2, 3], True)
        stream.send(failing)
        with pytest.raises(grpc.RpcError):
            next(stream)
        assert (stream.call.code(), stream.call.details()) == (StatusCode.NOT_FOUND, "no")


def test_plain_answers_keep_request_order_and_decoupled_ones_do_not_wait(server, grpc_stub):
    with OpenStream(grpc_stub) as stream:
        stream.send(held("order", id="slow"), wire.request("nobody", id="refused"))
        stream.send(wire.request("add_one", X, id="quick"))
        stream.send(running("send(reply(Y=X), FINAL)", id="decoupled"))
        assert next(stream).infer_response.id == "decoupled"
        grpc_stub.ModelInfer(wire.request("add_one", X))  # so "quick" has been answered
        server.repository.touch("puppet", "order")
        stream.half_close()
        assert [message.infer_response.id for message in stream] == ["slow", "refused", "quick"]


def test_work_in_flight_is_delivered_after_a_half_close(server, grpc_stub):
    script = "send(reply(Y=X)); wait_for_file('half'); send(reply(Y=X * 2), FINAL)"
    with OpenStream(grpc_stub) as stream:
        stream.send(running(script))
        stream.half_close()
        assert summary(next(stream)) == ("", [1, 2], False)
        server.repository.touch("streamer", "half")
        assert list(map(summary, stream)) == [("", [2, 4], True)]
        assert stream.call.code() is StatusCode.OK


def test_no_message_is_lost_when_many_are_ready_at_once(grpc_stub):
    script = "for n in range(2000): send(reply(Y=X[:1] * n), FINAL if n == 1999 else 0)"
    plain = [wire.request("add_one", X, id=str(n)) for n in range(500)]
    received = exchange(grpc_stub, running(script, id="many"), *plain)
    assert [y for name, y, _ in received if name == "many"] == [[n] for n in range(2000)]
    assert [name for name, _, _ in received if name != "many"] == [r.id for r in plain]


@pytest.mark.parametrize("half_closed", [False, True])
def test_cancelling_reaches_the_model_and_drops_what_is_queued(server, grpc_stub, half_closed):
    script = f"""
send(reply(Y=X))
while not request.is_cancelled(): time.sleep(0.005)
send(reply(Y=X), FINAL)
print("sent after cancel {half_closed}")
wait_for_file("go on {half_closed}")
"""
    with OpenStream(grpc_stub) as stream:
        stream.send(running(script), running("(HERE / 'ran').touch(); send(None, FINAL)"))
        stream.send(wire.request("nobody"))  # its refusal shows that the others were read
        if half_closed:
            stream.half_close()
        next(stream), next(stream)
        stream.call.cancel()
    server.wait_for_log(f"sent after cancel {half_closed}")
    server.repository.touch("streamer", f"go on {half_closed}")
    check = running("send(error(str((HERE / 'ran').exists())), FINAL)")
    assert exchange(grpc_stub, check) == [("", "False", True)]
