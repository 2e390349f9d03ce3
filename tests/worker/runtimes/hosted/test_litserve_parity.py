"""One script, served by real LitServe and by inferlane."""

import contextlib
import os
import socket
import subprocess
import sys

import httpx
import numpy as np
import psutil
import pytest

from tests.support.clients import Stream, infer
from tests.support.gates import failure
from tests.support.server import Server, eventually
from tests.worker.runtimes.hosted.calling import ask, http, lists, parsed, whole
from tests.worker.runtimes.hosted.scripts import ALL_STYLES

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("script") / "demo.py"
    path.write_text(ALL_STYLES)
    return path


@pytest.fixture(scope="module")
def server(file):
    with Server(file, cwd=file.parent) as server:
        yield server.ready()


@pytest.fixture(scope="module")
def port():
    """It stays bound, so that no other process is given it while LitServe starts."""
    with socket.socket() as held:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.fixture(scope="module")
def litserve(file, port):
    environment = {**os.environ, "PORT": str(port)}
    process = psutil.Popen([sys.executable, file], env=environment, stderr=subprocess.STDOUT)

    def is_up():
        with contextlib.suppress(httpx.TransportError):
            return client.get("/health").is_success

    try:
        with http(f"127.0.0.1:{port}") as client:
            eventually(is_up, "LitServe")
            yield client
    finally:
        for each in (*process.children(recursive=True), process):
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()


UPLOAD = {"files": {"file": ("a.png", b"\x89PNG\xff")}, "data": {"note": "é"}}
CALLS = [
    ("POST", "/predict", {"json": {"input": 4.0, "tag": "é"}}),
    ("POST", "/predict", {"json": {"input": -1}}),
    ("POST", "/batched", {"json": {"input": [1, 2.5]}}),
    ("POST", "/streaming", {"json": {"count": 3}}),
    ("POST", "/streaming", {"json": {"count": 0}}),
    ("POST", "/both", {"json": {"word": "abc"}}),
    ("POST", "/async", {"json": {"input": 1}}),
    ("POST", "/typed", {"json": {"text": "abc", "scores": [1, 3, 2]}}),
    ("POST", "/typed", {"json": {"text": 1, "scores": ["x"]}}),
    ("POST", "/typed", {"json": {"scores": []}}),
    ("POST", "/typed", {"json": [1]}),
    ("POST", "/v1/upload", UPLOAD),
    ("GET", "/health", {}),
    ("GET", "/info", {}),
    ("GET", "/", {}),
]


@pytest.mark.parametrize(("method", "path", "options"), CALLS)
def test_http_answers_are_those_of_litserve(server, litserve, method, path, options):
    theirs = litserve.request(method, path, **options)
    with http(server.http_address) as client:
        ours = client.request(method, path, **options)
    assert (ours.status_code, ours.content) == (theirs.status_code, theirs.content)
    for name in ("content-type", "x-size"):
        if name in theirs.headers:
            assert ours.headers[name] == theirs.headers[name]


def test_each_api_is_a_model(client, file):
    names = [model.name for model in client.get_model_repository_index().models]
    others = ["async", "batched", "both", "streaming", "typed", "v1_upload"]
    assert names == ["demo", *(f"demo_{name}" for name in others)]
    assert not (file.parent / "client.py").exists()


def test_a_whole_document_over_grpc(client):
    expected = {"output": 9, "tag": None, "device": ["cpu", "cpu"]}
    assert ask(client, "demo", {"input": 3}) == expected
    assert ask(client, "demo_batched", {"input": [1, 2]}) == {"sum": 3}
    assert ask(client, "demo_async", {"input": 1}) == {"output": 2}
    assert ask(client, "demo_typed", {"text": "ab", "scores": [1]}) == {"length": 2, "best": [1]}
    assert failure(ask, client, "demo", {"input": -1}) == ("INVALID_ARGUMENT", '{"why":"negative"}')


def test_a_tensor_for_each_key(client):
    outputs = infer(
        client, "demo", {"input": np.array([3], np.int8), "tag": np.array(["x"], object)}
    )
    assert lists(outputs) == {"output": [9], "tag": [b"x"], "device": [b"cpu", b"cpu"]}
    assert outputs["output"].dtype == np.int64
    assert parsed(infer(client, "demo_async", {"input": np.array(2.0)}, ["response"])) == {
        "output": 3
    }


def test_pydantic_fields_are_published_and_settle_what_is_a_list(client):
    metadata = client.get_model_metadata("demo_typed")
    described = [(t.name, t.datatype, t.shape) for t in (*metadata.inputs, *metadata.outputs)]
    assert described == [
        ("text", "BYTES", [1]),
        ("scores", "FP64", [-1]),
        ("limit", "INT64", [1]),
        ("length", "INT64", [1]),
        ("best", "FP64", [-1]),
    ]
    given = {"text": np.array(["abc"], object), "scores": np.array([0.5], np.float32)}
    assert lists(infer(client, "demo_typed", given)) == {"length": [3], "best": [0.5]}
    status, message = failure(infer, client, "demo_typed", {"text": given["text"]})
    assert status == "INVALID_ARGUMENT"
    assert '"scores"' in message


def test_streams_over_grpc(client):
    with Stream(client) as stream:
        stream.send("demo_streaming", whole({"count": 2}))
        assert list(map(parsed, stream.collect())) == [{"n": 0}, {"n": 1}]
        stream.send("demo_both", {"word": np.array(["abc"], object)})
        assert [outputs["output"][0] for outputs in stream.collect()] == [b"A", b"B", b"C"]
