"""Opens the two ports that clients call, in the server's own process or in a front end's."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import NamedTuple

from inferlane.server.api.service import Service
from inferlane.server.transports.address import Address, Port
from inferlane.server.transports.grpc.server import GrpcServer
from inferlane.server.transports.http.server import HttpServer


class Ports(NamedTuple):
    http: Port | None
    grpc: Port | None
    http_max_input_bytes: int | None
    cors_origins: frozenset[str]
    grpc_options: Mapping[str, int]


class Transports:
    def __init__(self, service: Service, ports: Ports) -> None:
        self._service = service
        self._ports = ports
        self._drains: list[Callable[[float], Awaitable[None]]] = []

    @contextlib.asynccontextmanager
    async def listen(self) -> AsyncIterator[tuple[Address | None, Address | None]]:
        """Yields the addresses of HTTP and gRPC. Raises StartupError."""
        ports, http_address, grpc_address = self._ports, None, None
        async with contextlib.AsyncExitStack() as exits:
            if ports.http:
                http = HttpServer(
                    self._service, ports.http, ports.http_max_input_bytes, ports.cors_origins
                )
                http_address = await exits.enter_async_context(http.listen())
                self._drains.append(http.drain)
            if ports.grpc:
                grpc = GrpcServer(self._service, ports.grpc, ports.grpc_options)
                grpc_address = await grpc.start()
                exits.push_async_callback(grpc.stop, 0)
                self._drains.append(grpc.stop)
            yield http_address, grpc_address

    async def drain(self, grace: float) -> None:
        """Refuse new work, and give what was accepted `grace` seconds."""
        await asyncio.gather(*(drain(grace) for drain in self._drains))
