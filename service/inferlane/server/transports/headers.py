"""What HTTP headers and gRPC metadata have in common."""

from collections.abc import Sequence

# Tokens with many claims pass the 8 KB that aiohttp and gRPC allow by default.
MAX_HEADER_BYTES = 64 << 10
_LISTS = ("tracestate", "baggage")


def header_value(name: str, values: Sequence[str]) -> str:
    """A list may be split over several headers. Of any other, the first counts."""
    return ",".join(values if name in _LISTS else values[:1])
