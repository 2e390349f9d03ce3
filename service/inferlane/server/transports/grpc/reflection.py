"""Server reflection, v1 and v1alpha."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from inferlane.server.transports.grpc.messages import decode
from inferlane.server.transports.grpc.status import Context
from inferlane_protocol import inference_pb2, model_config_pb2

_V1ALPHA, _V1 = "grpc.reflection.v1alpha", "grpc.reflection.v1"


def handlers(services: Sequence[str], stopping: asyncio.Event) -> list[grpc.GenericRpcHandler]:
    # A pool of its own: the default one describes whatever else the process has imported.
    pool = descriptor_pool.DescriptorPool()
    for module in (model_config_pb2, inference_pb2, health_pb2, reflection_pb2):
        pool.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
    pool.Add(_v1_file())
    names = [f"{package}.ServerReflection" for package in (_V1, _V1ALPHA)]
    servicer: Any = reflection.aio.ReflectionServicer([*services, *names], _Symbols(pool))

    async def describe(requests: object, context: Context) -> None:
        async for response in servicer.ServerReflectionInfo(_until(stopping, context), context):
            await context.write(response)

    method: grpc.RpcMethodHandler[bytes, Any] = grpc.stream_stream_rpc_method_handler(
        describe, None, reflection_pb2.ServerReflectionResponse.SerializeToString
    )
    return [
        grpc.method_handlers_generic_handler(n, {"ServerReflectionInfo": method}) for n in names
    ]


class _Symbols:
    """A pool that also finds a method by its full name, as reflection promises."""

    def __init__(self, pool: descriptor_pool.DescriptorPool) -> None:
        self._pool = pool

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pool, name)

    def FindFileContainingSymbol(self, symbol: str) -> Any:
        try:
            return self._pool.FindFileContainingSymbol(symbol)
        except KeyError:
            return self._pool.FindMethodByName(symbol).containing_service.file


async def _until(
    stopping: asyncio.Event, context: Context
) -> AsyncIterator[reflection_pb2.ServerReflectionRequest]:
    """The call's requests. Tools leave the call open, which would hold the shutdown up."""
    while True:
        read, stop = asyncio.ensure_future(context.read()), asyncio.ensure_future(stopping.wait())
        try:
            await asyncio.wait((read, stop), return_when=asyncio.FIRST_COMPLETED)
        finally:
            read.cancel()
            stop.cancel()
        if stopping.is_set() or (data := read.result()) is grpc.aio.EOF:
            return
        yield await decode(reflection_pb2.ServerReflectionRequest, data, context)


def _v1_file() -> descriptor_pb2.FileDescriptorProto:
    """grpcio ships only v1alpha, from which v1 differs in nothing but its name."""
    file = descriptor_pb2.FileDescriptorProto.FromString(reflection_pb2.DESCRIPTOR.serialized_pb)
    file.name, file.package = "grpc/reflection/v1/reflection.proto", _V1
    file.ClearField("options")
    for message in file.message_type:
        for field in message.field:
            if field.type_name:
                field.type_name = field.type_name.replace(_V1ALPHA, _V1)
    for method in file.service[0].method:
        method.input_type = method.input_type.replace(_V1ALPHA, _V1)
        method.output_type = method.output_type.replace(_V1ALPHA, _V1)
    return file
