"""An output that contradicts the config: sent with one warning, or refused by --strict-outputs."""

import grpc
import numpy as np
import pytest
from grpc import StatusCode

from inferlane_protocol.inference_pb2_grpc import GRPCInferenceServiceStub
from tests.server.transports.grpc.models import add_puppet, returning, running
from tests.support import wire
from tests.support.models import DECOUPLED, inp, out

NAMES = ("TYPE", "SHAPE", "RANK", "ROWS", "ONCE")
CONFIG = "max_batch_size: 4\n" + inp("X") + "".join(out(name, dims=(2,)) for name in NAMES)
CONFIG += out("FLAT", dims=(2,), extra="reshape { shape: [1, 2] }")
ROW = {"X": np.ones((1, 2), np.float32)}

CONTRADICTIONS = {
    "ROWS": ("np.tile(X, (2, 1))", "FP32 [2,2]", [[1, 1], [1, 1]]),
    "TYPE": ("np.int8(X)", "INT8 [1,2]", [[1, 1]]),
    "SHAPE": ("X[:, :1]", "FP32 [1,1]", [[1]]),
    "RANK": ("X[0]", "FP32 [2]", [1, 1]),
}


def build(repository):
    add_puppet(repository, config=CONFIG)


def problem(name, returned):
    return f"model 'puppet' returned output '{name}' as {returned}, but its config says FP32"


@pytest.mark.parametrize("name", CONTRADICTIONS)
def test_it_is_sent_as_it_is_with_a_warning(server, grpc_stub, name):
    array, returned, values = CONTRADICTIONS[name]
    response = grpc_stub.ModelInfer(returning(f"reply({name}={array})", inputs=ROW))
    assert wire.values(response) == {name: values}
    assert problem(name, returned) in server.wait_for_log(f".*output '{name}'.*--strict-outputs")[0]


def test_each_output_is_warned_of_once(server, grpc_stub):
    for array in ("X[0]", "X[0]", "np.int8(X)"):
        grpc_stub.ModelInfer(returning(f"reply(ONCE={array})", inputs=ROW))
    grpc_stub.ModelInfer(returning("print('all three done') or reply()", inputs=ROW))
    server.wait_for_log("all three done")
    assert server.log.count("output 'ONCE'") == 1


@pytest.mark.parametrize("array", ["X[:, None]", "X", "X[:, :, None]"])
def test_a_reshaped_output_of_the_right_size_gets_its_dims(grpc_stub, array):
    response = grpc_stub.ModelInfer(returning(f"reply(FLAT={array})", inputs=ROW))
    assert wire.values(response) == {"FLAT": [[1, 1]]}


@pytest.mark.parametrize(
    ("response", "phrase"),
    [
        ("reply(FLAT=X[:, :1])", "'FLAT' with shape [1,1], which cannot be reshaped"),
        ("reply(FLAT=np.array(1, 'f'))", "'FLAT' with shape [], which cannot be reshaped"),
        ("pb_utils.InferenceResponse([pb_utils.Tensor('ROWS', X)] * 2)", "same output twice"),
    ],
)
def test_what_would_be_a_corrupt_response_is_an_error(grpc_stub, response, phrase):
    code, details = wire.failure(grpc_stub.ModelInfer, returning(response, inputs=ROW))
    assert code is StatusCode.INTERNAL
    assert phrase in details


def test_strict_outputs_make_it_an_error(repository, serve):
    build(repository)
    add_puppet(repository, "streamer", CONFIG + DECOUPLED)
    with grpc.insecure_channel(serve("--strict-outputs").address) as channel:
        stub = GRPCInferenceServiceStub(channel)
        for name, (array, returned, _) in CONTRADICTIONS.items():
            request = returning(f"reply({name}={array})", inputs=ROW)
            code, details = wire.failure(stub.ModelInfer, request)
            assert code is StatusCode.INTERNAL
            assert details.startswith(problem(name, returned))
        assert stub.ModelInfer(returning("reply(TYPE=X)", inputs=ROW)).outputs

        # A decoupled response may have any number of rows, and an error does not end the rest.
        script = "send(reply(TYPE=np.int8(X))); send(reply(ROWS=np.tile(X, (3, 1))), FINAL)"
        first, second = stub.ModelStreamInfer(iter([running(script, inputs=ROW)]))
        assert "returned output 'TYPE' as INT8" in first.error_message
        assert wire.values(second.infer_response) == {"ROWS": [[1, 1]] * 3}
