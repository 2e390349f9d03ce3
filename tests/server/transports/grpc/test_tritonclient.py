"""Every public method of tritonclient's four clients works, or is a stated exception."""

import asyncio
import base64
import inspect
import json
import queue

import numpy as np
import pytest
import tritonclient.grpc.aio
import tritonclient.http.aio
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from tritonclient.grpc.auth import BasicAuth

from inferlane import __version__
from tests.server.transports.grpc.models import A_AND_B, X, add_reporter, add_streamer
from tests.support.clients import floats
from tests.support.models import PRELUDE, X_TO_Y, step
from tests.support.server import PATIENCE
from tests.support.transports import Transport, shared_memory
from tests.support.web import JSON_SIZE, Web

FLAGS = (
    *("--model-control-mode=explicit", "--load-model=reporter", "--load-model=streamer"),
    *("--allow-model-upload", "--allow-client-shm"),
    *(f"--{kind}-header-forward-pattern=^authorization$" for kind in ("grpc", "http")),
)
CLIENTS = {
    "grpc": tritonclient.grpc.InferenceServerClient,
    "grpc.aio": tritonclient.grpc.aio.InferenceServerClient,
    "http": tritonclient.http.InferenceServerClient,
    "http.aio": tritonclient.http.aio.InferenceServerClient,
}
SCENARIOS = []


def build(repository):
    add_reporter(repository)
    add_streamer(repository)
    repository.add("member")
    repository.add_ensemble("whole", X_TO_Y, step("member", {"X": "X"}, {"Y": "Y"}))


class Driver:
    """A client whose methods all block and answer in JSON's form. It notes which are called."""

    def __init__(self, kind, server, runner):
        self.transport = Transport(kind.removesuffix(".aio"))
        self.server = server
        self.called = set()
        self.run = runner.run

        async def connect():
            return CLIENTS[kind](self.transport.address(server))

        self._client = self.run(connect())

    def __getattr__(self, name):
        def call(*arguments, **options):
            self.called.add(name)
            result = getattr(self._client, name)(*arguments, **options)
            result = self.run(result) if inspect.iscoroutine(result) else result
            if isinstance(result, Message):
                return MessageToDict(result, preserving_proto_field_name=True)
            return result

        return call


def public_methods(kind):
    return {name for name in dir(CLIENTS[kind]) if not name.startswith("_")}


def covers(*methods, only=CLIENTS):
    """The scenario runs on each client that has these methods, and must call them all."""

    def register(scenario):
        kinds = [kind for kind in only if public_methods(kind).issuperset(methods)]
        assert kinds
        SCENARIOS.extend((kind, scenario, set(methods)) for kind in kinds)
        return scenario

    return register


def seen(result):
    return json.loads(result.as_numpy("SEEN")[0])


def entries(answer, key):
    """gRPC wraps what HTTP gives as a list, in a list or a map."""
    found = answer if isinstance(answer, list) else answer.get(key, [])
    return list(found.values()) if isinstance(found, dict) else found


@covers("is_server_live", "is_server_ready", "is_model_ready")
def health(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("reporter")
    assert client.is_model_ready("reporter", "1")
    assert not client.is_model_ready("reporter", "2")
    assert not client.is_model_ready("nobody")


@covers("get_server_metadata", "get_model_metadata", "get_model_config")
def descriptions(client):
    about = client.get_server_metadata()
    assert (about["name"], about["version"]) == ("inferlane", __version__)
    assert "system_shared_memory" in about["extensions"]
    assert not {"cuda_shared_memory", "trace"} & set(about["extensions"])
    model = client.get_model_metadata("reporter", "1")
    assert (model["versions"], model["platform"]) == (["1"], "python")
    assert [(each["name"], each["datatype"]) for each in model["outputs"]] == [
        ("SUM", "FP32"),
        ("SEEN", "BYTES"),
    ]
    config = client.get_model_config("reporter")
    assert config.get("config", config)["input"][2]["optional"] is True
    for method in (client.get_model_metadata, client.get_model_config):
        with client.transport.refused("NOT_FOUND", "Request for unknown model: 'nobody'"):
            method("nobody")


@covers("infer")
def inference(client):
    inputs = client.transport.inputs(A_AND_B)
    options = {"sequence_id": "s", "sequence_start": True, "priority": 1, "timeout": 10**8}
    result = client.infer("reporter", inputs, "1", request_id="a", parameters={"k": 1}, **options)
    assert result.as_numpy("SUM").tolist() == [11, 22]
    keys = ("id", "parameters", "correlation_id", "flags", "timeout")
    assert [seen(result)[key] for key in keys] == ["a", {"k": 1}, "s", 1, 10**8]
    is_grpc = client.transport.name == "grpc"
    for coding in ("gzip", "deflate"):
        sides = [""] if is_grpc else ["request_", "response_"]
        options = {f"{side}compression_algorithm": coding for side in sides}
        assert client.infer("reporter", inputs, **options).as_numpy("SUM").tolist() == [11, 22]
    with client.transport.refused("INVALID_ARGUMENT", "missing required input(s) ['B']"):
        client.infer("reporter", inputs[:1])


@covers("async_infer", only=["grpc"])
def inference_with_a_callback(client):
    results = queue.Queue()
    inputs = client.transport.inputs(A_AND_B)
    client.async_infer("reporter", inputs, lambda result, error: results.put(error or result))
    assert results.get(timeout=PATIENCE).as_numpy("SUM").tolist() == [11, 22]


@covers("async_infer", only=["http"])
def inference_in_greenlets(client):
    inputs = client.transport.inputs(A_AND_B)
    pending = [client.async_infer("reporter", inputs, request_id=name) for name in "abc"]
    assert [seen(each.get_result())["id"] for each in pending] == ["a", "b", "c"]


TWICE = {"script": "send(reply(Y=X)); send(reply(Y=X * 2), FINAL)"}


@covers("start_stream", "async_stream_infer", "stop_stream")
def stream_with_a_callback(client):
    results = []
    client.start_stream(lambda result, error: results.append(error or result))
    client.async_stream_infer("streamer", client.transport.inputs(X), parameters=TWICE)
    client.stop_stream()
    assert [result.as_numpy("Y").tolist() for result in results] == [[1, 2], [2, 4]]


@covers("stream_infer")
def stream_as_an_iterator(client):
    async def requests():
        yield {"model_name": "streamer", "inputs": client.transport.inputs(X), "parameters": TWICE}

    async def collect():
        stream = client.stream_infer(requests())
        return [error or result.as_numpy("Y").tolist() async for result, error in stream]

    assert client.run(collect()) == [[1, 2], [2, 4]]


@covers("generate_request_body", "parse_response_body")
def bodies_for_another_http_library(client):
    body, size = client.generate_request_body(client.transport.inputs(A_AND_B))
    reply = Web(client.server.http_address).infer("reporter", body, {JSON_SIZE: size})
    result = client.parse_response_body(reply.body, header_length=int(reply.headers[JSON_SIZE]))
    assert result.as_numpy("SUM").tolist() == [11, 22]


@covers("get_inference_statistics")
def statistics(client):
    def successes(*model):
        found = client.get_inference_statistics(*model)["model_stats"]
        (stats,) = [each for each in found if each["name"] == "reporter"]
        return int(stats["inference_stats"]["success"].get("count", 0))

    before = successes("reporter")
    client.infer("reporter", client.transport.inputs(A_AND_B))
    assert successes() == successes("reporter", "1") == before + 1
    with client.transport.refused("INVALID_ARGUMENT", "requested model 'nobody' is not available"):
        client.get_inference_statistics("nobody")


@covers("load_model", "unload_model", "get_model_repository_index")
def model_control(client):
    def states():
        index = entries(client.get_model_repository_index(), "models")
        return [each.get("state") for each in index if each["name"] in ("member", "whole")]

    client.load_model("whole")
    assert states() == ["READY", "READY"]
    client.unload_model("whole", unload_dependents=True)
    assert "READY" not in states()

    code = "class TritonPythonModel:\n  def execute(self, r): return [reply(Y=np.float32([7]))]"
    tensors = {
        kind: [{"name": name, "data_type": "TYPE_FP32", "dims": [-1]}]
        for kind, name in (("input", "X"), ("output", "Y"))
    }
    config = json.dumps({"backend": "python", **tensors})
    client.load_model("sent", config=config, files={"file:1/model.py": (PRELUDE + code).encode()})
    assert client.infer("sent", client.transport.inputs(X)).as_numpy("Y").tolist() == [7]
    client.unload_model("sent")
    assert not client.is_model_ready("sent")


@covers("get_log_settings", "update_log_settings")
def log_settings(client):
    def level(answer):
        if "settings" in answer:
            return answer["settings"]["log_verbose_level"]["uint32_param"]
        return answer["log_verbose_level"]

    for wanted in (2, 0):
        assert level(client.update_log_settings({"log_verbose_level": wanted})) == wanted
        assert level(client.get_log_settings()) == wanted


@covers(
    "register_system_shared_memory",
    "get_system_shared_memory_status",
    "unregister_system_shared_memory",
)
def system_shared_memory(client):
    transport = client.transport
    with shared_memory(24) as memory:
        memory.buf[8:16] = floats(1, 2).tobytes()
        client.register_system_shared_memory("r", memory.name, 16, offset=8)
        for name in ("", "r"):
            (status,) = entries(client.get_system_shared_memory_status(name), "regions")
            assert [str(status[key]) for key in ("name", "key", "offset", "byte_size")] == [
                *("r", memory.name, "8", "16")
            ]
        inputs = [transport.shared_input(name, [2], "r", 8) for name in "AB"]
        client.infer("reporter", inputs, outputs=[transport.shared_output("SUM", "r", 8, 8)])
        assert np.frombuffer(bytes(memory.buf), "f").tolist() == [0, 0, 1, 2, 2, 4]
        client.unregister_system_shared_memory("r")
        assert not entries(client.get_system_shared_memory_status(), "regions")


@covers(
    "register_cuda_shared_memory", "get_cuda_shared_memory_status", "unregister_cuda_shared_memory"
)
def cuda_shared_memory_needs_a_gpu(client):
    with client.transport.refused("INVALID_ARGUMENT", "the server has no GPU"):
        client.register_cuda_shared_memory("r", base64.b64encode(bytes(64)), 0, 8)
    assert not entries(client.get_cuda_shared_memory_status(), "regions")
    with client.transport.refused("NOT_FOUND", "Unable to find cuda shared memory region: 'r'"):
        client.get_cuda_shared_memory_status("r")
    client.unregister_cuda_shared_memory()
    client.unregister_cuda_shared_memory("r")


@covers("get_trace_settings", "update_trace_settings")
def trace_settings_are_not_supported(client):
    for model in (None, "reporter"):
        with client.transport.refused("UNIMPLEMENTED", "does not support trace settings"):
            client.get_trace_settings(model)
        with client.transport.refused("UNIMPLEMENTED", "does not support trace settings"):
            client.update_trace_settings(model, {"trace_rate": "1"})


@covers("register_plugin", "plugin", "unregister_plugin")
def plugins(client):
    def parameters():
        return seen(client.infer("reporter", client.transport.inputs(A_AND_B)))["parameters"]

    client.register_plugin(plugin := BasicAuth("a", "b"))
    assert client.plugin() is plugin
    assert list(parameters().values()) == ["Basic YTpi"]
    client.unregister_plugin()
    assert parameters() == {}


@covers("close")
def closing(client):
    assert client.is_server_live()
    client.close()
    assert Web(client.server.http_address).get("/v2/health/ready").status == 200


@pytest.mark.parametrize(
    ("kind", "scenario", "methods"),
    SCENARIOS,
    ids=[f"{scenario.__name__}-{kind}" for kind, scenario, _ in SCENARIOS],
)
def test_scenario(server, kind, scenario, methods):
    with asyncio.Runner() as runner:
        client = Driver(kind, server, runner)
        try:
            scenario(client)
            assert client.called >= methods
        finally:
            client.close()


@pytest.mark.parametrize("kind", CLIENTS)
def test_no_public_method_is_left_out(kind):
    covered = [methods for each, _, methods in SCENARIOS if each == kind]
    assert set().union(*covered) == public_methods(kind)
