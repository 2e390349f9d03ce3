"""The request parameter `inferlane.typed_contents`."""

import grpc
import pytest

from inferlane_protocol import inference_pb2 as pb
from inferlane_protocol.inference_pb2_grpc import GRPCInferenceServiceStub
from tests.support.models import out

# The datatype and its values, then the datatype and field in which they arrive.
CASES = {
    "BOOL": ([True, False], "BOOL", "bool_contents"),
    "INT8": ([-128, 127], "INT8", "int_contents"),
    "INT64": ([-(1 << 63)], "INT64", "int64_contents"),
    "UINT16": ([65535], "UINT16", "uint_contents"),
    "UINT64": ([(1 << 64) - 1], "UINT64", "uint64_contents"),
    "FP16": ([0.5, -2], "FP32", "fp32_contents"),
    "FP32": ([1.5], "FP32", "fp32_contents"),
    "FP64": ([0.1], "FP64", "fp64_contents"),
    "BYTES": ([b"", b"\xff\x00"], "BYTES", "bytes_contents"),
}


def build(repository):
    code = f"""
    def dtype(name):
        return object if name == "BYTES" else name.lower().replace("fp", "float")

    class TritonPythonModel:
        def execute(self, requests):
            assert requests[0].parameters() == "{{}}"
            arrays = {{name: np.array(case[0], dtype(name)) for name, case in {CASES}.items()}}
            return [reply(**arrays, EMPTY=np.zeros(0, np.int32))]
    """
    repository.add("all", code, "".join(out(name, name) for name in CASES) + out("EMPTY", "INT32"))


@pytest.fixture
def stub(server):
    with grpc.insecure_channel(server.address) as channel:
        yield GRPCInferenceServiceStub(channel)


def asking(**value):
    return pb.ModelInferRequest(model_name="all", parameters={"inferlane.typed_contents": value})


def test_only_the_request_that_asks_gets_typed_contents(stub):
    requests = [asking(bool_param=True), asking(bool_param=False)]
    streamed = [message.infer_response for message in stub.ModelStreamInfer(iter(requests))]
    for typed, raw in (streamed, map(stub.ModelInfer, requests)):
        assert not typed.raw_output_contents
        assert len(raw.raw_output_contents) == len(typed.outputs) == len(CASES) + 1
        assert {
            output.name: (list(values), output.datatype, field.name)
            for output in typed.outputs
            for field, values in output.contents.ListFields()
        } == CASES


def test_it_must_be_a_bool(stub):
    with pytest.raises(grpc.RpcError, match="typed_contents' parameter, expected a bool"):
        stub.ModelInfer(asking(string_param="true"))
