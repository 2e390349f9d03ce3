"""A bad request is told what was expected and what came, and harms no other."""

import grpc
import pytest
from grpc import StatusCode
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.server.transports.grpc import bad_requests
from tests.server.transports.grpc.bad_requests import BAD_REQUESTS, BadRequest
from tests.server.transports.grpc.models import A_AND_B, DATATYPES, running
from tests.support import wire
from tests.support.clients import floats
from tests.support.server import PATIENCE

build = bad_requests.build

GOOD = wire.request("reporter", A_AND_B, ["SUM"])
ANSWER = {"SUM": [11, 22]}


def with_extra_contents():
    message = wire.request("reporter", A_AND_B)
    message.raw_input_contents.append(b"")
    return message


def with_output_parameter(key, value):
    return wire.request("reporter", A_AND_B, [{"name": "SUM", "parameters": {key: value}}])


# Triton accepts these, or words them otherwise.
CASES = BAD_REQUESTS | {
    "optional input in place of a required one": BadRequest(
        wire.request("reporter", {"A": floats(1, 2), "C": floats(1, 2)}),
        "missing required input(s) ['B']",
    ),
    "more raw contents than inputs": BadRequest(with_extra_contents(), "2 inputs, got 3"),
    "typed value out of range": BadRequest(
        wire.request("echo", {"INT8": ("INT8", [1, 1], {"int_contents": [300]})}),
        "is INT8, got 300",
    ),
    "two negative dimensions": BadRequest(
        wire.request("echo", {"FP32": ("FP32", [-1, -2], bytes(8))}), "cannot be negative"
    ),
    "empty but too large for numpy": BadRequest(
        wire.request("echo", {"FP64": ("FP64", [0, 2**62], b"")}), "too many elements"
    ),
    "far more strings than bytes": BadRequest(
        wire.request("echo", {"BYTES": ("BYTES", [1, 2**40], bytes(4))}), "got only 4 bytes"
    ),
    "negative timeout": BadRequest(
        wire.request("reporter", A_AND_B, parameters={"timeout": -1}), ">= 0, got -1"
    ),
    "classification": BadRequest(
        with_output_parameter("classification", {"int64_param": -1}),
        "invalid value for 'classification' of output 'SUM'",
    ),
    "shared memory": BadRequest(
        with_output_parameter("shared_memory_region", {"string_param": "r"}),
        "'shared_memory_byte_size' must be an integer >= 0",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_unary(grpc_stub, name):
    message, phrase, expected = CASES[name]
    for _ in range(2):  # the server remembers how it read a request
        code, details = wire.failure(grpc_stub.ModelInfer, message)
        assert code is expected
        assert phrase in details


@pytest.mark.parametrize("name", CASES)
def test_streamed(grpc_stub, name):
    message, phrase, _ = CASES[name]
    before, refusal, after = grpc_stub.ModelStreamInfer(iter([GOOD, message, GOOD]), PATIENCE)
    assert phrase in refusal.error_message
    assert refusal.infer_response.id == message.id
    assert wire.values(before.infer_response) == wire.values(after.infer_response) == ANSWER


def test_a_decoupled_model_refuses_a_unary_call(grpc_stub):
    code, details = wire.failure(grpc_stub.ModelInfer, running("send(None, FINAL)"))
    assert code is StatusCode.UNIMPLEMENTED
    assert "doesn't support models with decoupled transaction policy" in details


def test_bytes_that_are_no_message_do_not_end_a_stream(grpc_channel):
    call = grpc_channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
    first, second = call(iter([b"\xff\xff\xff", GOOD.SerializeToString()]), PATIENCE)
    assert b"is not a ModelInferRequest" in first
    assert floats(11, 22).tobytes() in second


SIZES = st.integers(-2, 3) | st.sampled_from([2**31, 2**59, 2**63 - 1, -(2**63)])
CONTENTS = st.sampled_from(
    [None, {"int_contents": [1]}, {"bytes_contents": [b"a"]}, {"fp32_contents": [1, 2]}]
)
TENSORS = st.sampled_from(DATATYPES).flatmap(
    lambda name: st.tuples(
        st.just(name),
        st.tuples(
            st.just(name),
            st.lists(SIZES, min_size=2, max_size=2),
            st.binary(max_size=8) | CONTENTS,
        ),
    )
)


@settings(max_examples=300)
@given(st.lists(TENSORS, min_size=1, max_size=2))
def test_whatever_the_tensors_the_server_answers_or_blames_the_request(grpc_stub, inputs):
    try:
        response = grpc_stub.ModelInfer(wire.request("echo", inputs), PATIENCE)
    except grpc.RpcError as error:
        code = error.code()
    else:
        code = None
        assert [list(tensor.shape) for tensor in response.outputs] == [t[1] for _, t in inputs]
    assert code in (None, StatusCode.INVALID_ARGUMENT)
