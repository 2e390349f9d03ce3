"""gRPC, blocking."""

import threading
from collections import deque
from collections.abc import Generator, Iterator

import grpc

from inferlane_client import _grpc_wire as wire
from inferlane_client._endpoint import Endpoint
from inferlane_client._errors import Cancelled, InvalidRequest
from inferlane_client._messages import ModelMetadata, Options, Reply, Request
from inferlane_protocol import inference_pb2 as pb
from inferlane_protocol.inference_pb2_grpc import GRPCInferenceServiceStub

_MAX_UNSENT = 8


class GrpcTransport:
    def __init__(self, endpoint: Endpoint) -> None:
        target, options = wire.target(endpoint), wire.channel_options(endpoint)
        if endpoint.tls:
            self._channel = grpc.secure_channel(target, wire.credentials(endpoint.tls), options)
        else:
            self._channel = grpc.insecure_channel(target, options)
        self._open_stub: GRPCInferenceServiceStub | None = GRPCInferenceServiceStub(self._channel)

    @property
    def _stub(self) -> GRPCInferenceServiceStub:
        if self._open_stub is None:
            raise Cancelled("the client has been closed")
        return self._open_stub

    def ready_models(self, options: Options) -> list[str]:
        with wire.translate_errors():
            asked = pb.RepositoryIndexRequest(ready=True)
            return wire.read_index(self._stub.RepositoryIndex(asked, **wire.call_options(options)))

    def metadata(self, name: str, version: str, options: Options) -> ModelMetadata:
        with wire.translate_errors():
            asked = pb.ModelMetadataRequest(name=name, version=version)
            return wire.read_metadata(self._stub.ModelMetadata(asked, **wire.call_options(options)))

    def infer(self, request: Request) -> Reply:
        with wire.translate_errors():
            options = wire.call_options(request.options)
            return wire.read(self._stub.ModelInfer(wire.write(request), **options))

    def stream(self, request: Request) -> Generator[Reply, None, None]:
        options = wire.call_options(request.options, wire.ERRORS_END_THE_STREAM)
        call = self._stub.ModelStreamInfer(iter([wire.write(request)]), **options)
        try:
            with wire.translate_errors():
                for message in call:
                    yield wire.read_streamed(message)
        finally:
            call.cancel()

    def duplex(self, options: Options) -> "Duplex":
        return Duplex(self._stub, options)

    def close(self) -> None:
        self._open_stub = None
        self._channel.close()


class Duplex:
    def __init__(self, stub: GRPCInferenceServiceStub, options: Options) -> None:
        self._outbox = _Outbox()
        self._is_finished = False
        self._call = stub.ModelStreamInfer(self._outbox.drain(), **wire.call_options(options))
        if not self._call.add_callback(self._outbox.close):
            self._outbox.close()

    def send(self, request: Request) -> None:
        if not self._outbox.put(wire.write(request, wants_final=True)):
            if self._is_finished:
                raise InvalidRequest("the session has been finished or closed")
            raise wire.to_error(self._call.code(), self._call.details())

    def finish(self) -> None:
        self._is_finished = True
        self._outbox.close()

    def receive(self) -> Reply | None:
        with wire.translate_errors():
            message = next(self._call, None)
        return None if message is None else wire.read_streamed(message)

    def cancel(self) -> None:
        self._call.cancel()
        self.finish()

    def __del__(self) -> None:
        # gRPC's sending thread would wait on the outbox for ever.
        self._outbox.close()


class _Outbox:
    """A bounded queue whose waiting senders wake when it closes."""

    def __init__(self) -> None:
        self._messages: deque[pb.ModelInferRequest] = deque()
        self._changed = threading.Condition()
        self._is_closed = False

    def put(self, message: pb.ModelInferRequest) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._is_closed or len(self._messages) < _MAX_UNSENT)
            if not self._is_closed:
                self._messages.append(message)
                self._changed.notify_all()
            return not self._is_closed

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def drain(self) -> Iterator[pb.ModelInferRequest]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_closed or self._messages)
                if not self._messages:
                    return
                message = self._messages.popleft()
                self._changed.notify_all()
            yield message
