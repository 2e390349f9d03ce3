"""The HTTP routes `generate` and `generate_stream`."""

import json

import pytest

from tests.server.transports.grpc.models import add_echo, add_puppet, add_reporter, add_streamer
from tests.server.transports.http.joined import JoinedWeb
from tests.support.gates import wait_for_line
from tests.support.models import inp, out

FLAGS = ("--stream-stall-timeout-secs=1",)
SHOUT = """
class TritonPythonModel:
    def execute(self, requests):
        return [
            reply(text_output=np.array([[get(r, "text_input")[0, 0].decode().upper()]], object))
            for r in requests
        ]
"""
HEADING = {"model_name": "streamer", "model_version": "1"}
UNTIL_CANCELLED = """
while not request.is_cancelled():
    {}
print("{} was cancelled", flush=True)
send(None, FINAL)
"""


def build(repository):
    add_echo(repository)
    add_reporter(repository)
    add_puppet(repository)
    add_streamer(repository)
    texts = inp("text_input", "BYTES", [1]) + out("text_output", "BYTES", [1])
    repository.add("shout", SHOUT, "max_batch_size: 4\n" + texts)


@pytest.fixture
def web(server):
    return JoinedWeb(server.http_address)


def run(web, script, route="generate_stream", model="streamer"):
    return web.post(f"/v2/models/{model}/{route}", {"X": 1, "script": script})


def test_a_batch_dimension_is_added_and_one_element_is_a_scalar(web):
    answer = {"id": "a", "model_name": "shout", "model_version": "1", "text_output": "É\n"}
    body = {"id": "a", "text_input": "é\n"}
    assert web.post("/v2/models/shout/generate", body).json() == answer
    assert web.post("/v2/models/shout/versions/1/generate_stream", body).events() == [answer]


def test_other_keys_are_parameters(web):
    body = {"A": [1, 2], "stream": False, "parameters": {"B": [3, 4], "t": 0.5, "timeout": 10**8}}
    answer = web.post("/v2/models/reporter/generate", body).json()
    seen = json.loads(answer["SEEN"])
    assert answer["SUM"] == [4, 6]
    assert (seen["parameters"], seen["timeout"]) == ({"stream": False, "t": 0.5}, 10**8)


@pytest.mark.parametrize(
    "plain",
    [
        {"timeout": 1, "priority": 7, "sequence_id": 5, "sequence_start": True},
        {"timeout": 0.5, "priority": "high", "sequence_end": "no", "triton_mine": 1, "id": "a"},
    ],
)
def test_a_key_beside_the_inputs_has_no_meaning_of_its_own(web, plain):
    answer = web.post("/v2/models/reporter/generate", {"A": [1, 2], "B": [3, 4], **plain}).json()
    seen = json.loads(answer["SEEN"])
    assert seen["parameters"] == plain
    assert (seen["timeout"], seen["correlation_id"], seen["flags"]) == (0, 0, 0)


@pytest.mark.parametrize("route", ["generate", "generate_stream"])
@pytest.mark.parametrize(
    ("body", "ours", "kind"),
    [
        ({"BYTES": 1, "BOOL": "no"}, "expected strings, got 1", "string"),
        ({"BOOL": 1, "BYTES": True}, "expected true or false, got 1", "boolean"),
        ({"parameters": {"BOOL": 1}, "BYTES": 2}, "expected true or false, got 1", "boolean"),
        ({"BOOL": [True, None], "id": 1}, "expected true or false, got null", "boolean"),
        ({"id": 1, "BOOL": 1}, "must be a string, got 1", "string"),
    ],
)
def test_the_first_wrong_type_also_has_tritons_phrase(web, route, body, ours, kind):
    status, text = web.post(f"/v2/models/echo/{route}", body).refusal()
    assert status == 400
    assert f"{ours} (attempt to access JSON non-{kind} as {kind})" in text


@pytest.mark.parametrize("datatype", ["FP16", "BF16", "INT8"])
def test_nested_data_of_any_number_type(web, datatype):
    answer = web.post("/v2/models/echo/generate", {datatype: [[1, 2], [3, 4]]}).json()
    assert answer[f"OUT_{datatype}"] == [1, 2, 3, 4]


@pytest.mark.parametrize("route", ["generate", "generate_stream"])
@pytest.mark.parametrize(
    ("body", "phrase"),
    [
        (b"", "it is empty"),
        ([], "the request must be an object"),
        ({"A": [1, 2]}, "missing required input(s) ['B']"),
        ({"A": [1, 2, 3]}, "3 elements do not fill [2]"),
        ({"A": ["1", "2"]}, "FP32 input 'A': expected numbers"),
        ({"A": None}, "expected numbers, got null"),
        ({"A": [1, 2], "parameters": {"A": [1, 2]}}, "input 'A' already exists"),
        ({"parameters": 1}, "Expected JSON object for keyword: 'parameters'"),
        ({"parameters": {"p": []}}, "keyword: 'parameters': parameter 'p' has invalid type."),
        ({"id": 1}, "'id' of the request must be a string"),
        (b'{"p": 1e999}', "parameter 'p' is outside the range"),
    ],
)
def test_mistakes_are_plain_400s(web, route, body, phrase):
    status, text = web.post(f"/v2/models/reporter/{route}", body).refusal()
    assert status == 400
    assert phrase in text


def test_generate_takes_a_decoupled_models_one_response(web):
    assert run(web, "send(reply(Y=X)); send(None, FINAL)", "generate").json() == {**HEADING, "Y": 1}


@pytest.mark.parametrize("count", [0, 2])
def test_generate_refuses_any_other_number(web, count):
    reply = run(web, "send(reply(Y=X)); " * count + "send(None, FINAL)", "generate")
    status, text = reply.refusal()
    assert status == 400
    assert "generate expects model to produce exactly 1 response" in text


def test_each_response_is_an_event(web):
    reply = run(web, "for n in range(500): send(reply(Y=X * n))\nsend(None, FINAL)")
    assert reply.headers["Content-Type"] == "text/event-stream; charset=utf-8"
    assert reply.events() == [{**HEADING, "Y": n} for n in range(500)]


def test_no_response_is_an_empty_stream(web):
    reply = run(web, "send(None, FINAL)")
    assert (reply.status, reply.body) == (200, b"")


def test_a_later_error_is_an_event(web):
    reply = run(web, "send(reply(Y=X)); send(error('no')); send(reply(Y=X), FINAL)")
    assert reply.status == 200
    assert reply.events() == [{**HEADING, "Y": 1}, {"error": "no"}, {**HEADING, "Y": 1}]


def test_a_first_error_also_gives_the_status(web):
    reply = run(web, "send(error('no', 'UNAVAILABLE'), FINAL)")
    assert (reply.status, reply.events()) == (503, [{"error": "no"}])


def test_events_arrive_at_once_and_disconnecting_cancels(server, web):
    script = "send(reply(Y=X))" + UNTIL_CANCELLED.format("time.sleep(0.005)", "the leaver")
    with web.connect() as connection:
        body = json.dumps({"X": 1, "script": script})
        connection.request("POST", "/v2/models/streamer/generate_stream", body)
        with connection.getresponse() as response:
            assert json.loads(response.readline().removeprefix(b"data: "))["Y"] == 1
    wait_for_line(server, "the leaver was cancelled")


def test_a_client_that_stops_reading_is_cancelled(server, web):
    script = UNTIL_CANCELLED.format("send(reply(Y=np.ones(1 << 16, 'f')))", "the idler")
    with web.connect() as connection:
        body = json.dumps({"X": 1, "script": script})
        connection.request("POST", "/v2/models/streamer/generate_stream", body)
        wait_for_line(server, "the idler was cancelled")
        last = connection.getresponse().read().split(b"\n\n")[-2]
    assert b"the client read nothing for 1 s" in last
