"""What only HTTP has: JSON tensors, raw and compressed bodies, and the generate routes."""

import gzip
import json
import math
import zlib

import pytest

from tests.differential.peer import Failed, status
from tests.server.transports.grpc.models import TYPED
from tests.support.clients import floats
from tests.support.web import JSON_SIZE, tensor

pytestmark = pytest.mark.external

X = tensor("X", "FP32", [2], [1, 2])
BODY = json.dumps({"inputs": [X]}).encode()
INFER = "/v2/models/versioned/infer"


def echo(datatype, data, shape=(1, 2), **members):
    return {"inputs": [tensor(datatype, datatype, shape, data)], **members}


DOCUMENTS = {
    **{name: echo(name, values) for name, (_, values) in TYPED.items() if name != "BYTES"},
    "text": echo("BYTES", ["", 'é"\n']),
    "nested": echo("INT32", [[1, 2], [3, 4]], (2, 2)),
    "ragged": echo("INT32", [[1, 2, 3], 4], (2, 2)),
    "integers as floats": echo("FP32", [1, 2]),
    "rounded": echo("FP32", [0.1, 1e-50]),
    "not finite": echo("FP64", [math.nan, -math.inf]),
    "empty": echo("FP32", [], (0, 2)),
    "id": echo("INT8", [1, 2], id="é"),
    "unknown member": echo("INT8", [1, 2], colour="blue"),
    "no outputs named": echo("INT8", [1, 2], outputs=[]),
}


@pytest.mark.parametrize("name", DOCUMENTS)
def test_json_tensors(agree, name):
    def ask(peer):  # as text, since NaN equals nothing
        return json.dumps(peer.http("/v2/models/echo/infer", DOCUMENTS[name]), sort_keys=True)

    assert "outputs" in json.loads(agree(ask))


@pytest.mark.parametrize(
    ("everywhere", "here"),
    [(False, {}), (False, {"binary_data": True}), (True, {"binary_data": False})],
)
def test_which_outputs_are_binary(agree, everywhere, here):
    document = {
        "inputs": [X],
        "outputs": [{"name": "Y", "parameters": here}],
        "parameters": {"binary_data_output": everywhere},
    }

    def ask(peer):
        reply = peer.web.post(INFER, document)
        return reply.status, reply.headers["Content-Type"], reply.json(), reply.tail()

    assert agree(ask)[0] == 200


@pytest.mark.parametrize(
    ("model", "body", "phrase"),
    [
        ("versioned", floats(1, 2).tobytes(), None),
        ("labelled", floats(1, 2, 3).tobytes(), None),
        (
            "batched",
            bytes(8),
            "Raw request must only have 1 input (found 1) to be deduced but got 2",
        ),
    ],
    ids=["plain", "batched", "two inputs"],
)
def test_raw_bodies(agree, model, body, phrase):
    def ask(peer):
        reply = peer.web.infer(model, body, {JSON_SIZE: 0})
        return Failed(*reply.refusal()) if phrase else (reply.json()["outputs"], reply.tail())

    agree(ask, phrase)


@pytest.mark.parametrize(("coding", "library"), [("gzip", gzip), ("deflate", zlib)])
def test_compression(agree, coding, library):
    def ask(peer):
        headers = {"Content-Encoding": coding, "Accept-Encoding": coding}
        reply = peer.web.post(INFER, library.compress(BODY), headers)
        return reply.headers["Content-Encoding"], json.loads(library.decompress(reply.body))

    assert "outputs" in agree(ask)[1]


def test_a_byte_order_mark(agree):
    assert status(agree(lambda peer: peer.http(INFER, b"\xef\xbb\xbf" + BODY))) == "OK"


def test_a_chunked_upload(agree):
    assert status(agree(lambda peer: peer.http(INFER, iter([BODY[:9], BODY[9:]])))) == "OK"


@pytest.mark.parametrize(
    ("body", "headers", "phrase"),
    [
        (echo("FP16", [1, 2]), None, "receiving FP16 data via JSON is not supported"),
        (echo("BF16", [1, 2]), None, "receiving BF16 data via JSON is not supported"),
        (echo("INT8", [1, 2], parameters={"p": []}), None, "parameter 'p' has invalid type."),
        (echo("INT8", [1, 2]), {JSON_SIZE: 999}, "inference header size should be in range"),
        ({"inputs": [tensor("INT8", "INT8", [1, 1], binary_data_size=1)]}, None, "input"),
    ],
)
def test_refusals(agree, body, headers, phrase):
    found = agree(lambda peer: peer.http("/v2/models/echo/infer", body, headers), phrase)
    assert found == (400, phrase)


def test_fp16_asked_for_as_json(agree):
    document = {"inputs": [tensor("FP16", "FP16", [1, 1], binary_data_size=2)]}
    phrase = "sending FP16 data via JSON is not supported"
    agree(lambda peer: Failed(*peer.web.infer_binary("echo", document, bytes(2)).refusal()), phrase)


@pytest.mark.parametrize(
    ("method", "path"),
    [
        *(("GET", path) for path in ("/v3", INFER, "/v2/repository/index")),
        *(("GET", f"/v2/models/echo/{rest}") for rest in ("versions/x", "generate", "nothing")),
        *(("POST", f"/v2{rest}") for rest in ("", "/models/echo", "/models/echo/config")),
        ("DELETE", INFER),
    ],
)
def test_unknown_paths_and_wrong_methods(agree, method, path):
    assert agree(lambda peer: peer.web.call(method, path).status) in (404, 405)


PAIRS = {"A": [1, 2], "B": [3, 4]}


def generated(peer, model, route, body):
    reply = peer.web.post(f"/v2/models/{model}/{route}", body)
    kind = reply.headers["Content-Type"]
    if kind.startswith("text/event-stream"):
        return [reply.status, kind, reply.events()]
    return reply.json() if reply.status == 200 else Failed(*reply.refusal())


@pytest.mark.parametrize("route", ["generate", "generate_stream"])
@pytest.mark.parametrize(
    ("model", "body", "phrase"),
    [
        ("versioned", {"X": 1}, None),
        ("versioned/versions/2", {"X": [1, 2], "id": "a"}, None),
        ("labelled", {"X": [1, 2]}, None),
        ("echo", {"BYTES": "é"}, None),
        ("echo", {"BOOL": [True, False]}, None),
        ("batched", {**PAIRS, "stream": True, "parameters": {"k": 1, "s": "é"}}, None),
        ("reporter", {"A": [1, 2], "parameters": {"B": [3, 4]}}, None),
        ("chain", {"X": 1, "script": "result = [reply(Y=X)]"}, None),
        ("nobody", {}, "Request for unknown model: 'nobody' is not found"),
        ("reporter", {"A": [1, 2]}, "but missing required input(s) ['B']"),
        ("reporter", {**PAIRS, "A": [1]}, "The schema can not convert input 'A' to tensor"),
        (
            "reporter",
            {"parameters": {"p": []}},
            "Converting keyword: 'parameters': parameter 'p' has invalid type.",
        ),
    ],
)
def test_generate(agree, route, model, body, phrase):
    answer = agree(lambda peer: generated(peer, model, route, body), phrase)
    assert isinstance(answer, Failed) == bool(phrase)


@pytest.mark.parametrize(
    ("model", "route", "script"),
    [
        ("streamer", "generate", "send(reply(Y=X)); send(None, FINAL)"),
        ("puppet", "generate", "result = [error('no', 'INVALID_ARG')]"),
        ("puppet", "generate_stream", "result = [error('no', 'INVALID_ARG')]"),
        ("streamer", "generate_stream", "send(reply(Y=X)); send(reply(Y=X * 2), FINAL)"),
        ("streamer", "generate_stream", "send(reply(Y=X)); send(None, FINAL)"),
        ("streamer", "generate_stream", "send(reply(), FINAL)"),
        ("streamer", "generate_stream", "send(None, FINAL)"),
        ("streamer", "generate_stream", "send(reply(Y=X)); send(error('no'), FINAL)"),
        (
            "streamer",
            "generate_stream",
            "send(error('no', 'UNKNOWN')); send(reply(Y=X), FINAL)",
        ),
        ("fan", "generate_stream", "send(reply(Y=X)); send(reply(Y=X * 2), FINAL)"),
    ],
)
def test_what_a_model_sends(agree, model, route, script):
    agree(lambda peer: generated(peer, model, route, {"X": 1, "script": script}))
