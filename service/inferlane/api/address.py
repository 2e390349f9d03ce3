"""Where a port listens."""

from typing import NamedTuple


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
