"""gRPC, for asyncio."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterator
from typing import TYPE_CHECKING

import grpc

from inferlane_client import _grpc_wire as wire
from inferlane_client._endpoint import Endpoint
from inferlane_client._errors import Cancelled, InvalidRequest
from inferlane_client._messages import ModelMetadata, Options, Reply, Request
from inferlane_protocol import inference_pb2 as pb
from inferlane_protocol.inference_pb2_grpc import GRPCInferenceServiceStub

if TYPE_CHECKING:
    from inferlane_protocol.inference_pb2_grpc import GRPCInferenceServiceAsyncStub


@contextlib.contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        with wire.translate_errors():
            yield
    except asyncio.CancelledError:
        # gRPC raises this too when another task closes the call, which must not end this task.
        task = asyncio.current_task()
        if task is None or task.cancelling():
            raise
        raise Cancelled("the call has been closed") from None


class AsyncGrpcTransport:
    def __init__(self, endpoint: Endpoint) -> None:
        target, options = wire.target(endpoint), wire.channel_options(endpoint)
        if endpoint.tls:
            self._channel = grpc.aio.secure_channel(target, wire.credentials(endpoint.tls), options)
        else:
            self._channel = grpc.aio.insecure_channel(target, options)
        self._stub = GRPCInferenceServiceStub(self._channel)

    async def ready_models(self, options: Options) -> list[str]:
        with _translate_errors():
            asked = pb.RepositoryIndexRequest(ready=True)
            call = self._stub.RepositoryIndex(asked, **wire.call_options(options))
            return wire.read_index(await call)

    async def metadata(self, name: str, version: str, options: Options) -> ModelMetadata:
        with _translate_errors():
            asked = pb.ModelMetadataRequest(name=name, version=version)
            call = self._stub.ModelMetadata(asked, **wire.call_options(options))
            return wire.read_metadata(await call)

    async def infer(self, request: Request) -> Reply:
        with _translate_errors():
            options = wire.call_options(request.options)
            return wire.read(await self._stub.ModelInfer(wire.write(request), **options))

    async def stream(self, request: Request) -> AsyncGenerator[Reply, None]:
        message = wire.write(request)
        duplex = Duplex(self._stub, request.options, wire.ERRORS_END_THE_STREAM)
        try:
            await duplex.write(message)
            await duplex.finish()
            while reply := await duplex.receive():
                yield reply
        finally:
            duplex.cancel()

    def duplex(self, options: Options) -> "Duplex":
        return Duplex(self._stub, options)

    async def close(self) -> None:
        await self._channel.close()


class Duplex:
    def __init__(
        self, stub: "GRPCInferenceServiceAsyncStub", options: Options, *headers: tuple[str, str]
    ) -> None:
        self._call = stub.ModelStreamInfer(None, **wire.call_options(options, *headers))
        self._writing = asyncio.Lock()  # gRPC loses messages if writes overlap
        self._is_finished = False

    async def send(self, request: Request) -> None:
        await self.write(wire.write(request, wants_final=True))

    async def write(self, message: pb.ModelInferRequest) -> None:
        async with self._writing:
            if self._is_finished:
                raise InvalidRequest("the session has been finished or closed")
            with _translate_errors():
                try:
                    await self._call.write(message)
                except asyncio.InvalidStateError:
                    code, details = await self._call.code(), await self._call.details()
                    raise wire.to_error(code, details) from None

    async def finish(self) -> None:
        async with self._writing:
            self._is_finished = True
            with _translate_errors():
                await self._call.done_writing()

    async def receive(self) -> Reply | None:
        with _translate_errors():
            message = await self._call.read()
        if isinstance(message, pb.ModelStreamInferResponse):
            return wire.read_streamed(message)
        return None

    def cancel(self) -> None:
        self._is_finished = True
        self._call.cancel()
