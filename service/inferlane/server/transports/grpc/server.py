"""Assembles the gRPC server."""

import asyncio
import functools
import logging
from collections.abc import Mapping
from typing import Any

import grpc
from grpc_health.v1 import health_pb2

from inferlane.core.errors import StartupError
from inferlane.server.api.inference import MAX_REQUEST_BYTES
from inferlane.server.api.service import Service
from inferlane.server.transports.address import Address, Port
from inferlane.server.transports.compression import MAX_INFLATED_BYTES
from inferlane.server.transports.grpc import accepting, reflection
from inferlane.server.transports.grpc.credentials import credentials
from inferlane.server.transports.grpc.gateway import Gateway
from inferlane.server.transports.grpc.health import Health
from inferlane.server.transports.grpc.interceptor import Interceptor
from inferlane.server.transports.grpc.poller import Poller
from inferlane.server.transports.grpc.servicer import Servicer
from inferlane.server.transports.grpc.status import Context
from inferlane.server.transports.grpc.stream import InferenceStream
from inferlane.server.transports.grpc.unary import UnaryInference
from inferlane.server.transports.headers import MAX_HEADER_BYTES
from inferlane.server.transports.intake import Intake
from inferlane_protocol import inference_pb2

_SERVICE = inference_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
_HEALTH = health_pb2.DESCRIPTOR.services_by_name["Health"]
SERVICE_NAME: str = _SERVICE.full_name

_MAX_MESSAGE = "grpc.max_receive_message_length"
_MAX_METADATA_BYTES = MAX_HEADER_BYTES + (8 << 10)  # the longest header, and the usual ones
_OPTIONS = (
    (_MAX_MESSAGE, MAX_REQUEST_BYTES),
    ("grpc.max_send_message_length", MAX_REQUEST_BYTES),
    ("grpc.per_message_decompression", 0),  # `messages` does it, with a limit for each method
    # Between these two limits gRPC refuses calls at random, so they are equal.
    ("grpc.max_metadata_size", _MAX_METADATA_BYTES),
    ("grpc.absolute_max_metadata_size", _MAX_METADATA_BYTES),
    # Otherwise each call's window grows to megabytes, which arrive before `Intake` asks for them.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 16 << 10),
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
    def __init__(self, service: Service, port: Port, options: Mapping[str, int]) -> None:
        self._service = service
        self._port = port
        max_inflated_bytes = options.get(_MAX_MESSAGE, MAX_INFLATED_BYTES)
        self._gateway = Gateway(
            service.catalog, service.regions, port, max_inflated_bytes, service.may_read
        )
        self._streams: set[InferenceStream] = set()
        self._stopping = asyncio.Event()
        # By default a second server on the port would silently take half of the connections.
        sharing = {"grpc.so_reuseport": int(port.front_ends > 1)}
        self._server = accepting.new_server(
            interceptors=[Interceptor(service)] if service.access or service.is_observed else [],
            options=[*{**dict(_OPTIONS), **sharing, **options}.items()],
        )
        self._poller = Poller()

    async def start(self) -> Address:
        """Listen, and return the address that was bound."""
        server = self._server
        describers = reflection.handlers([SERVICE_NAME, _HEALTH.full_name], self._stopping)
        health = Health(self._service, SERVICE_NAME).handler(_HEALTH.full_name)
        server.add_generic_rpc_handlers([self._inference_handler(), health, *describers])
        address = self._port.address
        try:
            if tls := self._port.tls:
                number = server.add_secure_port(str(address), credentials(tls))
            else:
                number = server.add_insecure_port(str(address))
        except RuntimeError:
            raise StartupError(
                f"cannot listen for gRPC on {address}: the port is in use, or the address is not "
                "one of this machine's; choose another with --grpc-port or --grpc-address"
            ) from None
        await server.start()
        return address._replace(port=number)

    async def stop(self, grace: float) -> None:
        """Refuse new calls, and give the running ones `grace` seconds."""
        self._stopping.set()
        for stream in self._streams:
            stream.close()
        await self._server.stop(grace)

    def _inference_handler(self) -> grpc.GenericRpcHandler:
        # The two inference methods read and write bytes, to spare their tensors some copies.
        unary = UnaryInference(self._gateway, Intake(self._port.front_ends, self._service.may_read))
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "ModelInfer": grpc.stream_unary_rpc_method_handler(unary.handle),
            "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(self._stream),
        }
        servicer = Servicer(self._service, self._gateway.max_inflated_bytes)
        for method in _SERVICE.methods:
            if method.name not in methods:
                handle = functools.partial(servicer.handle, method)
                methods[method.name] = grpc.unary_unary_rpc_method_handler(handle)
        return grpc.method_handlers_generic_handler(SERVICE_NAME, methods)

    async def _stream(self, requests: object, context: Context) -> None:
        stream = InferenceStream(self._gateway, self._poller, context)
        if self._service.catalog.closing:
            stream.close()
        self._streams.add(stream)
        try:
            await stream.serve()
        finally:
            self._streams.discard(stream)
