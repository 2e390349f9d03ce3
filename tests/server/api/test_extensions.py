"""Classification, request parameters, header forwarding and log settings, on both transports."""

import json
import re

import numpy as np
import pytest

from tests.server.transports.grpc.models import (
    A_AND_B,
    X,
    add_echo,
    add_puppet,
    add_reporter,
    add_streamer,
)
from tests.support.clients import Stream, floats
from tests.support.gates import unique
from tests.support.models import X_TO_Y, inp, out, step
from tests.support.transports import LIBRARIES, Transport
from tests.support.web import Web

FLAGS = ("--grpc-header-forward-pattern=^X-|priority", "--http-header-forward-pattern=^X-|priority")
LABELLED = out("Y", extra='label_filename: "labels.txt"')


def build(repository):
    add_echo(repository)
    add_reporter(repository)
    add_puppet(repository)
    add_streamer(repository)
    for name, config in (
        ("plain", "response_cache { enable: true }"),
        ("rows", "max_batch_size: 2"),
    ):
        folder = repository.add(name, config=f"{config}\n{inp('X')}{LABELLED}")
        (folder.parent / "labels.txt").write_bytes("\ufeffcat\r\nsea lion: é\r\n\r\ndog".encode())
    repository.add_ensemble("whole", X_TO_Y, step("plain", {"X": "X"}, {"Y": "Y"}))


@pytest.fixture(params=LIBRARIES)
def transport(request):
    return Transport(request.param)


@pytest.fixture
def client(server, transport):
    with transport.connect(server) as client:
        yield client


@pytest.fixture
def classes(transport, client):
    def classes(model, arrays, count, output="Y"):
        wanted = transport.library.InferRequestedOutput(output, class_count=count)
        result = client.infer(model, transport.inputs(arrays), outputs=[wanted])
        return np.vectorize(bytes.decode)(result.as_numpy(output)).tolist()

    return classes


@pytest.mark.parametrize("model", ["plain", "whole"])
def test_classes_come_best_first_with_their_labels(classes, model):
    best = [
        "5.000000:4",
        "4.000000:1:sea lion: é",
        "3.000000:3:dog",
        "2.000000:2",
        "1.250000:0:cat",
    ]
    scores = {"X": floats(0.25, 3, 1, 2, 4)}
    assert classes(model, scores, 2) == best[:2]
    assert classes(model, scores, 99) == best


def test_classes_do_not_reach_the_cache(transport, client, classes):
    assert classes("plain", X, 1) == ["3.000000:1:sea lion: é"]
    assert client.infer("plain", transport.inputs(X)).as_numpy("Y").tolist() == [2, 3]


def test_each_row_of_a_batch_has_its_classes(classes):
    assert classes("rows", {"X": floats([1, 0, 0], [0, 0, 1])}, 1) == [
        ["2.000000:0:cat"],
        ["2.000000:2"],
    ]


@pytest.mark.parametrize(
    ("name", "scores", "best"),
    [
        ("UINT64", np.uint64([[0, 2**64 - 1]]), [f"{2**64 - 1}:1", "0:0"]),
        ("INT8", np.int8([[-128], [127]]), ["127:1", "-128:0"]),
        ("FP16", np.float16([[0.5, 0.5]]), ["0.500000:0", "0.500000:1"]),
        ("FP64", np.float64([[np.nan, -1]]), ["-1.000000:1", "nan:0"]),
    ],
)
def test_classes_of_other_types(classes, name, scores, best):
    assert classes("echo", {name: scores}, 2, f"OUT_{name}") == best


def test_strings_have_no_classes(transport, classes):
    with transport.refused("INVALID_ARGUMENT", "due to unsupported type 'BYTES'"):
        classes("reporter", A_AND_B, 1, "SEEN")


def test_each_response_of_a_stream_has_classes(server):
    client, grpc = server.client(), Transport("grpc")
    with Stream(client) as stream:
        client.async_stream_infer(
            "streamer",
            grpc.inputs(X),
            outputs=[grpc.library.InferRequestedOutput("Y", class_count=1)],
            parameters={"script": "send(reply(Y=X)); send(reply(Y=-X), FINAL)"},
        )
        assert [each["Y"].tolist() for each in stream.collect()] == [
            [b"2.000000:1"],
            [b"-1.000000:0"],
        ]


@pytest.fixture
def seen(transport, client):
    def seen(**options):
        result = client.infer("reporter", transport.inputs(A_AND_B), **options)
        return json.loads(result.as_numpy("SEEN")[0])

    return seen


def test_parameters_keep_their_types(seen):
    parameters = {"flag": True, "count": -(2**63), "one": 1.0, "é": '"é\n'}
    found = seen(parameters=parameters, priority=2, timeout=10**8, sequence_id=2**63 - 1)
    assert json.dumps(found["parameters"]) == json.dumps(parameters, sort_keys=True)
    assert (found["timeout"], found["correlation_id"]) == (10**8, 2**63 - 1)


def test_a_models_parameters_reach_the_client(transport, client):
    script = "result = [pb_utils.InferenceResponse(parameters={'n': 3})]"
    response = client.infer("puppet", transport.inputs(X), parameters={"script": script})
    answer = response.get_response()
    assert (
        answer["parameters"]["n"]
        if transport.name == "http"
        else answer.parameters["n"].int64_param
    ) == 3


def test_matching_headers_become_parameters(seen):
    headers = {"x-team": "vision", "x-both": "header", "other": "no", "priority": "u=1"}
    assert seen(headers=headers, parameters={"x-both": "body", "k": 1})["parameters"] == {
        "x-team": "vision",
        "x-both": "header",
        "k": 1,
    }
    assert seen(parameters={"x-both": "body", "k": 1})["parameters"] == {"x-both": "body", "k": 1}


def test_headers_reach_generate_as_they_are_spelled(server):
    body, headers = {"A": [1, 2], "B": [1, 2]}, {"X-Team": "é".encode(), "x-BYTE": b"\xff"}
    answer = Web(server.http_address).post("/v2/models/reporter/generate", body, headers).json()
    assert json.loads(answer["SEEN"])["parameters"] == {"X-Team": "é", "x-BYTE": "\ufffd"}


def test_a_streams_metadata_reaches_each_request(server):
    with Stream(server.client(), headers={"x-team": "vision", "x-key-bin": b"\xff"}) as stream:
        for _ in range(2):
            stream.send("reporter", A_AND_B)
            found = json.loads(stream.receive().as_numpy("SEEN")[0])
            assert found["parameters"] == {"x-team": "vision"}


@pytest.fixture
def logged(server, transport, client):
    """Has a model log at each level, and gives the lines that the log took."""

    def logged():
        tag = unique("tag")
        levels = ("verbose", "info", "warn", "error")
        script = "".join(f"pb_utils.Logger.log_{level}('{tag} {level}')\n" for level in levels)
        script += "result = [reply()]"
        client.infer("puppet", transport.inputs(X), parameters={"script": script})
        server.wait_for_log(f"{tag} error")
        return {match[1]: match[0] for match in re.finditer(f".*{tag} (.*)", server.log)}

    yield logged
    switches = {"log_info": True, "log_warning": True}
    client.update_log_settings({**switches, "log_verbose_level": 0, "log_format": "default"})


def test_log_settings_reach_a_running_model(client, logged):
    assert list(logged()) == ["info", "warn", "error"]
    client.update_log_settings({"log_verbose_level": 1, "log_info": False})
    assert list(logged()) == ["verbose", "warn", "error"]
    client.update_log_settings({"log_verbose_level": 0, "log_warning": False})
    assert list(logged()) == ["error"]


def test_the_log_format(client, logged):
    client.update_log_settings({"log_format": "ISO8601"})
    assert re.match(r"[-\d]{10}T[:.\d]{12}Z ERROR +\[puppet", logged()["error"])


@pytest.mark.parametrize(
    ("change", "code", "phrase"),
    [
        ({"log_file": "server.log"}, "UNIMPLEMENTED", "log file location can not be updated"),
        (
            {"log_format": "xml"},
            "INVALID_ARGUMENT",
            "expected default or ISO8601 or json, got 'xml'",
        ),
        ({"log_colour": True}, "INVALID_ARGUMENT", "unknown log setting 'log_colour'"),
    ],
)
def test_a_refused_setting_changes_nothing(transport, client, change, code, phrase):
    before = client.get_log_settings()
    with transport.refused(code, phrase):
        client.update_log_settings({"log_info": False, **change})
    assert client.get_log_settings() == before
