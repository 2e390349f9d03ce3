"""Assembles the gRPC server."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health_pb2, health_pb2_grpc

from inferlane.api.address import Address
from inferlane.api.inference import MAX_REQUEST_BYTES
from inferlane.api.service import Service
from inferlane.api.tls import Tls
from inferlane.core.errors import InferenceError, StartupError
from inferlane.grpc_api import backlog, interceptors, reflection
from inferlane.grpc_api.credentials import credentials
from inferlane.grpc_api.gateway import Gateway
from inferlane.grpc_api.health import Health
from inferlane.grpc_api.requests import undecodable
from inferlane.grpc_api.servicer import Fields, Servicer
from inferlane.grpc_api.status import Context, abort
from inferlane.grpc_api.stream import InferenceStream
from inferlane.grpc_api.unary import UnaryInference
from inferlane_protocol import inference_pb2

_SERVICE = inference_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
_HEALTH = health_pb2.DESCRIPTOR.services_by_name["Health"]
SERVICE_NAME: str = _SERVICE.full_name

_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    ("grpc.max_send_message_length", MAX_REQUEST_BYTES),
    # Otherwise a second server on the port would silently take half of the connections.
    ("grpc.so_reuseport", 0),
    # Otherwise each call's window grows to megabytes, which arrive before `Intake` asks for them.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 32 << 10),
    # Otherwise a client or proxy that pings during a quiet call is dropped.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    # Otherwise gRPC cancels calls at random once a burst of 1000 waits for the event loop.
    ("grpc.server.max_pending_requests", 1 << 16),
    ("grpc.server.max_pending_requests_hard_limit", 1 << 17),
)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback when a client leaves just as its answer is written."""
    return not (record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError))


logging.getLogger("grpc._cython.cygrpc").addFilter(_is_worth_logging)


class GrpcServer:
    def __init__(
        self,
        service: Service,
        forward_pattern: re.Pattern[str] | None,
        stall_seconds: float,
        tls: Tls | None,
        options: Mapping[str, int],
    ) -> None:
        self._service = service
        self._repository = service.repository
        self._gateway = Gateway(service.catalog, service.regions, forward_pattern, stall_seconds)
        self._streams: set[InferenceStream] = set()
        self._stopping = asyncio.Event()
        self._tls = tls
        self._server = grpc.aio.server(
            interceptors=interceptors.needed_by(service),
            options=[*{**dict(_OPTIONS), **options}.items()],
        )

    async def start(self, host: str, port: int) -> int:
        """Listen, and return the port."""
        server = self._server
        describers = reflection.handlers([SERVICE_NAME, _HEALTH.full_name], self._stopping)
        server.add_generic_rpc_handlers([self._inference_handler(), *describers])
        health = Health(self._repository, SERVICE_NAME)
        health_pb2_grpc.add_HealthServicer_to_server(health, server)  # type: ignore[arg-type]
        address = str(Address(host, port))
        try:
            if self._tls:
                port = server.add_secure_port(address, credentials(self._tls))
            else:
                port = server.add_insecure_port(address)
        except RuntimeError:
            raise StartupError(
                f"cannot listen for gRPC on {address}: the port is in use, or the address is not "
                "one of this machine's; choose another with --grpc-port or --grpc-address"
            ) from None
        await server.start()
        return port

    async def stop(self, grace: float) -> None:
        """Refuse new calls, and give the running ones `grace` seconds."""
        self._stopping.set()
        for stream in self._streams:
            stream.close()
        await self._server.stop(grace)

    def _inference_handler(self) -> grpc.GenericRpcHandler:
        # The two inference methods read and write bytes, to spare their tensors some copies.
        unary = UnaryInference(self._gateway)
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "ModelInfer": grpc.stream_unary_rpc_method_handler(unary.handle),
            "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(self._stream),
        }
        servicer = Servicer(self._service)
        for method in _SERVICE.methods:
            if method.name not in methods:
                handle = _decoding(getattr(servicer, method.name), method)
                if method.name == "ModelStatistics":
                    handle = backlog.with_trailer(handle, self._repository)
                methods[method.name] = grpc.unary_unary_rpc_method_handler(handle)
        return grpc.method_handlers_generic_handler(SERVICE_NAME, methods)

    async def _stream(self, requests: object, context: Context) -> None:
        stream = InferenceStream(self._gateway, context)
        if self._repository.closing:
            stream.close()
        self._streams.add(stream)
        try:
            await stream.serve()
        finally:
            self._streams.discard(stream)


def _decoding(answer: Callable[[Any], Awaitable[Fields]], method: MethodDescriptor) -> Any:
    """gRPC's own decoding would answer a corrupt message with UNKNOWN and log a traceback."""
    request_type, response_type = map(GetMessageClass, (method.input_type, method.output_type))

    async def handle(data: bytes, context: Context) -> bytes:
        try:
            fields = await answer(request_type.FromString(data))
        except DecodeError as error:
            await abort(context, undecodable(request_type.__name__, error))
        except InferenceError as error:
            await abort(context, error)
        return response_type(**fields).SerializeToString()

    return handle
