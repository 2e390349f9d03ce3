"""Points pytest-grpc's `grpc_channel` and `grpc_stub` at the real server.

Its own `grpc_server` is a synchronous one, which cannot run our async handlers.
"""

import pytest

from inferlane_protocol.inference_pb2_grpc import GRPCInferenceServiceStub


@pytest.fixture(scope="module")
def grpc_server(server):
    return server


@pytest.fixture(scope="module")
def grpc_addr(server):
    return server.address


@pytest.fixture(scope="module")
def grpc_stub_cls():
    return GRPCInferenceServiceStub
