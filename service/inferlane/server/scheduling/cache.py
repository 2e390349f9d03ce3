"""The response cache: one budget of bytes for all the models that ask for it."""

import asyncio
import hashlib
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import NamedTuple

from inferlane.core.request import (
    Call,
    Deliver,
    Parameter,
    Pauser,
    Request,
    Response,
    Servable,
    Tensor,
)
from inferlane.core.statistics import Backlog, Tally
from inferlane.server.pool.buffers import DeviceHandle

DEFAULT_CACHE_BYTES = 64 << 20
_ENTRY_OVERHEAD = 512


class _Entry(NamedTuple):
    outputs: list[Tensor]
    parameters: Mapping[str, Parameter] | None
    nbytes: int


class ResponseCache:
    """Evicts what was used least recently."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.nbytes = 0
        self.hits = self.evictions = 0
        self.lookups, self.insertions = Tally(), Tally()
        self._entries: OrderedDict[tuple[object, bytes], _Entry] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def find(self, owner: object, digest: bytes) -> Response | None:
        if (entry := self._entries.get((owner, digest))) is None:
            return None
        self.hits += 1
        self._entries.move_to_end((owner, digest))
        return Response([replace(tensor) for tensor in entry.outputs], entry.parameters)

    def store(self, owner: object, digest: bytes, response: Response) -> None:
        outputs = response.outputs or ()
        nbytes = _ENTRY_OVERHEAD * (1 + len(outputs)) + len(repr(response.parameters))
        nbytes += sum(tensor.nbytes for tensor in outputs)
        if nbytes > self.capacity or (owner, digest) in self._entries:
            return
        while self.nbytes + nbytes > self.capacity:
            self.nbytes -= self._entries.popitem(last=False)[1].nbytes
            self.evictions += 1
        copies = [replace(t, data=bytes(t.content()), shared=False) for t in outputs]
        self._entries[owner, digest] = _Entry(copies, response.parameters, nbytes)
        self.nbytes += nbytes

    def clear(self, owner: object) -> None:
        for key in [key for key in self._entries if key[0] is owner]:
            self.nbytes -= self._entries.pop(key).nbytes


class Cached(Servable):
    """Stands in front of a model or an ensemble that is not decoupled."""

    workers: frozenset[Hashable] = frozenset()  # its tensors must be readable here

    def __init__(self, inner: Servable, cache: ResponseCache) -> None:
        self.spec = inner.spec
        self.models = inner.models
        self.statistics = inner.statistics
        self._inner = inner
        self._cache = cache

    def submit(self, request: Request, deliver: Deliver) -> Call:
        # The answer may depend on a model's state, or on who asks.
        header = request.header
        if header.correlation_id or header.flags or header.metadata:
            return self._inner.submit(request, deliver)
        if any(isinstance(tensor.data, DeviceHandle) for tensor in request.inputs):
            return self._inner.submit(request, deliver)  # it has no digest without a download
        if header.export:
            request.amend(export=())
        arrived, digest = time.monotonic(), _digest(request)
        hit = self._cache.find(self, digest)
        looked_up = time.monotonic() - arrived
        self._cache.lookups.add(looked_up)
        if hit:
            self.statistics.cache_hits.add(looked_up)
            self.statistics.succeeded(arrived, 0)
            return _CacheHit(lambda: deliver(hit))

        def remember(response: Response) -> None:
            if not response.error:
                began = time.monotonic()
                self._cache.store(self, digest, response)
                stored = time.monotonic() - began
                self._cache.insertions.add(stored)
                self.statistics.cache_misses.add(looked_up + stored)
            deliver(response)

        return self._inner.submit(request, remember)

    def clear(self) -> None:
        self._cache.clear(self)

    async def is_ready(self) -> bool:
        return await self._inner.is_ready()

    @property
    def is_up(self) -> bool:
        return self._inner.is_up

    @property
    def is_idle(self) -> bool:
        return self._inner.is_idle

    def backlog(self) -> Backlog:
        return self._inner.backlog()

    async def drained(self) -> None:
        await self._inner.drained()
        self.clear()


class _CacheHit:
    """Implements `Call` for a hit, which must not be delivered inside `submit`."""

    def __init__(self, answer: Callable[[], None]) -> None:
        self._handle = asyncio.get_running_loop().call_soon(answer)

    def cancel(self) -> None:
        self._handle.cancel()

    def set_paused(self, by: Pauser | None) -> None:
        pass


def _digest(request: Request) -> bytes:
    """Of all that a model's answer may rightly depend on. Triton leaves out the parameters."""
    inputs = sorted(request.inputs, key=lambda tensor: tensor.name)
    signature = [(t.name, t.datatype, t.shape, t.nbytes, t.parameters) for t in inputs]
    asked = (signature, request.header.outputs, sorted(request.header.parameters.items()))
    digest = hashlib.sha256(ascii(asked).encode())
    for tensor in inputs:
        digest.update(tensor.content())
    return digest.digest()
