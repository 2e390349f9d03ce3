"""Calls each quickstart model. Usage: python client.py [HOST:PORT]"""

import sys

import grpc
import numpy as np

from inferlane_protocol.inference_pb2 import ModelInferRequest
from inferlane_protocol.inference_pb2_grpc import GRPCInferenceServiceStub

TEXT = "Hello from inferlane"


def request_for(model):
    request = ModelInferRequest(model_name=model)
    tensor = request.inputs.add(name="TEXT", datatype="BYTES", shape=[1])
    tensor.contents.bytes_contents.append(TEXT.encode())
    return request


def value_of(response):
    data = response.raw_output_contents[0]
    if response.outputs[0].datatype == "BYTES":
        return data[4:].decode()  # a string follows its length
    return np.frombuffer(data, np.int32).item()


def main(address="localhost:8001"):
    with grpc.insecure_channel(address) as channel:
        stub = GRPCInferenceServiceStub(channel)
        print("count_letters:", value_of(stub.ModelInfer(request_for("count_letters"))))
        for model in ("split_words", "word_lengths"):
            for message in stub.ModelStreamInfer(iter([request_for(model)])):
                print(f"{model}:", message.error_message or value_of(message.infer_response))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except grpc.RpcError as error:
        sys.exit(f"{error.code().name}: {error.details()}")
