"""Each row under "Answers that differ" on the compatibility page, shown on both servers."""

import mmap

import grpc
import numpy as np
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub

from tests.differential import page
from tests.differential.models import COUNTING, classes, evaluating, place, shared
from tests.differential.peer import reported, status
from tests.server.transports.grpc.bad_requests import BAD_REQUESTS
from tests.server.transports.grpc.models import A_AND_B, EMPTY_FINAL, X, returning, running
from tests.support.clients import floats
from tests.support.server import PATIENCE, eventually
from tests.support.transports import shared_memory
from tests.support.web import tensor
from tests.support.wire import request

INVALID = "INVALID_ARGUMENT"


def status_of(message):
    return lambda peer: status(peer.infer(message))


def error_has(text, message):
    return lambda peer: text in peer.infer(message).text


def status_of_stream(start):
    def ask(peer):
        try:
            next(start(peer.channel))
        except grpc.RpcError as error:
            return error.code().name
        return "OK"

    return ask


def with_parameter(key, value):
    return request("reporter", A_AND_B, parameters={key: value})


def with_extra_contents():
    message = request("reporter", A_AND_B)
    message.raw_input_contents.append(b"")
    return message


CALLEE_CODE = """
script = "result = [error('no', 'NOT_FOUND')]"
call = pb_utils.InferenceRequest(
    model_name="puppet", inputs=request.inputs(), requested_output_names=[],
    parameters={"script": script},
)
result = [pb_utils.InferenceResponse(error=call.exec().error())]
"""
SENT_THEN_FINAL = running("send(reply(Y=X)); send(None, FINAL)", "puppet")

ERROR_THEN_MORE = """
call = pb_utils.InferenceRequest(
    model_name="streamer", inputs=request.inputs(), requested_output_names=[],
    parameters={"script": "send(reply(Y=X)); send(error('no')); send(reply(Y=X), FINAL)"},
)
[response.has_error() for response in call.exec(decoupled=True)]
"""
ALL_BINARY = {"outputs": [{"name": "OUT_INT8"}], "parameters": {"binary_data_output": True}}
ONE_STRING = {"inputs": [tensor("BYTES", "BYTES", [1, 1], binary_data_size=5)]}


def value_of(code):
    return lambda peer: reported(peer.infer(evaluating(code)), "Y")


def one_int8(value):
    return {"inputs": [tensor("INT8", "INT8", [1, 1], [value])]}


def posting(body, headers=None):
    return lambda peer: peer.web.infer("echo", body, headers).status


def generating(peer, route, script, **more):
    return peer.web.post(f"/v2/models/streamer/{route}", {"X": 1, "script": script, **more}).status


def read_at_an_offset(peer):
    """One more than the number of the page that is read."""
    with shared_memory(3 * mmap.PAGESIZE) as memory:
        memory.buf[:] = np.repeat(floats(0, 1, 2), mmap.PAGESIZE // 4).tobytes()
        peer.register(
            "r", "grpc", key=memory.name, offset=mmap.PAGESIZE, byte_size=2 * mmap.PAGESIZE
        )
        answer = peer.infer(shared(place(8), {}))
        peer.call("SystemSharedMemoryUnregister")
    return np.frombuffer(answer["contents"][0], "f")[0]


def queue_time_of_an_ensemble(peer):
    def counted():
        stats = peer.http("/v2/models/classifier/stats")["model_stats"][0]["inference_stats"]
        return stats["queue"]["count"] and stats

    peer.infer(request("classifier", {"X": floats([1])}))
    return eventually(counted)["queue"]["ns"] > 0


# The row's first cell: (a question, inferlane's answer, Triton's answer).
DIFFERENCES = {
    "Server name": (lambda peer: peer.call("ServerMetadata")["name"], "inferlane", "triton"),
    "Error text": (error_has("did you mean", request("reportr")), True, False),
    "An exception in `execute`": (error_has("model.py", returning("1 / 0")), False, True),
    "An optional input in place of a required one": (
        status_of(request("reporter", {"A": floats(1, 2), "C": floats(1, 2)})),
        INVALID,
        "INTERNAL",
    ),
    "More `raw_input_contents` than inputs": (status_of(with_extra_contents()), INVALID, "OK"),
    "A typed value out of range, such as 300 for INT8": (
        status_of(request("echo", {"INT8": ("INT8", [1, 1], {"int_contents": [300]})})),
        INVALID,
        "OK",
    ),
    "A negative `timeout` or `sequence_id`": (
        status_of(with_parameter("timeout", -1)),
        INVALID,
        "OK",
    ),
    "A version such as `2x` or `+2`": (
        status_of(request("versioned", X, model_version="2x")),
        INVALID,
        "OK",
    ),
    "An empty tensor with no contents of either kind": (
        status_of(request("echo", {"FP32": ("FP32", [0, 3], None)})),
        "OK",
        INVALID,
    ),
    "No inputs for a batching model whose inputs are all optional": (
        status_of(request("completed")),
        "OK",
        INVALID,
    ),
    "A `uint64_param` parameter": (
        status_of(with_parameter("n", {"uint64_param": 1})),
        "OK",
        INVALID,
    ),
    "Malformed BYTES data on a stream": (
        lambda peer: [
            bool(peer.stream(BAD_REQUESTS[name].message)[0]["parameters"])
            for name in ("too few of many strings", "string cut short")
        ],
        [True, False],
        [False, True],
    ),
    "The same output twice in a response": (
        status_of(returning("pb_utils.InferenceResponse([pb_utils.Tensor('Y', X)] * 2)")),
        "INTERNAL",
        "OK",
    ),
    "An output of the wrong size for its `reshape`": (
        status_of(returning("reply(Y=X[:, 0])", "reshaped", {"X": np.zeros((1, 4), "f")})),
        "INTERNAL",
        "OK",
    ),
    "A non-decoupled model sends its response, then FINAL": (
        lambda peer: peer.stream(SENT_THEN_FINAL)[0]["parameters"]["triton_final_response"],
        True,
        False,
    ),
    "The code of a BLS callee's error": (
        status_of(running(CALLEE_CODE, "caller")),
        "NOT_FOUND",
        "INTERNAL",
    ),
    "`InferenceResponse(parameters=...)`": (
        status_of(returning("pb_utils.InferenceResponse(parameters={'a': 1})")),
        "OK",
        "INTERNAL",
    ),
    "`Tensor.triton_dtype()`": (
        status_of(returning("request.inputs()[0].triton_dtype() and reply()")),
        "OK",
        "INTERNAL",
    ),
    "`auto_complete_config`": (
        lambda peer: reported(peer.infer(request("completed", {"X": floats([1])})), "Y")[
            "ran_hook"
        ],
        True,
        False,
    ),
    "An ensemble with no version folder": (status_of(request("folderless", X)), "OK", "NOT_FOUND"),
    "Outputs asked of an ensemble member": (
        lambda peer: reported(peer.infer(request("diamond", X, ["SEEN"])))["outputs"],
        ["SEEN"],
        ["SEEN", "SUM"],
    ),
    "Health `Check`": (
        lambda peer: HealthStub(peer.channel).Check(HealthCheckRequest(service="echo")).status,
        1,  # SERVING
        2,  # NOT_SERVING, as the server is, since one model failed to load
    ),
    "Health `Watch`": (
        status_of_stream(lambda channel: HealthStub(channel).Watch(HealthCheckRequest(), PATIENCE)),
        "OK",
        "UNIMPLEMENTED",
    ),
    "Reflection": (
        status_of_stream(
            lambda channel: ServerReflectionStub(channel).ServerReflectionInfo(
                iter([ServerReflectionRequest(list_services="")]), PATIENCE
            )
        ),
        "OK",
        "UNIMPLEMENTED",
    ),
    "`np.bytes_` elements of an object array": (
        lambda peer: peer.infer(returning("reply(Y=np.array([np.bytes_(b'a'), 1], object)[:1])"))[
            "contents"
        ][0][4:],
        b"a",
        b"b'a'",
    ),
    "`str(error.code())`": (
        value_of("str(pb_utils.TritonError('no').code())"),
        "'1'",
        "'__ErrorCode.INTERNAL'",
    ),
    "A BLS iterator gets an error that is not final": (
        value_of(ERROR_THEN_MORE),
        "[False, True, False]",
        "[False, False]",
    ),
    "Classes of an FP16 output": (
        status_of(request("echo", {"FP16": np.float16([[1]])}, [classes("OUT_FP16", 1)])),
        "OK",
        INVALID,
    ),
    "An unknown log setting": (
        lambda peer: status(peer.http("/v2/logging", {"log_colour": True})),
        400,
        "OK",
    ),
    "`response_cache` without `--cache-config`": (
        lambda peer: len({peer.infer(running(COUNTING, "cached"))["contents"][0] for _ in "ab"}),
        1,
        2,
    ),
    "A shared memory region registered with an offset": (read_at_an_offset, 2, 3),
    "A shared memory key that does not open, or a region or output that does not fit": (
        lambda peer: status(
            peer.register("absent", "grpc", key="inferlane-test-absent", byte_size=8)
        ),
        INVALID,
        "INTERNAL",
    ),
    "Trace settings": (lambda peer: status(peer.call("TraceSetting")), "UNIMPLEMENTED", "OK"),
    "An ensemble's queue time": (queue_time_of_an_ensemble, False, True),
    "`GET /`": (lambda peer: peer.web.get("/").status, 200, 404),
    "`GET /v2/models`": (lambda peer: peer.web.get("/v2/models").status, 200, 404),
    "A request from another site's page that would change the server": (
        lambda peer: (
            peer.web.post(
                "/v2/logging", {"log_info": True}, {"Origin": "https://other.example"}
            ).status
        ),
        403,
        200,
    ),
    "A mistake in a request's JSON": (posting(b"{"), 400, 500),
    "A JSON number out of range, such as 300 for INT8": (posting(one_int8(300)), 400, 200),
    "A JSON key that appears twice with different values": (
        posting(b'{"inputs": [], "id": "a", "id": "b"}'),
        400,
        200,
    ),
    "JSON in UTF-16": (posting('{"inputs": []}'.encode("utf-16")), 200, 500),
    "`null` for an optional member": (posting({"inputs": [], "id": None}), 200, 500),
    "An unknown `Content-Encoding`": (posting(one_int8(1), {"Content-Encoding": "br"}), 415, 501),
    "`Accept-Encoding` lists both gzip and deflate": (
        lambda peer: (
            "Content-Encoding"
            in peer.web.infer("echo", one_int8(1), {"Accept-Encoding": "gzip, deflate"}).headers
        ),
        False,
        True,
    ),
    "`binary_data_output`, and a named output without `binary_data`": (
        lambda peer: peer.web.infer("echo", one_int8(1) | ALL_BINARY).tail(),
        b"\1",
        b"",
    ),
    "A BYTES output that is not UTF-8, asked for as JSON": (
        lambda peer: peer.web.infer_binary("echo", ONE_STRING, b"\1\0\0\0\xff").status,
        400,
        200,
    ),
    "`triton_enable_empty_final_response` over HTTP": (
        posting({"inputs": [], "parameters": EMPTY_FINAL}),
        200,
        400,
    ),
    "An ensemble's config as JSON": (
        lambda peer: (
            "max_inflight_requests" in peer.http("/v2/models/chain/config")["ensemble_scheduling"]
        ),
        True,
        False,
    ),
    "A model's error in `generate`, or as the first event of `generate_stream`": (
        lambda peer: [
            generating(peer, route, "send(error('no', 'UNAVAILABLE'), FINAL)")
            for route in ("generate", "generate_stream")
        ],
        [503, 503],
        [400, 400],
    ),
    "`timeout`, `priority` and `sequence_*` inside the `parameters` of a `generate` body": (
        lambda peer: generating(
            peer, "generate", "send(reply(Y=X), FINAL)", parameters={"timeout": "soon"}
        ),
        400,
        200,
    ),
    "Two responses for `generate`": (
        lambda peer: generating(peer, "generate", "send(reply(Y=X)); send(reply(Y=X), FINAL)"),
        400,
        200,
    ),
}


def test_the_page_lists_exactly_these():
    assert sorted(page.first_cells("Answers that differ")) == sorted(DIFFERENCES)


@pytest.mark.external
@pytest.mark.parametrize("name", DIFFERENCES)
def test_it_still_differs(peers, name):
    ask, ours, theirs = DIFFERENCES[name]
    assert ours != theirs
    assert list(map(ask, peers)) == [ours, theirs]
