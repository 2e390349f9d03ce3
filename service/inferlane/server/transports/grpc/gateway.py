"""What the two inference methods need from the server."""

import asyncio
from typing import NamedTuple
from urllib.parse import unquote

from inferlane.core.request import PEER, Metadata, Parameter
from inferlane.server.api import parameters
from inferlane.server.api.shared_memory import Regions
from inferlane.server.repository.directory import Directory
from inferlane.server.transports.address import Port
from inferlane.server.transports.grpc.status import Context


class Gateway(NamedTuple):
    catalog: Directory
    regions: Regions | None
    port: Port
    max_inflated_bytes: int
    may_read: asyncio.Event | None  # clear while a scheduler in another process is behind

    def metadata(self, context: Context) -> Metadata:
        host = unquote(context.peer()).partition(":")[2].rpartition(":")[0].strip("[]")
        metadata = context.invocation_metadata() or ()
        given = ((m[0], m[1]) for m in metadata if isinstance(m[1], str) and m[0][:1] != ":")
        return ((PEER, host), *given)

    def forwarded(self, context: Context) -> dict[str, Parameter]:
        if self.port.forward_pattern is None:
            return {}
        metadata = context.invocation_metadata() or ()
        return parameters.forwarded(self.port.forward_pattern, ((m[0], m[1]) for m in metadata))
