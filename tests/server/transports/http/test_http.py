"""The HTTP port's routes and its forms of `infer`."""

import gzip
import http.client
import json
import math
import socket
import zlib
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

import numpy as np
import pytest

from tests.server.transports.grpc import bad_requests
from tests.server.transports.grpc.bad_requests import BAD_REQUESTS
from tests.server.transports.grpc.models import ERROR_CODES, TYPED, add_puppet, returning
from tests.support.clients import floats
from tests.support.gates import GATE, GATE_CONFIG, Held, unique, wait_for_line
from tests.support.models import X_TO_Y, inp, out, step
from tests.support.server import eventually
from tests.support.transports import HTTP_STATUSES
from tests.support.web import JSON_SIZE, Web, is_sayable, read, tensor

ONE_TWO = {"inputs": [tensor("X", "FP32", [2], [1, 2])]}
BODY = json.dumps(ONE_TWO).encode()
STARTED = datetime.now(UTC).replace(microsecond=0)
SAME = """
class TritonPythonModel:
    def execute(self, requests):
        return [reply(Y=get(request, "X")) for request in requests]
"""


def build(repository):
    bad_requests.build(repository)
    add_puppet(repository)
    repository.add("add one é")
    repository.add("add")
    repository.add("gate", GATE, GATE_CONFIG)
    repository.add(
        "rows", SAME, "max_batch_size: 2\n" + inp("X", dims=(-1, 2)) + out("Y", dims=(-1, 2))
    )
    repository.add("file", SAME, inp("X", "BYTES", [1]) + out("Y", "BYTES", [1]))
    repository.add_ensemble("fan", X_TO_Y, step("streamer", {"X": "X"}, {"Y": "Y"}))


@pytest.fixture
def web(server):
    return Web(server.http_address)


@pytest.mark.parametrize("datatype", [name for name in TYPED if name != "BYTES"])
def test_json_carries_each_datatypes_limits(web, datatype):
    values = TYPED[datatype][1]
    reply = web.infer("echo", {"id": "é", "inputs": [tensor(datatype, datatype, [1, 2], values)]})
    assert reply.headers["Content-Type"] == "application/json"
    assert reply.json() == {
        "id": "é",
        "model_name": "echo",
        "model_version": "1",
        "outputs": [tensor(f"OUT_{datatype}", datatype, [1, 2], values)],
    }


@pytest.mark.parametrize(
    ("datatype", "shape", "given", "flat"),
    [
        ("INT32", [2, 2], [[1, 2], [3, 4]], [1, 2, 3, 4]),
        ("INT32", [0, 2], [], []),
        ("BYTES", [1, 3], [["", "é\0\n", "😀"]], ["", "é\0\n", "😀"]),
        ("FP32", [1, 2], [0.1, -math.inf], [float(np.float32(0.1)), -math.inf]),
        ("FP64", [1, 2], [1.7e308, 1.7e308], [1.7e308, 1.7e308]),
    ],
)
def test_json_data_comes_back_flat(web, datatype, shape, given, flat):
    reply = web.infer("echo", {"inputs": [tensor(datatype, datatype, shape, given)]})
    assert reply.data() == {f"OUT_{datatype}": flat}


def test_json_carries_nan(web):
    (value,) = web.infer("add", {"inputs": [tensor("X", "FP32", [1], [math.nan])]}).data()["Y"]
    assert math.isnan(value)


def test_null_stands_for_a_missing_member(web):
    entry = {**ONE_TWO["inputs"][0], "parameters": None}
    document = {"id": None, "inputs": [entry], "outputs": None, "parameters": None}
    assert web.infer("add", document).data() == {"Y": [2, 3]}


@pytest.mark.parametrize(
    "body",
    [
        b"\xef\xbb\xbf" + BODY,
        json.dumps(ONE_TWO, indent="\t").replace("\n", "\r\n").encode() + b"\r\n",
        b"\n " + BODY + b"\n\n",
        BODY.decode().encode("utf-16"),
    ],
    ids=["BOM", "CRLF", "blank lines", "UTF-16"],
)
def test_json_as_editors_save_it(web, body):
    assert web.infer("add", body).data() == {"Y": [2, 3]}


@pytest.mark.parametrize(
    "kind",
    ["application/x-www-form-urlencoded", "text/plain; charset=latin-1", "multipart/form-data", ""],
)
def test_the_content_type_does_not_matter(web, kind):
    assert web.infer("add", BODY, {"Content-Type": kind}).data() == {"Y": [2, 3]}


def test_binary_and_json_tensors_mix(web):
    document = {
        "inputs": [
            tensor("FP16", "FP16", [1, 1], binary_data_size=2),
            tensor("INT8", "INT8", [1, 1], [5]),
            tensor("BYTES", "BYTES", [1, 1], binary_data_size=5),
        ],
        "outputs": [
            {"name": "OUT_FP16"},
            {"name": "OUT_INT8", "parameters": {"binary_data": False}},
            {"name": "OUT_BYTES"},
        ],
        "parameters": {"binary_data_output": True},
    }
    data = {"OUT_FP16": b"\0\x3c", "OUT_BYTES": b"\1\0\0\0\xff"}
    reply = web.infer_binary("echo", document, b"".join(data.values()))
    outputs = {output["name"]: output for output in reply.json()["outputs"]}
    assert outputs.pop("OUT_INT8")["data"] == [5]
    assert {name: each["parameters"] for name, each in outputs.items()} == {
        name: {"binary_data_size": len(content)} for name, content in data.items()
    }
    assert reply.tail() == b"".join(data[name] for name in outputs)


@pytest.mark.parametrize(
    ("datatype", "data", "phrase"),
    [("FP16", b"\0\0", "sending FP16 data via JSON"), ("BYTES", b"\1\0\0\0\xff", "is not UTF-8")],
)
def test_an_output_that_json_cannot_carry(web, datatype, data, phrase):
    document = {"inputs": [tensor(datatype, datatype, [1, 1], binary_data_size=len(data))]}
    status, text = web.infer_binary("echo", document, data).refusal()
    assert status == 400
    assert phrase in text


@pytest.mark.parametrize(
    ("model", "body", "shape", "answer"),
    [
        ("add", floats(1, 2).tobytes(), [2], floats(2, 3).tobytes()),
        ("rows", bytes(24), [1, 3, 2], bytes(24)),
        ("file", b"\xff\0{", [1], b"\3\0\0\0\xff\0{"),
        ("file", b"", [1], bytes(4)),
    ],
)
def test_a_raw_body_is_the_one_input(web, model, body, shape, answer):
    reply = web.infer(model, body, {JSON_SIZE: 0})
    assert (reply.json()["outputs"][0]["shape"], reply.tail()) == (shape, answer)


@pytest.mark.parametrize(
    ("model", "phrase"),
    [("reporter", "Raw request must only have 1 input"), ("add", "Expected 4, got 7")],
)
def test_a_raw_body_that_does_not_fit(web, model, phrase):
    status, text = web.infer(model, bytes(7), {JSON_SIZE: 0}).refusal()
    assert status == 400
    assert phrase in text


def test_a_large_chunked_upload(web):
    data = np.arange(1 << 20, dtype="f")
    pieces = (piece.tobytes() for piece in np.array_split(data, 37))
    assert web.infer("add", pieces, {JSON_SIZE: 0}).tail() == (data + 1).tobytes()


def test_a_client_that_waits_for_100_continue(web):
    head = f"POST /v2/models/add/infer HTTP/1.1\r\nHost: h\r\nContent-Length: {len(BODY)}\r\n"
    with web.socket() as connection:
        connection.sendall(f"{head}Expect: 100-continue\r\n\r\n".encode())
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(BODY)
        response = http.client.HTTPResponse(connection)
        response.begin()
        assert read(response).data() == {"Y": [2, 3]}


@pytest.mark.parametrize(
    ("coding", "body"),
    [
        ("gzip", gzip.compress(BODY)),
        ("GZIP", gzip.compress(BODY[:9]) + gzip.compress(BODY[9:])),
        ("deflate", zlib.compress(BODY)),
        ("deflate", zlib.compress(BODY, wbits=-15)),
        ("identity", BODY),
    ],
    ids=["gzip", "two members", "deflate", "bare deflate", "identity"],
)
def test_compressed_requests(web, coding, body):
    assert web.infer("add", body, {"Content-Encoding": coding}).data() == {"Y": [2, 3]}


@pytest.mark.parametrize(("coding", "library"), [("gzip", gzip), ("deflate", zlib)])
def test_large_bodies_are_compressed_both_ways(web, coding, library):
    data = np.arange(1 << 19, dtype="f")
    headers = {"Content-Encoding": coding, "Accept-Encoding": coding, JSON_SIZE: 0}
    reply = web.infer("add", library.compress(data.tobytes(), 1), headers)
    assert reply.headers["Content-Encoding"] == coding
    assert reply._replace(body=library.decompress(reply.body)).tail() == (data + 1).tobytes()


@pytest.mark.parametrize(
    ("accepted", "used"),
    [("br", None), ("gzip;q=0", None), ("gzip;q=0, deflate", "deflate"), ("gzip, deflate", None)],
)
def test_which_coding_a_small_answer_gets(web, accepted, used):
    assert web.infer("add", BODY, {"Accept-Encoding": accepted}).headers["Content-Encoding"] == used


@pytest.mark.parametrize(
    "name", [name for name, bad in BAD_REQUESTS.items() if is_sayable(bad.message)]
)
def test_refusals_are_those_of_grpc(web, name):
    bad = BAD_REQUESTS[name]
    status, text = web.send(bad.message).refusal()
    assert status == HTTP_STATUSES[bad.code.name]
    assert ("must hold integers >= 0" if name == "negative dimension" else bad.phrase) in text


@pytest.mark.parametrize("code", ERROR_CODES)
def test_a_models_error_gives_the_status(web, code):
    reply = web.send(returning(f"error('né', '{code}')"))
    assert reply.refusal() == (HTTP_STATUSES[ERROR_CODES[code]], "né")


@pytest.mark.parametrize(
    ("method", "path", "status", "phrase"),
    [
        ("GET", "/v3", 404, "no route has the path /v3"),
        ("GET", "/v2/models/add/versions/x", 404, "no route"),
        ("GET", "/v2/models/%ff%00/config", 404, "Request for unknown model"),
        ("GET", "/v2/models/..%2Fadd/config", 404, "Request for unknown model: '../add'"),
        ("GET", f"/v2/models/add/versions/{'9' * 5000}", 400, "version"),
        ("GET", "/v2/models/add/infer", 405, "takes POST, got GET"),
        ("GET", "/v2/repository/index", 405, "takes POST, got GET"),
        ("POST", "/v2/models/streamer/infer", 501, "call 'streamer' through generate_stream"),
        ("POST", "/v2/repository/models/add/load", 503, "load / unload is not allowed"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_calls_that_no_route_takes(web, method, path, status, phrase):
    found, text = web.call(method, path).refusal()
    assert found == status
    assert phrase in text


def test_paths_are_unescaped_and_queries_ignored(web):
    assert web.get("/v2/models/add%20one%20%C3%A9/versions/1/?a=b").json()["name"] == "add one é"


def test_head_is_get_without_the_body(web):
    reply = web.call("HEAD", "/v2")
    assert (reply.status, reply.body) == (200, b"")


def test_an_ensembles_config_says_that_it_streams(web, client):
    assert client.get_model_config("fan").config.model_transaction_policy.decoupled
    assert web.get("/v2/models/fan/config").json()["model_transaction_policy"]["decoupled"]


def test_a_connection_outlives_refusals(web):
    calls = [("/v3", BODY), ("/v2/models/add/infer", b"{"), ("/v2/models/add/infer", BODY)]
    with web.connect() as connection:
        connection.auto_open = False
        connection.connect()
        statuses = []
        for path, body in calls:
            connection.request("POST", path, body)
            statuses.append(read(connection.getresponse()).status)
    assert statuses == [404, 400, 200]


def raw_infer(version, connection, request_id=""):
    body = json.dumps({**ONE_TWO, "id": request_id})
    head = f"POST /v2/models/add/infer HTTP/{version}\r\nHost: h\r\nConnection: {connection}\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()


def next_answer(stream):
    status, headers = stream.readline(), http.client.parse_headers(stream)
    return status, headers, json.loads(stream.read(int(headers["Content-Length"])))


@pytest.mark.parametrize(
    ("version", "asked", "told"),
    [
        ("1.1", "keep-alive", None),
        ("1.1", "close", "close"),
        ("1.0", "keep-alive", "keep-alive"),
        ("1.0", "close", None),
    ],
)
def test_a_connection_stays_open_if_its_client_asks(web, version, asked, told):
    with web.socket() as connection, connection.makefile("rb") as stream:
        for _ in range(2 if asked == "keep-alive" else 1):
            connection.sendall(raw_infer(version, asked))
            status, headers, document = next_answer(stream)
            assert status == f"HTTP/{version} 200 OK\r\n".encode()
            assert headers["Connection"] == told
            assert {*headers} - {"Connection"} == {
                "Content-Type",
                "Content-Length",
                "Date",
                "Server",
            }
            assert parsedate_to_datetime(headers["Date"]) >= STARTED
            assert document["outputs"][0]["data"] == [2, 3]
        if asked == "close":
            assert stream.read() == b""


def test_pipelined_requests_are_answered_in_order(web):
    ids = [str(number) for number in range(50)]
    with web.socket() as connection, connection.makefile("rb") as stream:
        connection.sendall(b"".join(raw_infer("1.1", "keep-alive", each) for each in ids))
        assert [next_answer(stream)[2]["id"] for _ in ids] == ids


def test_disconnecting_cancels_running_work(server, web):
    name = unique("hold")
    with web.connect() as connection:
        connection.request("POST", "/v2/models/gate/infer", json.dumps({**ONE_TWO, "id": name}))
        wait_for_line(server, f"gate began {name}.")
    wait_for_line(server, f"gate saw {name} cancelled.")
    server.repository.touch("gate", name)


def test_disconnecting_drops_queued_work(server, web):
    def is_queued():
        page = Web(server.metrics_address).get("/metrics").body
        return b'nv_inference_pending_request_count{model="gate",version="1"} 1' in page

    held = Held(server, server.repository, "gate")
    with web.connect() as connection:
        connection.request("POST", "/v2/models/gate/infer", json.dumps({**ONE_TWO, "id": "left"}))
        eventually(is_queued)
        connection.sock.shutdown(socket.SHUT_WR)
        assert connection.sock.recv(1) == b""
    assert web.infer("add", BODY).status == 200  # the cancellation has gone out before this
    held.release()
    assert web.infer("gate", {**ONE_TWO, "id": "stayed"}).status == 200
    wait_for_line(server, "gate began stayed.")
    assert "gate began left." not in server.log


def test_stopping_finishes_accepted_requests_and_refuses_new_ones(repository, serve):
    repository.add("gate", GATE, GATE_CONFIG)
    server = serve()
    web = Web(server.http_address)
    with web.connect() as connection:
        connection.request("POST", "/v2/models/gate/infer", json.dumps({**ONE_TWO, "id": "hold"}))
        wait_for_line(server, "gate began hold.")
        server.process.terminate()
        eventually(lambda: web.get("/v2").status == 503)
        assert web.get("/v2/health/ready").status == 400
        assert web.infer("gate", BODY).refusal() == (503, "the server is shutting down")
        repository.touch("gate", "hold")
        assert read(connection.getresponse()).data()["Y"] == [2, 3]
    assert server.wait() == 0


def test_the_list_of_models_has_those_that_are_ready(repository, serve):
    repository.add("plain")
    repository.add("broken", "raise ValueError")
    repository.add("unwell", "class TritonPythonModel:\n    execute = is_ready = lambda *_: False")
    web = Web(serve("--exit-on-error=false").http_address)
    assert web.get("/v2/models").json() == {"models": ["plain"]}
