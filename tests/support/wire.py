"""Builds and reads protocol messages directly, so that they can be as wrong as a test likes."""

import json
import queue

import grpc
import numpy as np
import pytest
from tritonclient.utils import (
    deserialize_bytes_tensor,
    np_to_triton_dtype,
    serialize_byte_tensor,
    triton_to_np_dtype,
)

from inferlane_protocol import inference_pb2 as pb
from tests.support.server import PATIENCE

_CHOICES = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}


def request(model, inputs=(), outputs=(), parameters=None, **fields):
    """`inputs` maps names to arrays or to (datatype, shape, data); a list of pairs may repeat.

    `data` is raw bytes, a dict of typed contents, or None.
    """
    message = pb.ModelInferRequest(model_name=model, **fields)
    for name, value in inputs.items() if isinstance(inputs, dict) else inputs:
        datatype, shape, data = value if isinstance(value, tuple) else _encode(value)
        contents = data if isinstance(data, dict) else None
        message.inputs.add(name=name, datatype=datatype, shape=shape, contents=contents)
        if isinstance(data, bytes):
            message.raw_input_contents.append(data)
    for output in outputs:
        message.outputs.add(**output if isinstance(output, dict) else {"name": output})
    for key, value in (parameters or {}).items():
        choice = value if isinstance(value, dict) else {_CHOICES[type(value)]: value}
        message.parameters[key].CopyFrom(pb.InferParameter(**choice))
    return message


def _encode(array):
    datatype = np_to_triton_dtype(array.dtype)
    if datatype == "BYTES" and array.size:
        return datatype, array.shape, serialize_byte_tensor(array).item()
    return datatype, array.shape, array.tobytes()


def raw_outputs(response):
    """(datatype, shape, bytes) by name."""
    pairs = zip(response.outputs, response.raw_output_contents, strict=True)
    return {tensor.name: (tensor.datatype, list(tensor.shape), data) for tensor, data in pairs}


def values(response):
    """The outputs by name, as nested lists."""

    def decode(datatype, data):
        if datatype == "BYTES":
            return deserialize_bytes_tensor(data)
        return np.frombuffer(data, triton_to_np_dtype(datatype))

    return {
        name: decode(datatype, data).reshape(shape).tolist()
        for name, (datatype, shape, data) in raw_outputs(response).items()
    }


def json_in(response, output="SEEN"):
    """The first element of a BYTES output, read as JSON."""
    return json.loads(deserialize_bytes_tensor(raw_outputs(response)[output][2])[0])


def parameters(message):
    return {
        key: getattr(value, value.WhichOneof("parameter_choice"))
        for key, value in message.parameters.items()
    }


def failure(method, message, **options):
    """The code and the details with which a call fails."""
    with pytest.raises(grpc.RpcError) as caught:
        method(message, timeout=PATIENCE, **options)
    return caught.value.code(), caught.value.details()


class OpenStream:
    """A context manager over a ModelStreamInfer call. Iterate over it for the responses."""

    def __init__(self, stub, **options):
        self._unsent = queue.SimpleQueue()
        unsent = iter(self._unsent.get, None)
        self.call = stub.ModelStreamInfer(unsent, timeout=PATIENCE, **options)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.half_close()
        self.call.cancel()

    def __iter__(self):
        return self

    def __next__(self):
        return next(self.call)

    def send(self, *messages):
        for message in messages:
            self._unsent.put(message)

    def half_close(self):
        self._unsent.put(None)
