"""A malformed request gets a client error that names the cause, and costs no memory."""

import gzip
import http.client
import json
import re
import zlib
from pathlib import Path

import grpc
import pytest
from google.protobuf.wrappers_pb2 import BytesValue

from inferlane_protocol import inference_pb2 as pb
from inferlane_protocol.inference_pb2_grpc import GRPCInferenceServiceStub
from tests.server.transports.grpc.models import add_echo, add_reporter
from tests.server.transports.http.joined import JoinedWeb
from tests.support import wire
from tests.support.server import PATIENCE
from tests.support.web import JSON_SIZE, Web, read, tensor

FLAGS = ("--allow-client-shm", "--model-control-mode=explicit", "--load-model=*")
GOOD = {"inputs": [tensor("FP32", "FP32", [1, 1], [1])]}


def build(repository):
    add_echo(repository)
    add_reporter(repository, config="response_cache { enable: true }\n")


@pytest.fixture(scope="module")
def web(server):
    return Web(server.http_address)


@pytest.fixture(scope="module")
def channel(server):
    with grpc.insecure_channel(server.address) as channel:
        yield channel


def peak_bytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) << 10


@pytest.fixture(autouse=True)
def _unharmed(server, web):
    before = peak_bytes(server)
    yield
    assert peak_bytes(server) - before < 100 << 20
    assert web.infer("echo", GOOD).data() == {"OUT_FP32": [1]}
    assert "Traceback" not in server.log


def assert_refused(reply, phrase, status=400):
    assert reply.headers["Content-Type"] == "application/json"
    found, text = reply.refusal()
    assert phrase in text
    assert found == status


def one(datatype, shape, data):
    return wire.request("echo", {datatype: (datatype, shape, data)})


TENSORS = {
    "product wraps to 0": (one("FP32", [1 << 32, 1 << 32], b""), "too many elements"),
    "size wraps to 0": (one("FP32", [1 << 62, 1], b""), "too many elements"),
    "empty but vast": (one("FP32", [0, (1 << 63) - 1], b""), "too many elements"),
    "negatives multiply to 1": (one("FP32", [-1, -1], bytes(4)), "shape"),
    "many dimensions": (one("FP32", [1 << 62] * 50_000, b""), "shape"),
    "claims 4 TB": (one("FP32", [1 << 20, 1 << 20], bytes(4)), "Expected 4398046511104, got 4"),
    "part of an element": (one("FP32", [1, 1], bytes(3)), "Expected 4, got 3"),
    "claims many strings": (one("BYTES", [1 << 20, 1 << 20], bytes(4)), "got only 4 bytes"),
    "claims a long string": (one("BYTES", [1, 1], b"\xff" * 5), "claims 4294967295 bytes"),
    "long string among many": (
        one("BYTES", [1, 20_000], bytes(4 * 19_999) + b"\xff" * 4),
        "claims 4294967295 bytes",
    ),
    "length cut short": (one("BYTES", [1, 2], bytes(6)), "ends inside the length"),
    "bytes after the strings": (one("BYTES", [1, 1], bytes(5)), "1 more bytes"),
    "countless inputs": (
        wire.request("echo", [("INT8", ("INT8", [1, 1], b"a"))] * 16_385),
        "at most 16384 inputs",
    ),
    "countless outputs": (wire.request("echo", {}, ["OUT_INT8"] * 16_385), "at most 16384 outputs"),
    "countless parameters": (
        wire.request("echo", parameters={str(n): n for n in range(16_385)}),
        "at most 16384 parameters",
    ),
    "duplicates": (
        wire.request("echo", [("INT8", ("INT8", [1, 1], b"a"))] * 10_000),
        "input 'INT8' already exists",
    ),
}


@pytest.mark.parametrize("name", TENSORS)
def test_tensors_on_both_transports(web, channel, name):
    message, phrase = TENSORS[name]
    assert_refused(web.send(message), phrase)
    stub = GRPCInferenceServiceStub(channel)
    code, text = wire.failure(stub.ModelInfer, message)
    assert code == grpc.StatusCode.INVALID_ARGUMENT
    assert phrase in text
    (answer,) = stub.ModelStreamInfer(iter([message]))
    assert phrase in answer.error_message


@pytest.mark.parametrize("method", ["ModelInfer", "ModelMetadata"])
@pytest.mark.parametrize(
    "data",
    [b"\x0a\xff\xff\xff\xff\x07a", b"\x7b" * 100_000, b"\x0a\x01\xff"],
    ids=["claims 2 GB", "deep nesting", "not UTF-8"],
)
def test_bytes_that_are_not_a_grpc_message(channel, method, data):
    code, text = wire.failure(
        channel.unary_unary(f"/inference.GRPCInferenceService/{method}"), data
    )
    assert code == grpc.StatusCode.INVALID_ARGUMENT
    assert f"the message is not a {method}Request" in text


V2 = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]
LARGE_METHODS = ("ModelInfer", "ModelStreamInfer", "RepositoryModelLoad")
SMALL_METHODS = [
    *(f"{V2.full_name}/{name}" for name in V2.methods_by_name if name not in LARGE_METHODS),
    *(f"grpc.health.v1.Health/{name}" for name in ("Check", "Watch")),
    *(f"grpc.reflection.{v}.ServerReflection/ServerReflectionInfo" for v in ("v1", "v1alpha")),
]


def first_answer(channel, method, data, compression=None):
    call = channel.stream_stream(f"/{method}")(iter([data]), PATIENCE, compression=compression)
    try:
        next(call, None)
    except grpc.RpcError as error:
        return error.code(), error.details()
    call.cancel()
    return grpc.StatusCode.OK, ""


def padding(size):
    """A field that no request has, so a valid message for every method."""
    return BytesValue(value=bytes(size)).SerializeToString().replace(b"\x0a", b"\x7a", 1)


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_a_compressed_message_is_bounded_on_every_small_method(channel, compression):
    for method in SMALL_METHODS:
        plain = first_answer(channel, method, padding(1 << 20))
        assert plain[0] is not grpc.StatusCode.RESOURCE_EXHAUSTED
        assert first_answer(channel, method, padding(10_000), compression) == plain
        code, text = first_answer(channel, method, padding(1 << 20), compression)
        assert code is grpc.StatusCode.RESOURCE_EXHAUSTED
        assert "decompressed message has more than the 1048576 bytes" in text


@pytest.mark.parametrize("name", LARGE_METHODS)
@pytest.mark.parametrize(
    ("size", "is_refused"),
    [(2 << 20, False), pytest.param(256 << 20, True, marks=pytest.mark.slow)],
)
def test_and_on_those_that_carry_tensors_or_files(channel, name, size, is_refused):
    method = f"{V2.full_name}/{name}"
    code, text = first_answer(channel, method, padding(size), grpc.Compression.Gzip)
    if is_refused:
        assert code is grpc.StatusCode.RESOURCE_EXHAUSTED
        assert "268435456 bytes" in text
        assert "--grpc-max-input-size" in text
    else:
        assert (code, text) == first_answer(channel, method, b"")


@pytest.mark.parametrize("data", [b"\x0a\xff", gzip.compress(b"")[:-1]], ids=["plain", "gzip"])
def test_a_corrupt_message_is_a_client_error_on_every_small_method(channel, data):
    for method in SMALL_METHODS:
        assert first_answer(channel, method, data)[0] is grpc.StatusCode.INVALID_ARGUMENT


def with_data(datatype, text, shape="[1, 1]"):
    entry = f'"name": "{datatype}", "datatype": "{datatype}", "shape": {shape}, "data": {text}'
    return f'{{"inputs": [{{{entry}}}]}}'.encode()


def with_input(**members):
    return {"inputs": [GOOD["inputs"][0] | members]}


DOCUMENTS = {
    "empty": (b"", "it is empty"),
    "cut short": (b'{"inputs": [', "line 1 column 13"),
    "two documents": (b"{}{}", "Extra data"),
    "not UTF-8": (b'{"id": "\xff"}', "can't decode byte 0xff"),
    "an array": ([], "must be an object, got an array"),
    "no inputs": ({}, "has no 'inputs'"),
    "a repeated key": (b'{"inputs": [], "id": "a", "id": "b"}', "'id' appears twice"),
    "input is a string": ({"inputs": ["X"]}, "each of 'inputs' must be an object"),
    "name is a number": (with_input(name=1), "'name' of an input must be a string, got 1"),
    "no data": (with_input(data=None), "must set only one of 'data'"),
    "data twice": (with_input(parameters={"binary_data_size": 0}), "must set only one of 'data'"),
    "fraction in a shape": (with_input(shape=[1, 1.5]), "must hold integers >= 0, got 1.5"),
    "shape past 64 bits": (with_input(shape=[1, 1 << 64]), "got 18446744073709551616"),
    "claims 4 TB": (with_input(shape=[1 << 20, 1 << 20]), "expected 1099511627776 elements, got 1"),
    "too many strings": (with_data("BYTES", '["a", "b"]'), "expected 1 string elements"),
    "300 in INT8": (with_data("INT8", "[300]"), "300 is outside the range of INT8"),
    "-1 in UINT64": (with_data("UINT64", "[-1]"), "-1 is outside the range of UINT64"),
    "2**63 in INT64": (with_data("INT64", [1 << 63]), "is outside the range of INT64"),
    "1e39 in FP32": (with_data("FP32", "[1e39]"), "1e+39 is outside the range of FP32"),
    "1e999 in FP64": (with_data("FP64", "[1e999]"), "is outside the range of FP64"),
    "long integer in FP64": (with_data("FP64", [10**400]), "is outside the range of FP64"),
    "endless integer": (with_data("INT8", f"[{'9' * 100_000}]"), "4300 digits"),
    "fraction in INT32": (with_data("INT32", "[1.5]"), "expected integers, got 1.5"),
    "NaN in INT32": (with_data("INT32", "[NaN]"), "expected integers, got NaN"),
    "number in BOOL": (with_data("BOOL", "[1]"), "expected true or false, got 1"),
    "number in BYTES": (with_data("BYTES", "[1]"), "expected strings, got 1"),
    "lone surrogate": (with_data("BYTES", r'["\ud800"]'), "lone surrogate"),
    "FP16 as JSON": (with_data("FP16", "[1]"), "receiving FP16 data via JSON is not supported"),
    "nested data": (with_data("INT8", "[" * 100 + "]" * 100), "nested more than 64 deep"),
    "one deep element": (
        with_data("INT8", "[" + "0," * 400_000 + "[" * 64 + "]" * 65),
        "nested more than 64 deep",
    ),
    "nested arrays": (b"[" * 1_000_000, "nested too deeply"),
    "nested objects": (b'{"a":' * 100_000, "nested too deeply"),
    "countless arrays": (b"[" + b"[]," * 9_000_000 + b"0]", "more than 8388608 arrays and objects"),
    "parameter past 64 bits": ({**GOOD, "parameters": {"p": 1 << 64}}, "'p' has invalid type"),
    "parameter past FP64": (b'{"inputs": [], "parameters": {"p": 1e999}}', "'p' is outside"),
    "timeout past 64 bits": ({**GOOD, "parameters": {"timeout": 1 << 64}}, "value for 'timeout'"),
}


@pytest.mark.parametrize("name", DOCUMENTS)
def test_json(web, name):
    body, phrase = DOCUMENTS[name]
    assert_refused(web.infer("echo", body), phrase)


def test_a_key_may_repeat_with_the_same_value(web):
    assert web.infer("echo", b'{"inputs": [], "id": "a", "id": "a"}').json()["id"] == "a"


@pytest.mark.parametrize(
    ("size", "phrase"),
    [
        (1 << 60, "but only 4 more follow the JSON"),
        (3, "accounts for the last 1 bytes"),
        (-4, "cannot be negative"),
        ("4", "must be an integer"),
    ],
)
def test_binary_sizes_that_disagree(web, size, phrase):
    document = {"inputs": [tensor("FP32", "FP32", [1, 1], binary_data_size=size)]}
    assert_refused(web.infer_binary("echo", document, bytes(4)), phrase)


@pytest.mark.parametrize("size", ["-1", "x", "", "1.0", "1000", "9" * 5000], ids=lambda s: s[:5])
def test_a_wrong_json_length(web, size):
    assert_refused(web.infer("echo", GOOD, {JSON_SIZE: size}), "inference header size should be")


@pytest.mark.parametrize(
    ("coding", "body", "phrase", "status"),
    [
        ("br", b"{}", "unsupported Content-Encoding 'br'", 415),
        ("gzip", b"{}", "not valid gzip", 400),
        ("gzip", gzip.compress(b"{}")[:-3], "cut short", 400),
        ("deflate", zlib.compress(b"{}")[:-1] + b"\0", "not valid deflate", 400),
        ("gzip", gzip.compress(bytes(1 << 22)) * 1024, "the decompressed body has more than", 413),
    ],
    ids=["unknown", "plain", "cut short", "wrong sum", "inflates to 4 GiB"],
)
def test_compressed_bodies(web, coding, body, phrase, status):
    assert_refused(web.infer("echo", body, {"Content-Encoding": coding}), phrase, status)


def exchange(web, rest):
    with web.socket() as connection:
        connection.sendall(b"POST /v2/models/echo/infer HTTP/1.1\r\nHost: h\r\n" + rest)
        response = http.client.HTTPResponse(connection)
        response.begin()
        return read(response)


def test_a_claimed_length_is_refused_before_the_body(web):
    assert_refused(exchange(web, b"Content-Length: 9999999999\r\n\r\n"), "2147483647 bytes", 413)


@pytest.mark.parametrize(
    "rest",
    [
        b"Content-Length: -1\r\n\r\n",
        b"Transfer-Encoding: chunked\r\n\r\nxyz\r\n",
        b"Long: " + b"a" * 70_000 + b"\r\n\r\n",
    ],
    ids=["length", "chunk", "header"],
)
def test_what_is_not_http(web, rest):
    assert exchange(web, rest).status == 400


def test_the_operators_limits(repository, serve):
    add_echo(repository)
    server = serve("--http-max-input-size=1000", "--stream-stall-timeout-secs=0.5")
    web = JoinedWeb(server.http_address)
    fitting = json.dumps(GOOD).encode().ljust(1000)
    assert web.infer("echo", fitting).status == 200
    phrase = "more than the 1000 bytes that --http-max-input-size allows"
    assert_refused(web.infer("echo", fitting + b" "), phrase, 413)
    assert_refused(web.infer("echo", iter([fitting, b" "])), phrase, 413)
    # The limit also holds for a body that has not all arrived.
    assert_refused(exchange(web, b"Content-Length: 1001\r\n\r\n"), phrase, 413)
    unfinished = b"Transfer-Encoding: chunked\r\n\r\n3e8\r\n%b\r\n1\r\n \r\n" % fitting
    assert_refused(exchange(web, unfinished), phrase, 413)
    packed = gzip.compress(fitting + b" ")
    assert_refused(web.infer("echo", packed, {"Content-Encoding": "gzip"}), phrase, 413)
    assert_refused(exchange(web, b"Content-Length: 9\r\n\r\n{"), "stopped after 1 bytes", 408)

    # aiohttp does not tell a handler that is already reading of a bad chunk, so it is a stall too.
    head = b"POST /v2/models/echo/infer HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n"
    with web.socket() as connection:
        connection.sendall(head + b"Expect: 100-continue\r\n\r\n")
        go_on = b"HTTP/1.1 100 Continue\r\n\r\n"
        assert connection.recv(len(go_on)) == go_on  # no more, since the 408 may already follow
        connection.sendall(b"1\r\n{\r\nxyz\r\n")
        assert connection.recv(100).split()[1] in (b"400", b"408")


PAIRS = [tensor(name, "FP32", [2], [1, 2]) for name in "AB"]
PLACE = {"shared_memory_region": "r", "shared_memory_byte_size": 8, "shared_memory_offset": 0}
VALID = [
    (
        "/v2/models/reporter/infer",
        {
            "id": "a",
            "inputs": PAIRS,
            "outputs": [{"name": "SUM", "parameters": {"classification": 1, "binary_data": True}}],
            "parameters": {"k": 1, "priority": 1, "sequence_id": 1, "binary_data_output": True},
        },
    ),
    ("/v2/models/reporter/infer", {"inputs": [PAIRS[0], tensor("B", "FP32", [2], **PLACE)]}),
    ("/v2/models/reporter/generate", {"id": "a", "A": [1, 2], "B": [1, 2], "parameters": {"k": 1}}),
    ("/v2/systemsharedmemory/region/r/register", {"key": "absent", "offset": 0, "byte_size": 8}),
    ("/v2/repository/models/nobody/load", {"parameters": {"config": "{}", "file:1/a": "YQ=="}}),
    ("/v2/repository/models/nobody/unload", {"parameters": {"unload_dependents": False}}),
    ("/v2/repository/index", {"ready": True}),
    ("/v2/logging", {"log_format": "default", "log_info": True, "log_verbose_level": 0}),
]
STRAYS = [None, True, -1, 1 << 63, 1 << 70, 0.5, float("nan"), "", "\0\ud800", [], [[{}]], {}]


def mutants(value):
    """The value with each of its parts in turn replaced, and each key."""
    yield from STRAYS
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from ([*value[:index], new, *value[index + 1 :]] for new in mutants(item))
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from ({**value, key: new} for new in mutants(item))
            yield {"\0\ud800" if other == key else other: each for other, each in value.items()}


@pytest.mark.parametrize(("path", "document"), VALID, ids=[path for path, _ in VALID])
def test_no_stray_value_is_a_server_error(web, path, document):
    for mutant in mutants(document):
        reply = web.post(path, json.dumps(mutant).encode())
        assert reply.status < 500, (mutant, reply.body)


# Python can parse a little more depth than it can show, compare or copy.
DEEP = ["[" * n + "]" * n for n in (600, *range(968, 992, 3))] + ['{"a":' * 975 + "0" + "}" * 975]


@pytest.mark.parametrize("size", [0, pytest.param(1 << 20, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("path", "document"), VALID, ids=[path for path, _ in VALID])
def test_no_deep_value_is_a_server_error(web, path, document, size):
    texts = (json.dumps(mutant) for mutant in mutants(document))
    for text in (text for text in texts if "[[{}]]" in text):
        for deep in DEEP:
            reply = web.post(path, text.replace("[[{}]]", deep).encode() + b" " * size)
            least = 400 if deep[0] == "[" else 200  # an object may just have unknown members
            assert least <= reply.status < 500, (text, reply.body)


@pytest.mark.parametrize("config", [r'{"\ud800": 1}', '{"input": [{"data_type": Infinity}]}'])
def test_odd_json_in_a_loads_config(web, config):
    reply = web.post("/v2/repository/models/echo/load", {"parameters": {"config": config}})
    assert_refused(reply, "'config' is not a config in JSON")


def test_a_control_body_has_few_parts(web):
    assert_refused(web.post("/v2/repository/index", {"a": [0] * 200_000}), "more than 131072")
