"""ModelInfer: what reaches the model, and what comes back."""

import math

import numpy as np
import pytest
from grpc import StatusCode
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.utils import triton_to_np_dtype

from tests.server.transports.grpc import models
from tests.server.transports.grpc.models import A_AND_B, DATATYPES, TYPED, returning
from tests.support import wire
from tests.support.clients import floats
from tests.support.models import inp, out


def build(repository):
    models.add_echo(repository)
    models.add_reporter(repository)
    models.add_puppet(repository, config=inp("X", dims=()) + out("Y", dims=()))
    reshaped = inp("X", dims=(-1, 4), extra="reshape { shape: [-1, 2, 2] }")
    reshaped += inp("N", dims=(1,), extra="reshape { shape: [] }")
    reshaped += out("Y", dims=(-1, 4), extra="reshape { shape: [-1, 2, 2] }")
    reshaped += out("M", dims=(1,), extra="reshape { shape: [] }")
    models.add_puppet(repository, "reshaped", "max_batch_size: 4\n" + reshaped)


def seen(stub, inputs=A_AND_B, **fields):
    return wire.json_in(stub.ModelInfer(wire.request("reporter", inputs, **fields)))


def scalar(expression, **fields):
    return returning(expression, inputs={"X": np.float32(3)}, **fields)


@st.composite
def raw_tensors(draw, datatype):
    shape = draw(st.lists(st.integers(0, 3), min_size=2, max_size=2))
    count = math.prod(shape)
    if datatype == "BYTES":
        elements = draw(st.lists(st.binary(max_size=200), min_size=count, max_size=count))
        return datatype, shape, b"".join(len(e).to_bytes(4, "little") + e for e in elements)
    if datatype == "BOOL":
        return datatype, shape, bytes(draw(st.booleans()) for _ in range(count))
    size = count * (2 if datatype == "BF16" else np.dtype(triton_to_np_dtype(datatype)).itemsize)
    return datatype, shape, draw(st.binary(min_size=size, max_size=size))


@given(st.fixed_dictionaries({}, optional={name: raw_tensors(name) for name in DATATYPES}))
def test_any_set_of_raw_tensors_comes_back_bit_for_bit(grpc_stub, inputs):
    response = grpc_stub.ModelInfer(wire.request("echo", inputs))
    assert wire.raw_outputs(response) == {f"OUT_{name}": value for name, value in inputs.items()}


@pytest.mark.parametrize("datatype", ["FP16", "BF16"])
def test_half_precision_comes_back_bit_for_bit(grpc_stub, datatype):
    tensor = (datatype, [256, 256], np.arange(1 << 16, dtype=np.uint16).tobytes())
    response = grpc_stub.ModelInfer(wire.request("echo", {datatype: tensor}))
    assert wire.raw_outputs(response) == {f"OUT_{datatype}": tensor}


@pytest.mark.parametrize("datatype", TYPED)
def test_typed_contents_are_answered_raw(grpc_stub, datatype):
    field, values = TYPED[datatype]
    request = wire.request("echo", {datatype: (datatype, [1, 2], {field: values})})
    response = grpc_stub.ModelInfer(request)
    assert wire.values(response) == {f"OUT_{datatype}": [values]}
    assert not response.outputs[0].HasField("contents")


@pytest.mark.parametrize("data", [b"", None], ids=["raw", "typed"])
@pytest.mark.parametrize("datatype", DATATYPES)
def test_an_empty_tensor_keeps_its_shape(grpc_stub, datatype, data):
    response = grpc_stub.ModelInfer(wire.request("echo", {datatype: (datatype, [0, 3], data)}))
    assert wire.raw_outputs(response) == {f"OUT_{datatype}": (datatype, [0, 3], b"")}


def test_a_scalar_has_no_dimensions(grpc_stub):
    response = grpc_stub.ModelInfer(scalar("reply(Y=np.array(X * 2 + X.ndim, 'f'))"))
    assert wire.values(response) == {"Y": 6.0}


def test_an_optional_input_reaches_the_model_only_if_it_is_sent(grpc_stub):
    assert set(seen(grpc_stub)["shapes"]) == {"A", "B"}
    assert set(seen(grpc_stub, {"C": floats(0, 0), **A_AND_B})["shapes"]) == {"A", "B", "C"}


def test_the_model_sees_the_reshape_and_the_client_sees_the_dims(grpc_stub):
    x, n = np.arange(24, dtype="f").reshape(2, 3, 4), floats([5], [6])
    script = "reply(Y=X.transpose(0, 1, 3, 2), M=get(request, 'N') + np.float32([10, 20]))"
    response = grpc_stub.ModelInfer(returning(script, "reshaped", {"X": x, "N": n}))
    assert wire.values(response) == {"Y": x[..., [0, 2, 1, 3]].tolist(), "M": [[15], [26]]}


@pytest.mark.parametrize(
    ("asked", "answered"),
    [
        ([], ["SUM", "SEEN"]),
        (["SUM"], ["SUM"]),
        (["SEEN", "SUM"], ["SUM", "SEEN"]),
        (["SUM", "SUM"], ["SUM"]),
    ],
)
def test_requested_outputs_come_once_in_the_models_order(grpc_stub, asked, answered):
    response = grpc_stub.ModelInfer(wire.request("reporter", A_AND_B, asked))
    assert list(wire.raw_outputs(response)) == answered
    assert len(response.outputs) == len(answered)


def test_the_model_is_told_which_outputs_are_wanted(grpc_stub):
    assert seen(grpc_stub)["outputs"] == ["SEEN", "SUM"]
    assert seen(grpc_stub, outputs=["SEEN"])["outputs"] == ["SEEN"]


def test_an_undeclared_output_is_dropped_and_no_output_is_a_success(grpc_stub):
    response = grpc_stub.ModelInfer(scalar("reply(Z=X)"))
    assert (response.model_name, response.model_version) == ("puppet", "1")
    assert wire.values(response) == {}


@pytest.mark.parametrize("request_id", ["", "one", "é" * 64, "long" * 10_000], ids=len)
def test_the_id_reaches_the_model_and_is_echoed(grpc_stub, request_id):
    response = grpc_stub.ModelInfer(wire.request("reporter", A_AND_B, id=request_id))
    assert response.id == wire.json_in(response)["id"] == request_id


def test_parameters_reach_the_model_with_their_types(grpc_stub):
    plain = {"flag": True, "count": -(2**63), "ratio": 1.0, "text": 'é"\n', "": "unnamed"}
    parameters = seen(grpc_stub, parameters={**plain, "big": {"uint64_param": 2**64 - 1}})
    assert sorted(map(repr, parameters["parameters"].items())) == sorted(
        map(repr, {**plain, "big": 2**64 - 1}.items())
    )


def test_requests_that_differ_only_in_a_parameter_are_told_apart(grpc_stub):
    values = [1, True, 1.0, "1", 1]
    answers = [seen(grpc_stub, parameters={"p": value})["parameters"]["p"] for value in values]
    assert list(map(repr, answers)) == list(map(repr, values))


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({"sequence_id": 7, "sequence_start": True}, {"correlation_id": 7, "flags": 1}),
        ({"sequence_id": "s", "sequence_end": True}, {"correlation_id": "s", "flags": 2}),
        ({"sequence_start": False, "priority": 3}, {"correlation_id": 0, "flags": 0}),
        ({"timeout": {"uint64_param": 2**64 - 1}}, {"timeout": 2**64 - 1}),
        ({"triton_enable_empty_final_response": True}, {"timeout": 0}),
    ],
)
def test_the_protocols_own_parameters_become_request_fields(grpc_stub, parameters, expected):
    assert seen(grpc_stub, parameters=parameters).items() >= {**expected, "parameters": {}}.items()


def test_response_parameters_keep_their_types(grpc_stub):
    sent = {"flag": False, "low": -(2**63), "high": 2**63, "ratio": 0.5, "text": "é"}
    response = grpc_stub.ModelInfer(scalar(f"pb_utils.InferenceResponse(parameters={sent})"))
    assert wire.parameters(response) == sent
    assert [response.parameters[key].WhichOneof("parameter_choice") for key in sent] == [
        f"{kind}_param" for kind in ("bool", "int64", "uint64", "double", "string")
    ]


@pytest.mark.parametrize(("name", "status"), models.ERROR_CODES.items())
def test_a_models_error_keeps_its_code_and_text(grpc_stub, name, status):
    failure = wire.failure(grpc_stub.ModelInfer, scalar(f"error('no', '{name}')"))
    assert failure == (StatusCode[status], "no")
