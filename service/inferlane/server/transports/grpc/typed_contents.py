"""Rewrites a response with typed `contents`, which grpcurl prints as numbers."""

from inferlane.core import elements, strings
from inferlane.core.datatypes import BYTES
from inferlane.server.transports.grpc.requests import CONTENTS
from inferlane_protocol.inference_pb2 import ModelInferResponse, ModelStreamInferResponse


def unary(data: bytes) -> bytes:
    message = ModelInferResponse.FromString(data)
    _move(message)
    return message.SerializeToString()


def streamed(data: bytes) -> bytes:
    message = ModelStreamInferResponse.FromString(data)
    _move(message.infer_response)
    return message.SerializeToString()


def _move(message: ModelInferResponse) -> None:
    for output, raw in zip(message.outputs, message.raw_output_contents, strict=True):
        datatype = output.datatype
        values = strings.unpack(raw) if datatype == BYTES else elements.unpack(datatype, raw)
        # The 16-bit floats have no field, and a response cannot be partly raw.
        if raw and datatype not in CONTENTS:
            output.datatype = "FP32"
        if values:
            getattr(output.contents, CONTENTS[output.datatype][0]).extend(values)
    message.ClearField("raw_output_contents")
