"""What the two inference methods need from the server."""

import re
from typing import NamedTuple
from urllib.parse import unquote

from inferlane.api import parameters
from inferlane.api.shared_memory import Regions
from inferlane.core.hosting import PEER, Headers
from inferlane.core.request import Catalog, Parameter
from inferlane.grpc_api.status import Context


class Gateway(NamedTuple):
    catalog: Catalog
    regions: Regions
    forward_pattern: re.Pattern[str] | None
    stall_seconds: float

    def headers(self, context: Context) -> Headers:
        host = unquote(context.peer()).partition(":")[2].rpartition(":")[0].strip("[]")
        metadata = context.invocation_metadata() or ()
        given = ((m[0], m[1]) for m in metadata if isinstance(m[1], str) and m[0][:1] != ":")
        return ((PEER, host), *given)

    def forwarded(self, context: Context) -> dict[str, Parameter]:
        if self.forward_pattern is None:
            return {}
        metadata = context.invocation_metadata() or ()
        return parameters.forwarded(self.forward_pattern, ((m[0], m[1]) for m in metadata))
