"""A caller that leaves in the middle of a load."""

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.support.gates import wait_for_line


def give_up_on_load(server, name, line):
    """Once the model has printed `line`. A deadline could pass before the load had begun."""
    with grpc.insecure_channel(server.address) as channel:
        load = service_pb2_grpc.GRPCInferenceServiceStub(channel).RepositoryModelLoad
        call = load.future(service_pb2.RepositoryModelLoadRequest(model_name=name))
        wait_for_line(server, f"[{name}] {line}")
        assert call.cancel()
