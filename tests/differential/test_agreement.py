"""The same request gets the same answer from inferlane and from Triton."""

import json
import re

import numpy as np
import pytest

from tests.differential.models import calling
from tests.differential.peer import Failed, reported, status, unordered
from tests.server.transports.grpc.bad_requests import BAD_REQUESTS
from tests.server.transports.grpc.models import (
    A_AND_B,
    DATATYPES,
    EMPTY_FINAL,
    ERROR_CODES,
    TYPED,
    X,
    returning,
    rows,
    running,
)
from tests.support.clients import floats
from tests.support.web import is_sayable
from tests.support.wire import request

pytestmark = pytest.mark.external

MODELS = [
    "echo",
    "reporter",
    "batched",
    "grouped",
    "streamer",
    "reshaped",
    "versioned",
    "completed",
]
ENSEMBLES = ["chain", "fan", "diamond", "nested"]
RAISED = "Failed to process the request(s) for model '{}_0', message: "
DIVIDED = "ZeroDivisionError: division by zero"


@pytest.mark.parametrize("method", ["ServerLive", "ServerReady"])
def test_server_state(agree, method):
    agree(lambda peer: peer.call(method))


@pytest.mark.parametrize(
    ("method", "path"),
    [("GET", "live"), ("GET", "ready"), ("POST", "live"), ("GET", "nothing")],
)
def test_http_health(agree, method, path):
    agree(lambda peer: peer.web.call(method, f"/v2/health/{path}").status)


@pytest.mark.parametrize("name", MODELS + ENSEMBLES)
@pytest.mark.parametrize("method", ["ModelReady", "ModelMetadata", "ModelConfig"])
def test_descriptions(agree, method, name):
    assert isinstance(agree(lambda peer: peer.call(method, name=name)), dict)


@pytest.mark.parametrize("name", MODELS + ENSEMBLES)
@pytest.mark.parametrize("route", ["/ready", "", "/config"])
def test_descriptions_over_http(agree, route, name):
    def describe(peer):
        found = peer.http(f"/v2/models/{name}{route}")
        if route == "/config" and name in ENSEMBLES:  # a listed difference
            found["ensemble_scheduling"].pop("max_inflight_requests", None)
        return found

    assert status(agree(describe)) == "OK"


@pytest.mark.parametrize(
    ("name", "version", "phrase"),
    [
        ("versioned", "2", None),
        ("versioned", "02", None),
        ("versioned", "1", "Request for unknown model: 'versioned' version 1 is not found"),
        ("versioned", "x", "failed to get model version from specified version string 'x'"),
        ("broken", "", "Request for unknown model: 'broken' has no available versions"),
        ("nobody", "", None),
    ],
)
def test_lookups(agree, name, version, phrase):
    for method in ("ModelReady", "ModelMetadata", "ModelConfig"):
        agree(lambda peer, method=method: peer.call(method, name=name, version=version), phrase)
    agree(lambda peer: peer.infer(request(name, X, model_version=version)), phrase)
    if version != "x":
        path = f"/v2/models/{name}{version and '/versions/'}{version}"
        agree(lambda peer: status(peer.http(f"{path}/ready")))
        for route in ("", "/config"):
            agree(lambda peer, route=route: peer.http(path + route), phrase)
        agree(lambda peer: peer.infer(request(name, X, model_version=version), "http"), phrase)


@pytest.mark.parametrize("ready", [False, True])
def test_index(agree, via, ready):
    def index(peer):
        entries = peer.call("RepositoryIndex", ready=ready)["models"]
        if via == "http":
            entries = peer.http("/v2/repository/index", {"ready": ready})
        return [
            (e["name"], e["version"], e["state"], "RuntimeError: no weights" in e.get("reason", ""))
            for e in entries
            if e["name"] != "folderless"
        ]

    agree(index)


def test_index_of_one_repository(agree):
    phrase = "'repository_name' specification is not supported"
    agree(lambda peer: peer.call("RepositoryIndex", repository_name="models"), phrase)
    assert agree(lambda peer: status(peer.http("/v2/repository/models/index", b""))) == "OK"
    agree(lambda peer: peer.http("/v2/repository/models/models/echo/load", b""), phrase)


def test_model_control_outside_explicit_mode(agree, via):
    phrase = "explicit model load / unload is not allowed"
    assert agree(lambda peer: peer.load("echo", via), phrase).text == phrase
    assert agree(lambda peer: peer.unload("echo", via), phrase).text == phrase


@pytest.mark.parametrize(
    ("model", "inputs", "output"),
    [
        ("reporter", A_AND_B, "SEEN"),
        ("grouped", rows(4), "SEEN"),
        ("completed", {"X": floats([1])}, "Y"),
    ],
)
def test_what_initialize_is_given(agree, model, inputs, output):
    def arguments(peer):
        args = reported(peer.infer(request(model, inputs, parameters={"args": True})), output)[
            "args"
        ]
        return {**args, "model_config": json.loads(args["model_config"])}

    agree(arguments)


def two_elements(datatype):
    special = {"BOOL": b"\0\1", "BYTES": b"\0\0\0\0\2\0\0\0\xff\0"}
    data = special.get(datatype) or bytes(range(int(re.sub(r"\D", "", datatype)) // 4))
    return datatype, [2, 1], data


ANSWERED = {
    **{f"raw {name}": request("echo", {name: two_elements(name)}) for name in DATATYPES},
    **{
        f"typed {name}": request("echo", {name: (name, [1, 2], {field: values})})
        for name, (field, values) in TYPED.items()
    },
    "no inputs": request("echo"),
    "empty tensor": request("echo", {"FP32": ("FP32", [0, 3], b"")}),
    "no strings": request("echo", {"BYTES": ("BYTES", [0, 3], b"")}),
    "large tensor": request("echo", {"INT32": np.arange(1 << 18, dtype=np.int32)[None]}),
    "id": request("reporter", A_AND_B, id="é"),
    "optional input": request("reporter", {"C": floats(0, 0), **A_AND_B}),
    "one output": request("reporter", A_AND_B, ["SEEN"]),
    "outputs out of order": request("reporter", A_AND_B, ["SEEN", "SUM"]),
    "output asked for twice": request("reporter", A_AND_B, ["SUM", "SUM"]),
    "parameters": request("reporter", A_AND_B, parameters={"a": 1, "b": "é", "c": True, "d": 0.5}),
    "scheduling parameters": request(
        "reporter", A_AND_B, parameters={"priority": 1, "timeout": 10**8}
    ),
    "empty final": request("reporter", A_AND_B, parameters=EMPTY_FINAL),
    "sequence start": request(
        "reporter", A_AND_B, parameters={"sequence_id": 7, "sequence_start": True}
    ),
    "sequence end": request(
        "reporter", A_AND_B, parameters={"sequence_id": "s", "sequence_end": True}
    ),
    "batch": request("batched", rows(3)),
    "reshape": returning("reply(Y=X[:, 1, 0])", "reshaped", {"X": floats([1, 2, 3, 4])}),
    "no outputs": returning("reply()"),
    "undeclared output": returning("reply(Z=X, Y=X)"),
    "output of another type": returning("reply(Y=np.int8(X))"),
    "scalar output": returning("reply(Y=np.array(1, 'f'))"),
    "strided output": returning("reply(Y=X[::-1])"),
    "objects as strings": returning("reply(Y=np.array([1, 'é', b'a\\0', None], object))"),
    "fixed-width strings": returning("reply(Y=np.array([b'a', b'bc']))"),
    "ensemble": returning("reply(Y=X * 2)", "chain", id="a"),
    "nested ensemble": returning("reply(Y=X * 2)", "nested"),
    "call": calling("versioned"),
    "call to a version": calling("versioned", "model_version=2"),
    "call to an ensemble": calling("chain", "parameters={'script': 'result = [reply(Y=X * 3)]'}"),
    "call to a decoupled model": calling(
        "streamer",
        "parameters={'script': 'send(reply(Y=X)); send(reply(Y=X * 2), FINAL)'}",
        decoupled=True,
    ),
    "call that ends with a bare FINAL": calling(
        "streamer", "parameters={'script': 'send(reply(Y=X)); send(None, FINAL)'}", decoupled=True
    ),
    "decoupled call to a plain model": calling("versioned", decoupled=True),
}


@pytest.mark.parametrize("name", ANSWERED)
def test_answers(agree, name):
    assert isinstance(agree(lambda peer: peer.infer(ANSWERED[name])), dict)
    assert len(agree(lambda peer: peer.stream(ANSWERED[name]))) == 1


@pytest.mark.parametrize(
    "name", [name for name in ANSWERED if is_sayable(ANSWERED[name]) and name != "empty final"]
)
def test_answers_over_http(agree, name):
    assert isinstance(agree(lambda peer: peer.infer(ANSWERED[name], "http")), dict)


@pytest.mark.parametrize("optional", [{}, {"C": floats(0, 0)}])
def test_an_ensemble_with_branches(agree, via, optional):
    parameters = {"k": 1, "sequence_id": 4, "sequence_start": True}
    message = request("diamond", X | optional, parameters=parameters, id="a")
    agree(lambda peer: unordered(peer.infer(message, via)))


def test_requests_share_a_batch_without_being_joined(agree):
    messages = [request("grouped", rows(count), id=str(n)) for n, count in enumerate((1, 2, 1))]
    answers = agree(lambda peer: peer.stream(*messages))
    assert [b'"batch": 3' in answer["contents"][1] for answer in answers] == [True] * 3


FAILURES = {
    **{name: (bad.message, bad.phrase) for name, bad in BAD_REQUESTS.items()},
    **{code: (returning(f"error('né', '{code}')", id="a"), "né") for code in ERROR_CODES},
    "exception": (returning("1 / 0"), RAISED.format("puppet") + DIVIDED),
    "no response in the list": (
        returning("1"),
        "Expected an 'InferenceResponse' object in the execute function return list",
    ),
    "too many responses": (
        returning("reply(), reply()"),
        "Number of InferenceResponse objects do not match the number of InferenceRequest objects",
    ),
    "no list": (running("result = reply(),", "puppet"), "Expected a list in the execute return"),
    "step fails": (
        returning("error('no', 'NOT_FOUND')", "nested"),
        "in ensemble 'nested', in ensemble 'chain', no",
    ),
    "step omits an output": (
        returning("reply()", "chain"),
        "in ensemble 'chain', [request id: <id_unknown>] expected 1 inputs but got 0 inputs",
    ),
    "step gives another type": (
        returning("reply(Y=np.int8(X))", "chain"),
        "inference input 'X' data-type is 'INT8', but model 'versioned' expects 'FP32'",
    ),
    "call is refused": (
        calling("reporter"),
        "Model reporter - Error when running inference: [request id: <id_unknown>] expected number",
    ),
    "callee fails": (calling("puppet", "parameters={'script': '1 / 0'}"), DIVIDED),
}


WRONG_JSON_TYPES = {
    *("negative dimension", "negative priority", "priority is not an integer"),
    *("timeout is not an integer", "sequence flag is not a bool", "sequence id is a bool"),
}


@pytest.mark.parametrize("name", FAILURES)
def test_failures(agree, name):
    message, phrase = FAILURES[name]
    assert agree(lambda peer: peer.infer(message), phrase).text == phrase
    if name in ("string cut short", "too few of many strings"):  # the flags are a listed difference
        error = agree(lambda peer: peer.stream(message)[0]["error"], phrase)
    else:
        error = agree(lambda peer: peer.stream(message), phrase)[0]["error"]
    assert error.text == phrase


@pytest.mark.parametrize("name", [name for name in FAILURES if is_sayable(FAILURES[name][0])])
def test_failures_over_http(peers, agree, name):
    message, phrase = FAILURES[name]
    if name in WRONG_JSON_TYPES:  # a listed difference
        assert [peer.infer(message, "http").code for peer in peers] == [400, 500]
    else:
        assert agree(lambda peer: peer.infer(message, "http"), phrase).text == phrase


@pytest.mark.parametrize("model", ["streamer", "fan"])
def test_a_unary_call_to_a_decoupled_model(agree, model):
    phrase = "ModelInfer RPC doesn't support models with decoupled transaction policy"
    assert agree(lambda peer: peer.infer(request(model, X)), phrase) == ("UNIMPLEMENTED", phrase)
    phrase = phrase.replace("ModelInfer RPC", "HTTP end point")
    assert agree(lambda peer: peer.infer(request(model, X), "http"), phrase) == (501, phrase)


@pytest.mark.parametrize("parameters", [None, EMPTY_FINAL], ids=["default", "empty final"])
@pytest.mark.parametrize(
    ("model", "script", "phrase"),
    [
        ("streamer", "send(reply(Y=X)); send(reply(Y=X + 1)); send(None, FINAL)", None),
        ("streamer", "send(reply(Y=X)); send(reply(Y=X + 1), FINAL)", None),
        ("streamer", "send(None, FINAL)", None),
        ("streamer", "send(reply()); send(reply(), FINAL)", None),
        ("streamer", "send(error('no')); send(reply(Y=X), FINAL)", None),
        ("streamer", "send(error('no'), FINAL)", None),
        ("streamer", "send(reply(Y=X), FINAL); send(reply(Y=X))", None),
        ("streamer", "threading.Thread(target=send, args=(reply(Y=X), FINAL)).start()", None),
        ("streamer", "send(reply(Y=X)); 1 / 0", RAISED.format("streamer") + DIVIDED),
        ("streamer", "result = [reply()]", None),
        ("puppet", "send(reply(Y=X), FINAL)", None),
        ("fan", "send(reply(Y=X), FINAL)", None),
        ("fan", "send(None, FINAL)", None),
        ("fan", "send(error('no'), FINAL)", None),
    ],
)
def test_streams(agree, model, script, phrase, parameters):
    agree(lambda peer: peer.stream(running(script, model, parameters=parameters, id="a")), phrase)


def test_later_steps_run_once_for_each_response(agree):
    message = running("for n in range(3): send(reply(Y=X * n))\nsend(None, FINAL)", "fan")
    # Whether the last of them is marked final depends on timing.
    assert len(agree(lambda peer: [each["contents"] for each in peer.stream(message)])) == 3


def test_order_on_a_stream(agree):
    slow = running("time.sleep(0.2); result = [reply()]", "puppet", id="slow")
    messages = [slow, request("nobody", id="refused"), request("versioned", X, id="quick")]
    assert len(agree(lambda peer: peer.stream(*messages))) == 3


def test_the_header_that_ends_a_stream_on_an_error(agree):
    header = [("triton_grpc_error", "true")]
    (refusal,) = agree(lambda peer: peer.stream(request("nobody"), metadata=header))
    assert "error" in refusal
    failing = returning("error('no', 'NOT_FOUND')")
    assert agree(lambda peer: peer.stream(failing, metadata=header)) == [Failed("NOT_FOUND", "no")]
