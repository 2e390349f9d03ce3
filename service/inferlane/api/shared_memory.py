"""System shared memory: regions that a client on this machine has registered.

They are read and written through a descriptor and never mapped, so a client that shrinks or
unregisters one in mid-request gets an error or its answer, and cannot crash the server.
"""

import os
import stat
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from inferlane.core.errors import Code, InferenceError, invalid

_FOLDER = Path("/dev/shm")
_MAX_REGIONS = 16_384  # each holds a descriptor
_REGION, _SIZE, _OFFSET = PARAMETERS = (
    "shared_memory_region",
    "shared_memory_byte_size",
    "shared_memory_offset",
)


class Place(NamedTuple):
    """Where a tensor is, as a request says it."""

    region: str
    byte_size: int
    offset: int

    @classmethod
    def of(cls, tensor: str, parameters: Mapping[str, Any]) -> "Place | None":
        """Raises InferenceError."""
        if parameters.keys().isdisjoint(PARAMETERS):
            return None
        place = cls(parameters.get(_REGION), parameters.get(_SIZE), parameters.get(_OFFSET, 0))  # type: ignore[arg-type]
        for key, value, kind in zip(PARAMETERS, place, (str, int, int), strict=True):
            if type(value) is not kind or (isinstance(value, int) and value < 0):
                expected = "a string" if kind is str else "an integer >= 0"
                raise invalid(
                    f"'{key}' must be {expected} for the shared memory of '{tensor}', "
                    f"got {repr(value)[:200]}"
                )
        return place


class _Region:
    def __init__(self, name: str, key: str, offset: int, byte_size: int, fd: int) -> None:
        self.status = {"name": name, "key": key, "offset": offset, "byte_size": byte_size}
        self.offset = offset
        self.byte_size = byte_size
        self.fd = fd

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.fd)


class Span:
    """Part of a region, which stays open for as long as this exists."""

    def __init__(self, place: Place, region: _Region) -> None:
        self.place = place
        self._region = region
        self._start = region.offset + place.offset

    def read(self) -> bytes:
        size = self.place.byte_size
        self._check_whole(size)
        data = os.pread(self._region.fd, size, self._start)
        # One read stops short of 2 GiB.
        while more := len(data) < size and os.pread(
            self._region.fd, size - len(data), self._start + len(data)
        ):
            data += more
        return data

    def write(self, tensor: str, data: bytes | memoryview) -> None:
        if len(data) > self.place.byte_size:
            raise invalid(
                f"shared memory size specified with the request for output '{tensor}' "
                f"({self.place.byte_size} bytes) should be at least {len(data)} bytes to "
                "hold the results"
            )
        self._check_whole(len(data))
        view, written = memoryview(data), 0
        try:
            while written < len(view):
                written += os.pwrite(self._region.fd, view[written:], self._start + written)
        except OSError as error:
            problem = (
                f"cannot write to shared memory region '{self.place.region}': {error.strerror}"
            )
            raise InferenceError(Code.UNAVAILABLE, problem) from None

    def _check_whole(self, size: int) -> None:
        if os.fstat(self._region.fd).st_size < self._start + size:
            raise invalid(
                f"shared memory region '{self.place.region}' has shrunk since it was registered"
            )


class Regions:
    """Every method raises InferenceError to refuse."""

    def __init__(self, allowed: bool) -> None:
        self.allowed = allowed
        self._regions: dict[str, _Region] = {}

    def register(self, name: str, key: str, offset: int, byte_size: int) -> None:
        self._require_allowed()
        if not name:
            raise invalid("a shared memory region needs a name")
        if name in self._regions:
            raise InferenceError(
                Code.ALREADY_EXISTS, f"shared memory region '{name}' already in manager"
            )
        if len(self._regions) >= _MAX_REGIONS:
            raise InferenceError(Code.UNAVAILABLE, f"{_MAX_REGIONS} regions are registered already")
        region = _Region(name, key, offset, byte_size, _open(key))
        size = os.fstat(region.fd).st_size
        if min(offset, byte_size) < 0 or offset + byte_size > size:
            raise invalid(
                f"failed to register shared memory region '{name}': invalid args; offset {offset} "
                f"and byte_size {byte_size} do not fit in the {size} bytes of '{key}'"
            )
        self._regions[name] = region

    def unregister(self, name: str) -> None:
        """An empty name means every region, here and in `status`."""
        if name:
            self._regions.pop(name, None)
        else:
            self._regions.clear()

    def status(self, name: str) -> list[dict[str, Any]]:
        regions = [self._find(name)] if name else self._regions.values()
        return [region.status for region in regions]

    def span(self, place: Place) -> Span:
        self._require_allowed()
        region = self._find(place.region)
        where = f"shared memory region: '{place.region}', which has {region.byte_size} bytes"
        if place.offset >= region.byte_size and (
            place.byte_size or place.offset > region.byte_size
        ):
            raise invalid(f"Invalid offset for {where}, got {place.offset}")
        if place.offset + place.byte_size > region.byte_size:
            raise invalid(
                f"Invalid offset + byte size for {where}, got {place.offset} + {place.byte_size}"
            )
        return Span(place, region)

    def _find(self, name: str) -> _Region:
        if name not in self._regions:
            raise InferenceError(
                Code.NOT_FOUND, f"Unable to find system shared memory region: '{name}'"
            )
        return self._regions[name]

    def _require_allowed(self) -> None:
        if not self.allowed:
            raise invalid(
                "Client shared memory is disabled. Start the server with --allow-client-shm=true "
                "if every client may read and write this user's shared memory"
            )


def _open(key: str) -> int:
    """As `shm_open` does on Linux."""
    refusal = f"Unable to open shared memory region: '{key}'"
    name = key.lstrip("/")
    if not name or "/" in name:
        raise invalid(f"{refusal}; a key is a name with no slash after its start")
    try:
        fd = os.open(_FOLDER / name, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
    except (OSError, ValueError) as error:
        raise invalid(
            f"{refusal}: {error.strerror if isinstance(error, OSError) else error}"
        ) from None
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise invalid(f"{refusal}: it is not shared memory")
    return fd
