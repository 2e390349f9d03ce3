"""Each row under "Answers that differ" on the compatibility page, shown on both servers."""

import grpc
import numpy as np
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub

from tests.contract.bad_requests import BAD_REQUESTS
from tests.contract.models import A_AND_B, X, returning, running
from tests.differential import page
from tests.differential.peer import Failed
from tests.support.clients import floats
from tests.support.server import PATIENCE
from tests.support.wire import request

INVALID = "INVALID_ARGUMENT"


def status(answer):
    return answer.code if isinstance(answer, Failed) else "OK"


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
        lambda peer: peer.report(request("completed", {"X": floats([1])}), "Y")["ran_hook"],
        True,
        False,
    ),
    "An ensemble with no version folder": (status_of(request("folderless", X)), "OK", "NOT_FOUND"),
    "Outputs asked of an ensemble member": (
        lambda peer: peer.report(request("diamond", X, ["SEEN"]))["outputs"],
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
}


def test_the_page_lists_exactly_these():
    assert sorted(page.first_cells("Answers that differ")) == sorted(DIFFERENCES)


@pytest.mark.external
@pytest.mark.parametrize("name", DIFFERENCES)
def test_it_still_differs(peers, name):
    ask, ours, theirs = DIFFERENCES[name]
    assert ours != theirs
    assert list(map(ask, peers)) == [ours, theirs]
