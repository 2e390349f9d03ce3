"""Tensors through each wire form, with stock tritonclient or protobuf on the other side."""

import json

import numpy as np
import pytest
import tritonclient.http as triton_http
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from tritonclient.utils import deserialize_bytes_tensor, serialize_byte_tensor, triton_to_np_dtype

from inferlane.core import strings
from inferlane.core.errors import Code, InferenceError
from inferlane.core.request import Response, Tensor
from inferlane.core.spec import ModelSpec
from inferlane.server.transports.grpc import requests as grpc_requests
from inferlane.server.transports.grpc import responses as grpc_responses
from inferlane.server.transports.http import requests as http_requests
from inferlane.server.transports.http import responses as http_responses
from inferlane_protocol import inference_pb2 as pb
from tests.support import wire
from tests.support.web import JSON_SIZE, tensor

quick = settings(max_examples=40)

SPEC = ModelSpec("model", "1", "python")
FIELDS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    **{name: f"{name.lower()}_contents" for name in ("INT64", "UINT64", "FP32", "FP64", "BYTES")},
}
shapes = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
names = st.text(max_size=5)


@st.composite
def values(draw, datatypes, texts):
    datatype = draw(st.sampled_from(datatypes))
    dtype = np.dtype(triton_to_np_dtype(datatype))
    # Only bytes keep which NaN it was.
    elements = texts if datatype == "BYTES" else arrays.from_dtype(dtype, allow_nan=False)
    array = draw(arrays.arrays(dtype, shapes, elements=elements))
    is_packed = datatype == "BYTES" and array.size
    return datatype, array, serialize_byte_tensor(array).item() if is_packed else array.tobytes()


def named(datatypes, texts):
    return st.dictionaries(names, values(datatypes, texts), min_size=1, max_size=3)


binary_tensors = named([*FIELDS, "FP16"], st.binary(max_size=200))
typed_tensors = named(list(FIELDS), st.binary(max_size=9))
json_tensors = named(list(FIELDS), st.text(max_size=9).map(str.encode))


def as_tensors(drawn):
    return [Tensor(name, kind, array.shape, data) for name, (kind, array, data) in drawn.items()]


def as_json(array, nested):
    if array.dtype == object:
        array = np.array([item.decode() for item in array.flat], object).reshape(array.shape)
    return (array if nested and array.ndim else array.ravel()).tolist()


def read_grpc(message):
    return grpc_requests.read(*grpc_requests.parse(message.SerializeToString()), {})[1]


@quick
@given(binary_tensors, names)
def test_grpc_raw_contents_arrive_unchanged(drawn, request_id):
    inputs = {name: (kind, array.shape, data) for name, (kind, array, data) in drawn.items()}
    for _ in range(2):  # the second time, its header is remembered
        request = read_grpc(wire.request("model", inputs, id=request_id))
        assert (request.header.id, request.inputs) == (request_id, as_tensors(drawn))


@quick
@given(
    st.lists(st.sampled_from([0, 1, 127, 128, 16_384, 70_000, 1 << 21]), min_size=1), st.randoms()
)
def test_large_tensors_are_cut_out_of_their_message_at_the_right_places(sizes, random):
    numbers = np.random.default_rng(random.getrandbits(32))
    contents = [numbers.bytes(size) for size in sizes[:4]]
    inputs = {f"X{n}": ("UINT8", [len(data)], data) for n, data in enumerate(contents)}
    entries = [tensor(n, kind, s, binary_data_size=s[0]) for n, (kind, s, _) in inputs.items()]
    head = json.dumps({"inputs": entries, "id": "7"}).encode()
    for request in (
        read_grpc(wire.request("model", inputs, id="7")),
        http_requests.read(b"".join([head, *contents]), len(head), "model")[0],
    ):
        assert (request.header.id, [bytes(each.content()) for each in request.inputs]) == (
            "7",
            contents,
        )


@quick
@given(typed_tensors)
def test_grpc_typed_contents_become_the_raw_ones(drawn):
    inputs = {
        name: (kind, array.shape, {FIELDS[kind]: array.ravel().tolist()})
        for name, (kind, array, _) in drawn.items()
    }
    assert read_grpc(wire.request("model", inputs)).inputs == as_tensors(drawn)


@quick
@given(binary_tensors, names, st.booleans())
def test_protobuf_reads_the_responses_that_are_put_together_by_hand(drawn, request_id, final):
    response = Response(as_tensors(drawn), final=final)
    unary = pb.ModelInferResponse.FromString(
        grpc_responses.encode_unary(SPEC, request_id, response)
    )
    data = grpc_responses.encode_streamed(SPEC, request_id, response)
    streamed = pb.ModelStreamInferResponse.FromString(data).infer_response
    expected = {
        name: (kind, list(array.shape), data) for name, (kind, array, data) in drawn.items()
    }
    for message in (unary, streamed):
        assert (message.id, wire.raw_outputs(message)) == (request_id, expected)
    assert wire.parameters(streamed) == {"triton_final_response": final}


@quick
@given(json_tensors, st.randoms())
def test_http_inputs_arrive_unchanged_in_any_mix_of_json_and_binary(drawn, random):
    entries, tail = [], b""
    for name, (kind, array, data) in drawn.items():
        if random.random() < 0.4:
            entries.append(tensor(name, kind, array.shape, binary_data_size=len(data)))
            tail += data
        else:
            entries.append(tensor(name, kind, array.shape, as_json(array, random.random() < 0.5)))
    head = json.dumps({"inputs": entries}, ensure_ascii=random.random() < 0.5).encode()
    assert http_requests.read(head + tail, len(head), "model")[0].inputs == as_tensors(drawn)


@quick
@given(json_tensors, st.randoms())
def test_tritonclient_reads_http_outputs_in_any_mix_of_json_and_binary(drawn, random):
    binary = {name: random.random() < 0.5 for name in drawn}
    wishes = http_requests.OutputFormat(binary, False, None)
    body, headers = http_responses.encode(SPEC, "", Response(as_tensors(drawn)), wishes)
    result = triton_http.InferResult.from_response_body(body, False, headers.get(JSON_SIZE))
    for name, (_, array, _) in drawn.items():
        got = result.as_numpy(name)
        assert got.shape == array.shape
        if array.dtype != object:
            assert got.tobytes() == array.tobytes()
        elif binary[name]:
            assert got.tolist() == array.tolist()
        else:
            assert got.ravel().tolist() == as_json(array, False)


@quick
@given(st.sampled_from([kind for kind in FIELDS if "INT" in kind]), st.booleans(), st.integers(1))
def test_an_integer_out_of_range_is_refused_and_never_wrapped(kind, above, excess):
    bounds = np.iinfo(triton_to_np_dtype(kind))
    value = bounds.max + excess if above else bounds.min - excess
    body = json.dumps({"inputs": [tensor("X", kind, [2], [0, value])]}).encode()
    with pytest.raises(InferenceError, match="outside the range"):
        http_requests.read(body, len(body), "model")
    if bounds.bits < 32 and abs(value) < 1 << 31 and (above or bounds.min):
        with pytest.raises(InferenceError, match=f"is {kind}, got {value}"):
            read_grpc(wire.request("model", {"X": (kind, [2], {FIELDS[kind]: [0, value]})}))


@quick
@given(st.lists(st.binary(max_size=9), max_size=5), st.data())
def test_bytes_round_trip_and_any_other_length_is_refused(elements, data):
    packed = strings.pack(elements)
    assert strings.unpack(packed, len(elements)) == elements
    assert deserialize_bytes_tensor(packed).tolist() == elements
    longer = packed + data.draw(st.binary(min_size=1, max_size=9))
    for wrong in (longer, *(packed[:size] for size in range(len(packed)))):
        with pytest.raises(ValueError, match=r"got|element"):
            strings.unpack(wrong, len(elements))


@quick
@given(json_tensors, st.randoms())
def test_a_damaged_request_is_read_or_refused_as_the_clients_fault(drawn, random):
    inputs = {name: (kind, array.shape, data) for name, (kind, array, data) in drawn.items()}
    entries = [tensor(n, kind, a.shape, as_json(a, True)) for n, (kind, a, _) in drawn.items()]
    readers = {
        wire.request("model", inputs).SerializeToString(): lambda data: grpc_requests.read(
            *grpc_requests.parse(data), {}
        ),
        json.dumps({"inputs": entries}).encode(): lambda data: http_requests.read(
            data, len(data), "model"
        ),
    }
    codes = set()
    for whole, read in readers.items():
        for damaged in (whole[:-1], *(damage(whole, random) for _ in range(5))):
            try:
                read(damaged)
            except InferenceError as error:
                codes.add(error.code)
    assert codes == {Code.INVALID_ARG}


def damage(data, random):
    start = random.randrange(len(data))
    patch = random.choice(
        [b"", b"-", b"[", b"0", b"\xff", b'"', b"e9", data[: random.randrange(9)]]
    )
    return data[:start] + patch + data[start + random.randrange(3) :]


def test_remembered_response_parameters_keep_their_types():
    for value in (1, True, 1.0):
        data = grpc_responses.encode_unary(SPEC, "", Response([], {"p": value}))
        assert type(wire.parameters(pb.ModelInferResponse.FromString(data))["p"]) is type(value)
