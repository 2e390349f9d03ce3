"""Where a port listens, and its other settings."""

import re
from typing import NamedTuple

from inferlane.core.errors import StartupError
from inferlane.server.transports.tls import Tls


class Address(NamedTuple):
    host: str  # or `unix:PATH`
    port: int  # 0 picks a free one

    @property
    def path(self) -> str | None:
        """Of a Unix socket."""
        is_unix = self.host.startswith("unix:")
        return self.host.removeprefix("unix:").removeprefix("//") if is_unix else None

    def __str__(self) -> str:
        if self.path is not None:
            return f"unix:{self.path}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Port(NamedTuple):
    address: Address
    tls: Tls | None
    forward_pattern: re.Pattern[str] | None  # headers that match become request parameters
    stall_seconds: float  # how long a client may neither read nor send; 0 is no limit
    front_ends: int = 1  # the processes that share the port, and its limits


def cannot_listen(kind: str, address: Address, error: OSError) -> StartupError:
    """`kind` is the word that the port's flags start with."""
    flag = f"--{kind.lower()}"
    return StartupError(
        f"cannot listen for {kind} on {address}: {error.strerror or error}; "
        f"choose another with {flag}-port or {flag}-address"
    )
