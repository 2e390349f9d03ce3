"""The shared memory regions that clients on this machine have registered.

System memory is read and written through a descriptor and never mapped, so a client that shrinks or
unregisters a region in mid-request gets an error or its answer, and cannot crash the server.
"""

import os
import stat
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from inferlane.core.errors import Code, InferenceError, invalid
from inferlane.server.api.cuda_memory import CudaMemory, CudaSlice, RegisteredCudaRegion

_FOLDER = Path("/dev/shm")
_MAX_REGIONS = 16_384  # each holds a descriptor
_REGION, _SIZE, _OFFSET = PARAMETERS = (
    "shared_memory_region",
    "shared_memory_byte_size",
    "shared_memory_offset",
)


class ShmRef(NamedTuple):
    """Where a request says that a tensor is in shared memory."""

    region: str
    byte_size: int
    offset: int

    @classmethod
    def of(cls, tensor: str, parameters: Mapping[str, Any]) -> "ShmRef | None":
        """Raises InferenceError."""
        if parameters.keys().isdisjoint(PARAMETERS):
            return None
        ref = cls(parameters.get(_REGION), parameters.get(_SIZE), parameters.get(_OFFSET, 0))  # type: ignore[arg-type]
        for key, value, kind in zip(PARAMETERS, ref, (str, int, int), strict=True):
            if type(value) is not kind or (isinstance(value, int) and value < 0):
                expected = "a string" if kind is str else "an integer >= 0"
                raise invalid(
                    f"'{key}' must be {expected} for the shared memory of '{tensor}', "
                    f"got {repr(value)[:200]}"
                )
        return ref

    def check_room(self, tensor: str, nbytes: int) -> None:
        if nbytes > self.byte_size:
            raise invalid(
                f"shared memory size specified with the request for output '{tensor}' "
                f"({self.byte_size} bytes) should be at least {nbytes} bytes to hold the results"
            )


class _Region:
    def __init__(self, name: str, key: str, offset: int, byte_size: int, fd: int) -> None:
        self.status = {"name": name, "key": key, "offset": offset, "byte_size": byte_size}
        self.offset = offset
        self.byte_size = byte_size
        self.fd = fd

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.fd)


class ShmSlice:
    """A checked part of a region. It keeps the region open, even if that is unregistered."""

    def __init__(self, ref: ShmRef, region: _Region) -> None:
        self.ref = ref
        self._region = region
        self._start = region.offset + ref.offset

    def read(self) -> bytes:
        size = self.ref.byte_size
        self._check_whole(size)
        data = os.pread(self._region.fd, size, self._start)
        # A single read returns less than 2 GiB.
        while more := len(data) < size and os.pread(
            self._region.fd, size - len(data), self._start + len(data)
        ):
            data += more
        return data

    def write(self, data: bytes | memoryview) -> None:
        self._check_whole(len(data))
        view, written = memoryview(data), 0
        try:
            while written < len(view):
                written += os.pwrite(self._region.fd, view[written:], self._start + written)
        except OSError as error:
            problem = f"cannot write to shared memory region '{self.ref.region}': {error.strerror}"
            raise InferenceError(Code.UNAVAILABLE, problem) from None

    def _check_whole(self, size: int) -> None:
        if os.fstat(self._region.fd).st_size < self._start + size:
            raise invalid(
                f"shared memory region '{self.ref.region}' has shrunk since it was registered"
            )


class Regions:
    """Every method raises InferenceError to refuse. System and CUDA regions share their names."""

    def __init__(self, allowed: bool, cuda: CudaMemory) -> None:
        self.allowed = allowed
        kinds = ("system", "cuda") if cuda.gpus else ("system",)
        self.extensions = [f"{kind}_shared_memory" for kind in kinds if allowed]
        self._cuda = cuda
        self._regions: dict[str, _Region | RegisteredCudaRegion] = {}

    def register(self, name: str, key: str, offset: int, byte_size: int) -> None:
        self._check_new(name)
        region = _Region(name, key, offset, byte_size, _open(key))
        size = os.fstat(region.fd).st_size
        if min(offset, byte_size) < 0 or offset + byte_size > size:
            raise invalid(
                f"failed to register shared memory region '{name}': invalid args; offset {offset} "
                f"and byte_size {byte_size} do not fit in the {size} bytes of '{key}'"
            )
        self._regions[name] = region

    async def register_cuda(self, name: str, handle: bytes, device_id: int, byte_size: int) -> None:
        self._check_new(name)
        region = await self._cuda.open(name, handle, device_id, byte_size)
        try:
            self._check_new(name)  # another client may have taken it meanwhile
            self._regions[name] = region
        finally:
            del region  # or a traceback would keep it open

    def unregister(self, name: str, *, cuda: bool = False) -> None:
        """An empty name means every region of that kind, here and in `status`."""
        for each in self._names(name, cuda):
            del self._regions[each]

    async def unregister_cuda(self, name: str) -> None:
        self.unregister(name, cuda=True)
        await self._cuda.closed()

    def status(self, name: str, *, cuda: bool = False) -> list[dict[str, Any]]:
        names = self._names(name, cuda)
        if name and not names:
            raise _not_found(name, "cuda" if cuda else "system")
        return [self._regions[each].status for each in names]

    def resolve(self, ref: ShmRef) -> ShmSlice | CudaSlice:
        self._require_allowed()
        if (region := self._regions.get(ref.region)) is None:
            raise _not_found(ref.region, "system")
        where = f"shared memory region: '{ref.region}', which has {region.byte_size} bytes"
        if ref.offset >= region.byte_size and (ref.byte_size or ref.offset > region.byte_size):
            raise invalid(f"Invalid offset for {where}, got {ref.offset}")
        if ref.offset + ref.byte_size > region.byte_size:
            raise invalid(
                f"Invalid offset + byte size for {where}, got {ref.offset} + {ref.byte_size}"
            )
        if isinstance(region, RegisteredCudaRegion):
            return CudaSlice(region, ref.offset, ref.byte_size)
        return ShmSlice(ref, region)

    def _names(self, name: str, cuda: bool) -> list[str]:
        names = self._regions.keys() & {name} if name else self._regions
        return [
            each for each in names if isinstance(self._regions[each], RegisteredCudaRegion) == cuda
        ]

    def _check_new(self, name: str) -> None:
        self._require_allowed()
        if not name:
            raise invalid("a shared memory region needs a name")
        if name in self._regions:
            raise InferenceError(
                Code.ALREADY_EXISTS, f"shared memory region '{name}' already in manager"
            )
        if len(self._regions) >= _MAX_REGIONS:
            raise InferenceError(Code.UNAVAILABLE, f"{_MAX_REGIONS} regions are registered already")

    def _require_allowed(self) -> None:
        if not self.allowed:
            raise invalid(
                "Client shared memory is disabled. Start the server with --allow-client-shm=true "
                "if every client may read and write this user's shared memory"
            )


def _not_found(name: str, kind: str) -> InferenceError:
    return InferenceError(Code.NOT_FOUND, f"Unable to find {kind} shared memory region: '{name}'")


def _open(key: str) -> int:
    """As `shm_open` does on Linux."""
    refusal = f"Unable to open shared memory region: '{key}'"
    name = key.lstrip("/")
    if not name or "/" in name:
        raise invalid(f"{refusal}; a key is a name with no slash after its start")
    try:
        fd = os.open(_FOLDER / name, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
    except (OSError, ValueError) as error:
        raise invalid(f"{refusal}: {getattr(error, 'strerror', error)}") from None
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise invalid(f"{refusal}: it is not shared memory")
    return fd
