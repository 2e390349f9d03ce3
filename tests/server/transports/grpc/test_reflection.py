"""A client with no .proto at hand can find out everything and make calls."""

import json
import queue
import subprocess

import grpc
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest, ServerReflectionResponse

from inferlane_protocol import inference_pb2
from tests.server.transports.grpc.models import add_streamer
from tests.support.programs import require
from tests.support.server import PATIENCE

SERVICE = "inference.GRPCInferenceService"
SERVICES = {
    SERVICE: "ModelStreamInfer",
    "grpc.health.v1.Health": "Watch",
    "grpc.reflection.v1.ServerReflection": "ServerReflectionInfo",
    "grpc.reflection.v1alpha.ServerReflection": "ServerReflectionInfo",
}
X = {"name": "X", "datatype": "FP32", "shape": [1], "contents": {"fp32_contents": [1]}}
ONE, TWO = "AACAPw==", "AAAAQA=="  # as FP32 in base64


def build(repository):
    repository.add("add_one")
    add_streamer(repository)


def reflection(channel, version):
    return channel.stream_stream(
        f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo",
        ServerReflectionRequest.SerializeToString,
        ServerReflectionResponse.FromString,
    )


@pytest.fixture(params=["v1", "v1alpha"])
def ask(request, grpc_channel):
    def ask(*questions):
        requests = [ServerReflectionRequest(**question) for question in questions]
        return list(reflection(grpc_channel, request.param)(iter(requests), PATIENCE))

    return ask


def described(response):
    """A pool of nothing but the files in the response."""
    pool = descriptor_pool.DescriptorPool()
    for file in reversed(response.file_descriptor_response.file_descriptor_proto):
        pool.Add(descriptor_pb2.FileDescriptorProto.FromString(file))
    return pool


def test_every_service_is_listed(ask):
    (response,) = ask({"list_services": ""})
    assert {service.name for service in response.list_services_response.service} == set(SERVICES)


@pytest.mark.parametrize(("service", "method"), SERVICES.items())
def test_every_service_is_described_with_all_that_it_imports(ask, service, method):
    (response,) = ask({"file_containing_symbol": service})
    assert method in described(response).FindServiceByName(service).methods_by_name


@pytest.mark.parametrize("symbol", ["inference.ModelInferRequest", f"{SERVICE}.ModelInfer"])
def test_the_description_is_our_own_contract(ask, symbol):
    ours = inference_pb2.DESCRIPTOR
    for response in ask({"file_containing_symbol": symbol}, {"file_by_filename": ours.name}):
        assert described(response).FindFileByName(ours.name).serialized_pb == ours.serialized_pb


def test_an_unknown_symbol_does_not_end_the_call(ask):
    unknown, listing = ask({"file_containing_symbol": "no.Such"}, {"list_services": ""})
    assert unknown.error_response.error_code == grpc.StatusCode.NOT_FOUND.value[0]
    assert listing.list_services_response.service


def test_a_call_left_open_does_not_hold_the_shutdown_up(repository, serve):
    repository.add("add_one")
    server = serve("--exit-timeout-secs=1000")
    unsent = queue.SimpleQueue()
    unsent.put(ServerReflectionRequest(list_services=""))
    with grpc.insecure_channel(server.address) as channel:
        call = reflection(channel, "v1")(iter(unsent.get, None))
        try:
            next(call)
            assert server.stop() == 0
        finally:
            unsent.put(None)
    assert "Traceback" not in server.log


@pytest.fixture
def grpcurl(server, tmp_path):
    def run(*words, messages=()):
        command = [require("grpcurl"), "-plaintext", *(["-d", "@"] if messages else [])]
        return subprocess.run(
            [*command, server.address, *words],
            input="".join(map(json.dumps, messages)),
            stdout=subprocess.PIPE,
            text=True,
            cwd=tmp_path,
            timeout=PATIENCE,
            check=True,
        ).stdout

    return run


@pytest.mark.external
def test_grpcurl_lists_and_describes(grpcurl):
    assert set(grpcurl("list").split()) == set(SERVICES)
    assert f"{SERVICE}.ModelInfer" in grpcurl("list", SERVICE).split()
    assert "rpc ModelStreamInfer ( stream .inference.ModelInferRequest )" in grpcurl("describe")
    assert "int32 max_batch_size = 4;" in grpcurl("describe", "inference.ModelConfig")


@pytest.mark.external
def test_grpcurl_makes_unary_calls(grpcurl):
    assert json.loads(grpcurl("grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    answer = grpcurl(f"{SERVICE}/ModelInfer", messages=[{"model_name": "add_one", "inputs": [X]}])
    assert json.loads(answer)["raw_output_contents"] == [TWO]


@pytest.mark.external
def test_grpcurl_streams(grpcurl):
    script = {"string_param": "send(reply(Y=X)); send(reply(Y=X + 1), FINAL)"}
    message = {"model_name": "streamer", "inputs": [X], "parameters": {"script": script}}
    printed = grpcurl(f"{SERVICE}/ModelStreamInfer", messages=[message, message])
    answers = json.loads("[" + printed.replace("}\n{", "},{") + "]")
    assert [a["infer_response"]["raw_output_contents"] for a in answers] == [[ONE], [TWO]] * 2
