"""The standard gRPC health service, and the probes on the HTTP port."""

import contextlib
import http.client
import json

import grpc
import pytest
from grpc import StatusCode
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from inferlane_protocol import inference_pb2 as pb
from inferlane_protocol.inference_pb2_grpc import GRPCInferenceServiceStub
from tests.server.transports.grpc.models import X
from tests.support import wire
from tests.support.models import ADD_ONE
from tests.support.server import PATIENCE

SERVICE = "inference.GRPCInferenceService"
SERVING, NOT_SERVING = HealthCheckResponse.SERVING, HealthCheckResponse.NOT_SERVING

MOODY = f"""{ADD_ONE}
    def is_ready(self):
        return not (HERE / "unwell").exists()
"""
SLOW = f"""{ADD_ONE}
    def initialize(self, args):
        wait_for_file("load")
"""


def build(repository):
    repository.add("steady")
    repository.add("moody", MOODY)


@pytest.fixture(scope="module")
def grpc_stub_cls():
    return HealthStub


def check(health, name):
    return health.Check(HealthCheckRequest(service=name), PATIENCE).status


def watch(health, name):
    call = health.Watch(HealthCheckRequest(service=name), PATIENCE)
    return (response.status for response in call)


def fetch(server, path, method="GET"):
    connection = http.client.HTTPConnection(server.http_address, timeout=PATIENCE)
    with contextlib.closing(connection):
        connection.request(method, path)
        response = connection.getresponse()
        return response.status, response.read()


@pytest.mark.parametrize("name", ["", SERVICE, "steady", "moody"])
def test_the_server_the_service_and_each_model_are_serving(grpc_stub, name):
    assert check(grpc_stub, name) == next(watch(grpc_stub, name)) == SERVING


def test_an_unknown_name_fails_a_check_but_not_a_watch(grpc_stub):
    code, details = wire.failure(grpc_stub.Check, HealthCheckRequest(service="nobody"))
    assert code is StatusCode.NOT_FOUND
    assert "'nobody'" in details
    assert next(watch(grpc_stub, "nobody")) == HealthCheckResponse.SERVICE_UNKNOWN


def test_health_follows_a_models_own_readiness(server, grpc_stub):
    watches = [watch(grpc_stub, name) for name in ("", "moody")]
    assert list(map(next, watches)) == [SERVING] * 2
    unwell = server.repository.path / "moody/1/unwell"
    unwell.touch()
    try:
        assert list(map(next, watches)) == [NOT_SERVING] * 2
        assert check(grpc_stub, "steady") == SERVING
        assert fetch(server, "/v2/health/ready") == (400, b"")
    finally:
        unwell.unlink()
    assert list(map(next, watches)) == [SERVING] * 2


@pytest.mark.parametrize("method", ["GET", "HEAD"])
@pytest.mark.parametrize("probe", ["live", "ready"])
def test_http_probes_are_empty(server, probe, method):
    assert fetch(server, f"/v2/health/{probe}", method) == (200, b"")


@pytest.mark.parametrize(
    ("method", "path", "expected"), [("POST", "/v2/health/live", 405), ("GET", "/nothing", 404)]
)
def test_other_http_requests_are_told_what_is_served(server, method, path, expected):
    status, body = fetch(server, path, method)
    assert status == expected
    assert "/v2/health/live" in json.loads(body)["error"]


def test_from_loading_to_stopping(repository, serve):
    repository.add("slow", SLOW)
    repository.add("quick")
    server = serve("--exit-timeout-secs=1000", wait=False)
    with grpc.insecure_channel(server.address) as channel:
        health, stub = HealthStub(channel), GRPCInferenceServiceStub(channel)
        assert SERVING in watch(health, "quick")
        watches = [watch(health, name) for name in ("", SERVICE, "slow")]
        assert list(map(next, watches)) == [NOT_SERVING] * 3
        assert [check(health, name) for name in ("", SERVICE, "slow")] == [NOT_SERVING] * 3
        assert [fetch(server, f"/v2/health/{p}")[0] for p in ("live", "ready")] == [200, 400]
        assert stub.ServerLive(pb.ServerLiveRequest()).live
        assert not stub.ServerReady(pb.ServerReadyRequest()).ready
        assert not stub.ModelReady(pb.ModelReadyRequest(name="slow")).ready
        index = stub.RepositoryIndex(pb.RepositoryIndexRequest()).models
        assert {model.name: model.state for model in index} == {"quick": "READY", "slow": "LOADING"}
        assert wire.failure(stub.ModelInfer, wire.request("slow", X))[0] is StatusCode.UNAVAILABLE
        assert wire.values(stub.ModelInfer(wire.request("quick", X))) == {"Y": [2, 3]}

        repository.touch("slow", "load")
        assert list(map(next, watches)) == [SERVING] * 3
        assert fetch(server, "/v2/health/ready")[0] == 200

        # Neither the watches nor an idle stream may hold the server for its whole timeout.
        with wire.OpenStream(stub) as idle:
            idle.send(wire.request("quick", X))
            next(idle)
            assert server.stop() == 0
            assert idle.call.code() is StatusCode.UNAVAILABLE
        assert list(map(list, watches)) == [[NOT_SERVING]] * 3


def test_a_model_that_failed_to_load_is_not_serving(repository, serve):
    repository.add("broken", "raise RuntimeError")
    server = serve("--exit-on-error=false")
    with grpc.insecure_channel(server.address) as channel:
        assert [check(HealthStub(channel), name) for name in ("", "broken")] == [NOT_SERVING] * 2
    assert [fetch(server, f"/v2/health/{p}")[0] for p in ("live", "ready")] == [200, 400]
