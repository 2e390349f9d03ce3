"""The lists on the compatibility page are those in the source."""

import grpc

from inferlane.cli import triton_flags
from inferlane.server.repository.config import support
from inferlane_protocol import inference_pb2
from tests.differential import page
from tests.differential.peer import Failed, Peer


def test_config_fields():
    assert page.names("Config fields", "Warning") == set(support._IGNORED)
    assert page.names("Config fields", "Refused") == set(support._REFUSED)


def test_flags():
    assert page.names("Flags", "Warning") == {f"--{flag}" for flag in triton_flags._IGNORED}
    assert page.names("Flags", "Refused") == {f"--{flag}" for flag in triton_flags._REFUSED}


def test_methods(serve):
    methods = inference_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods
    server = serve()
    with grpc.insecure_channel(server.address) as channel:
        peer = Peer(channel, server.http_address, server.metrics_address)
        answers = {each.name: peer.call(each.name) for each in methods if not each.server_streaming}
    assert page.names("RPCs that are not implemented", "") == {
        name
        for name, answer in answers.items()
        if isinstance(answer, Failed) and answer.code == "UNIMPLEMENTED"
    }
