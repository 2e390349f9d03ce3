"""The gRPC messages, statuses and channel settings."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import grpc
import numpy as np

from inferlane_client import _errors
from inferlane_client._arrays import BYTES, DTYPES, to_tensor
from inferlane_client._endpoint import Endpoint, Tls, read_pem
from inferlane_client._messages import (
    ModelMetadata,
    Options,
    Parameter,
    Reply,
    Request,
    Tensor,
    TensorMetadata,
    tensor_parameter,
)
from inferlane_protocol import inference_pb2 as pb

# With this header, a stream's first error comes as a gRPC status with a code, not as bare text.
ERRORS_END_THE_STREAM = ("triton_grpc_error", "true")

_FINAL = "triton_final_response"
_MAX_MESSAGE_BYTES = (1 << 31) - 1
_ERRORS: dict[grpc.StatusCode, type[_errors.RemoteError]] = {
    grpc.StatusCode.CANCELLED: _errors.Cancelled,
    grpc.StatusCode.DEADLINE_EXCEEDED: _errors.DeadlineExceeded,
    grpc.StatusCode.INVALID_ARGUMENT: _errors.InvalidRequest,
    grpc.StatusCode.NOT_FOUND: _errors.NotFound,
    grpc.StatusCode.PERMISSION_DENIED: _errors.AccessDenied,
    grpc.StatusCode.RESOURCE_EXHAUSTED: _errors.Unavailable,
    grpc.StatusCode.UNAUTHENTICATED: _errors.AccessDenied,
    grpc.StatusCode.UNAVAILABLE: _errors.Unavailable,
    grpc.StatusCode.UNIMPLEMENTED: _errors.Unsupported,
}


def target(endpoint: Endpoint) -> str:
    """Names the resolver, or gRPC would take a host called `unix` or `dns` for one."""
    return f"dns:///{endpoint.address}"


def channel_options(endpoint: Endpoint) -> list[tuple[str, Any]]:
    options: list[tuple[str, Any]] = [
        ("grpc.max_receive_message_length", _MAX_MESSAGE_BYTES),
        # By default a channel stays away from a restarted server for up to two minutes, and a new
        # channel inherits the wait of an old one.
        ("grpc.max_reconnect_backoff_ms", 2000),
        ("grpc.use_local_subchannel_pool", 1),
    ]
    if endpoint.tls and endpoint.tls.server_name:
        options.append(("grpc.ssl_target_name_override", endpoint.tls.server_name))
    return options


def credentials(tls: Tls) -> grpc.ChannelCredentials:
    return grpc.ssl_channel_credentials(*map(read_pem, (tls.ca_file, tls.key_file, tls.cert_file)))


def call_options(options: Options, *headers: tuple[str, str]) -> dict[str, Any]:
    return {"timeout": options.timeout, "metadata": (*options.headers.items(), *headers)}


def to_error(code: grpc.StatusCode, details: str | None) -> _errors.RemoteError:
    if code is grpc.StatusCode.OK:
        return _errors.Unavailable("the server has ended the session")
    return _ERRORS.get(code, _errors.ModelError)(details or code.name)


@contextlib.contextmanager
def translate_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise to_error(error.code(), error.details()) from None


def read_index(index: pb.RepositoryIndexResponse) -> list[str]:
    return [model.name for model in index.models if model.state == "READY"]


def read_metadata(message: pb.ModelMetadataResponse) -> ModelMetadata:
    inputs, outputs = (
        tuple(TensorMetadata(t.name, t.datatype, tuple(t.shape)) for t in tensors)
        for tensors in (message.inputs, message.outputs)
    )
    return ModelMetadata(message.name, message.platform, inputs, outputs)


def write(request: Request, *, wants_final: bool = False) -> pb.ModelInferRequest:
    size = sum(len(tensor.data) for tensor in request.inputs)
    if size > _MAX_MESSAGE_BYTES - (1 << 20):
        raise _errors.InvalidRequest(f"a gRPC request holds under 2 GiB, got {size} bytes")
    message = pb.ModelInferRequest(
        model_name=request.model.name, model_version=request.version, id=request.id
    )
    for tensor in request.inputs:
        message.inputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
        message.raw_input_contents.append(bytes(tensor.data))
    for name in request.options.outputs:
        message.outputs.add(name=name)
    for key, value in request.options.parameters.items():
        parameter = message.parameters[key]
        if isinstance(value, bool):
            parameter.bool_param = value
        elif isinstance(value, str):
            parameter.string_param = value
        elif isinstance(value, float):
            parameter.double_param = value
        elif value < 1 << 63:
            parameter.int64_param = value
        else:
            parameter.uint64_param = value
    if wants_final:
        message.parameters["triton_enable_empty_final_response"].bool_param = True
    return message


def read(message: pb.ModelInferResponse) -> Reply:
    raw = iter(message.raw_output_contents)
    outputs = [_tensor(output, next(raw, None)) for output in message.outputs]
    parameters = _parameters(message.parameters)
    for output in message.outputs:
        for key, value in _parameters(output.parameters).items():
            parameters[tensor_parameter(key, output.name)] = value
    return Reply(outputs, parameters, message.id, bool(parameters.pop(_FINAL, True)))


def read_streamed(message: pb.ModelStreamInferResponse) -> Reply:
    reply = read(message.infer_response)
    if not message.error_message:
        return reply
    # A request that the server refused has no model name, and no code to say why it was refused.
    kind = _errors.ModelError if message.infer_response.model_name else _errors.RemoteError
    return reply._replace(error=kind(message.error_message))


def _parameters(given: Mapping[str, pb.InferParameter]) -> dict[str, Parameter]:
    return {
        key: getattr(parameter, kind)
        for key, parameter in given.items()
        if (kind := parameter.WhichOneof("parameter_choice"))
    }


def _tensor(output: pb.ModelInferResponse.InferOutputTensor, raw: bytes | None) -> Tensor:
    if raw is None and output.datatype in (*DTYPES, BYTES):  # as some other v2 servers answer
        values = [value for _, field in output.contents.ListFields() for value in field]
        array = np.array(values, DTYPES.get(output.datatype, object))
        raw = bytes(to_tensor(output.name, output.datatype, array).data)
    return Tensor(output.name, output.datatype, tuple(output.shape), raw or b"")
