"""The defaults and limits of gRPC that would otherwise catch a client out."""

import time

import grpc
import numpy as np
import pytest
from grpc import StatusCode

from inferlane_protocol import inference_pb2 as pb
from inferlane_protocol.inference_pb2_grpc import GRPCInferenceServiceStub
from tests.server.transports.grpc.models import X, add_puppet, returning, running
from tests.support import wire
from tests.support.server import PATIENCE, Server


def build(repository):
    add_puppet(repository)
    repository.add("add_one")


def test_messages_may_pass_four_mebibytes(grpc_create_channel):
    x = np.arange(5 << 20, dtype=np.float32)
    request = wire.request("add_one", {"X": x})
    with grpc_create_channel(options=[("grpc.max_receive_message_length", -1)]) as channel:
        stub = GRPCInferenceServiceStub(channel)
        (streamed,) = stub.ModelStreamInfer(iter([request]), PATIENCE)
        for response in (stub.ModelInfer(request, PATIENCE), streamed.infer_response):
            assert np.array_equal(np.frombuffer(response.raw_output_contents[0], "f"), x + 1)


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_a_request_may_be_compressed(grpc_stub, compression):
    request = wire.request("add_one", {"X": np.zeros(10_000, "f")})
    response = grpc_stub.ModelInfer(request, compression=compression)
    assert wire.values(response) == {"Y": [1] * 10_000}


def test_a_stream_may_mix_compressed_and_plain_requests(grpc_stub):
    sizes = [100_000, 1, 10_000]  # gRPC does not compress what would not shrink
    requests = (wire.request("add_one", {"X": np.arange(size, dtype="f")}) for size in sizes)
    answers = grpc_stub.ModelStreamInfer(requests, PATIENCE, compression=grpc.Compression.Gzip)
    assert [wire.values(each.infer_response)["Y"][-1] for each in answers] == sizes


@pytest.mark.parametrize("size", [12_000, 64 << 10])
def test_metadata_may_be_as_long_as_an_http_header(grpc_stub, size):
    for _ in range(20):  # near its limit, gRPC refuses at random
        assert grpc_stub.ServerLive(pb.ServerLiveRequest(), metadata=[("long", "a" * size)]).live


@pytest.mark.parametrize("character", ["a", "%", "\n", "é", "語", "🙂"])
def test_a_long_error_is_cut_so_that_its_status_arrives(grpc_stub, character):
    request = returning(f"error({character!r} * 100_000, 'NOT_FOUND')")
    code, details = wire.failure(grpc_stub.ModelInfer, request)
    assert code is StatusCode.NOT_FOUND
    assert details.startswith(character * 300)
    assert details.endswith("(cut short)")


def test_a_long_error_fits_in_a_streams_message(grpc_stub):
    (message,) = grpc_stub.ModelStreamInfer(iter([returning("error('語' * (5 << 20))")]), PATIENCE)
    assert message.error_message.startswith("語" * 10_000)


def test_a_long_name_is_still_not_found(grpc_stub):
    code, _ = wire.failure(grpc_stub.ModelInfer, wire.request("語" * 100_000))
    assert code is StatusCode.NOT_FOUND


@pytest.mark.parametrize(
    ("text", "arrives"),
    [("100% é語🙂\nnext", "100% é語🙂\nnext"), ("caf\udce9", "caf\\udce9"), ("a\0b", "a\\0b")],
    ids=["non-ASCII", "surrogate", "NUL"],
)
def test_unusual_characters_arrive_in_the_details(grpc_stub, text, arrives):
    request = running(f"raise OSError({text!a})", "puppet")
    code, details = wire.failure(grpc_stub.ModelInfer, request)
    assert code is StatusCode.INTERNAL
    assert details.endswith(f"OSError: {arrives}")


def test_a_surrogate_arrives_in_a_streams_message(grpc_stub):
    request = running("raise OSError('caf\\udce9')", "puppet")
    (message,) = grpc_stub.ModelStreamInfer(iter([request]), PATIENCE)
    assert message.error_message.endswith("caf\\udce9")


@pytest.mark.slow
def test_a_client_may_ping_during_a_quiet_call(server, grpc_create_channel):
    options = [("grpc.keepalive_time_ms", 1000), ("grpc.http2.max_pings_without_data", 0)]
    with grpc_create_channel(options=options) as channel:
        request = running("wait_for_file('pinged'); result = [reply(Y=X)]", "puppet")
        call = GRPCInferenceServiceStub(channel).ModelInfer.future(request, PATIENCE)
        time.sleep(6)  # by default the connection is dropped at the fourth or fifth ping
        server.repository.touch("puppet", "pinged")
        assert wire.values(call.result()) == {"Y": [1, 2]}


@pytest.mark.slow
def test_a_burst_of_calls_is_answered_in_full(grpc_stub):
    request = wire.request("add_one", X)
    calls = [grpc_stub.ModelInfer.future(request, PATIENCE) for _ in range(2000)]
    assert {call.code() for call in calls} == {StatusCode.OK}


def test_cancelling_a_unary_call_reaches_the_model(server, grpc_stub):
    script = """
print("watching for a cancel")
while not request.is_cancelled(): time.sleep(0.005)
print("saw the cancel")
result = [reply(Y=X)]
"""
    call = grpc_stub.ModelInfer.future(running(script, "puppet"), PATIENCE)
    server.wait_for_log("watching for a cancel")
    assert grpc_stub.ServerLive(pb.ServerLiveRequest()).live
    call.cancel()
    server.wait_for_log("saw the cancel")
    assert wire.values(grpc_stub.ModelInfer(returning("reply(Y=X)"))) == {"Y": [1, 2]}


@pytest.mark.parametrize("kind", ["grpc", "http"])
def test_a_second_server_cannot_share_a_port(server, kind):
    address = server.address if kind == "grpc" else server.http_address
    with Server(server.repository.path, f"--{kind}-port={address.split(':')[1]}") as second:
        assert second.wait() == 1
        assert f"on {address}" in second.log
        assert f"--{kind}-port" in second.log
