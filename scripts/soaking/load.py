"""The seeded mix of models, sizes, transports and impatient clients."""

import asyncio
import collections
import math
import random
import time
from typing import Any

import aiohttp
import grpc
import numpy as np

from soaking.client import (
    ANSWERED,
    CANCELLED,
    CUT,
    GIVING_UP,
    LATE,
    LOST,
    Ask,
    Client,
    Way,
    cut_off,
)
from soaking.models import ADDS, TENANTS, VICTIMS
from soaking.server import PATIENCE, Server

_TENANTS_SHARE = 0.02


class Load:
    client: Client  # a new one for each round, so that no connection is open between them

    def __init__(self, server: Server, ports: tuple[int, int], seed: int, on_demand: bool) -> None:
        self._on_demand = on_demand
        self._server = server
        self.ports = ports
        self.sent = 0
        self.endings = collections.Counter[tuple[str, str]]()  # by model
        self.fatal_endings = collections.Counter[tuple[str, str]]()  # likewise, for `kill_a_worker`
        self.ways = collections.Counter[str]()
        self._random = random.Random(seed)
        self._latency = 0.02  # clients give up within about this, to meet every stage
        # A sequence that began before this time may have been lost with a killed worker.
        self._sequences_safe_since = 0.0

    async def send_until(self, total: int, *, impatient: bool) -> None:
        choose = self._random.choice
        while self.sent < total:
            model = choose([*ADDS, "summer"])
            if self._on_demand and self._random.random() < _TENANTS_SHARE:
                model = choose(TENANTS)
            if model == "summer":
                await self._sequence(total, impatient)
                continue
            streams = len(_adds(model)) > 1
            ways: list[Way] = [Client.stream, Client.generate_stream]
            way = choose(ways if streams else [*ways, *[Client.unary, Client.infer] * 3])
            count = min(choose([1, 2, 4]), total - self.sent) if way is Client.stream else 1
            models = [model, *(choose(list(ADDS)) for _ in range(count - 1))]
            await self._send(way, [self._ask(model, way) for model in models], impatient)

    async def kill_a_worker(self) -> None:
        """By a request, since on demand a worker that has none may be on its way in or out."""
        server = self._server
        ask = self._ask("plain", Client.stream)
        self.sent -= 1  # it is no part of the mix
        ask.model, ask.x = VICTIMS[server.kills % len(VICTIMS)], ask.x[:1]
        ask.parameters = {"die": True}
        if ask.model == "summer":
            ask.parameters |= {"sequence_id": 1 << 40, "sequence_start": True}
            self._sequences_safe_since = math.inf
        server.kills += 1
        await self.client.stream([ask], None)
        self.fatal_endings[ask.model, " and ".join(ask.endings)] += 1
        await server.logged("the worker of '", server.kills)
        if ask.model == "summer":
            self._sequences_safe_since = time.monotonic()

    def _ask(self, model: str, way: Way) -> Ask:
        self.sent += 1
        # Both sides of the size from which tensors travel in the arena, and a few large ones.
        sizes = (self._random.randint(1, 4), 300, 8191, 8192, self._random.randint(9000, 150_000))
        weights = (80, 12, 3, 3, 0 if way is Client.generate_stream else 2)
        [size] = self._random.choices(sizes, weights)
        rows = self._random.choice([1, 1, 2, 3])
        x = (np.arange(rows * size, dtype=np.int32) + self.sent * 31 % (1 << 28)).reshape(rows, -1)
        parameters: dict[str, Any] = {}
        if self._random.random() < 0.02:
            parameters["nap"] = 0.003
        if self._random.random() < 0.01 and model != "counter":
            parameters["fail"] = True
        return Ask(str(self.sent), model, x, [x + n for n in _adds(model)], parameters)

    async def _sequence(self, total: int, impatient: bool) -> None:
        sequence_id, size = self.sent + 1, self._random.choice([2, 2, 2, 9000])
        so_far, began = np.zeros((1, size), np.int32), time.monotonic()
        for step in range(3):
            if self.sent >= total:
                return
            self.sent += 1
            x = np.full((1, size), self.sent % (1 << 28), np.int32)
            so_far = so_far + x
            flags = {"sequence_start": step == 0, "sequence_end": step == 2}
            ask = Ask(str(self.sent), "summer", x, [so_far], {"sequence_id": sequence_id, **flags})
            ask.follows_a_kill = lambda: began < self._sequences_safe_since
            way = self._random.choice([Client.unary, Client.stream, Client.infer])
            await self._send(way, [ask], impatient)
            if ask.endings != [ANSWERED]:
                return

    async def _send(self, way: Way, asks: list[Ask], impatient: bool) -> None:
        [fate] = self._random.choices(("", *GIVING_UP), (88, 5, 5, 2)) if impatient else [""]
        seconds, began = self._random.uniform(0, self._latency), time.monotonic()
        unended = "no ending"
        try:
            async with asyncio.timeout(PATIENCE) as patience:
                if fate == CUT:
                    async with cut_off(self.ports, 3 * seconds) as client:
                        await way(client, asks, None)
                else:
                    async with asyncio.timeout(seconds if fate == CANCELLED else None):
                        await way(self.client, asks, seconds if fate == LATE else None)
        except (TimeoutError, ConnectionError, grpc.aio.AioRpcError, aiohttp.ClientError) as error:
            is_lost = began < self._server.whole_since and _is_broken_connection(error)
            unexpected = LOST if is_lost else f"the error {error!r}"
            unended = "a hang" if patience.expired() else fate or unexpected
        if not fate:
            self._latency += (min(time.monotonic() - began, 0.1) - self._latency) / 50
        for ask in asks:
            self.ways[way.__name__] += 1
            self.endings[ask.model, " and ".join(ask.endings) or unended] += 1


def _adds(model: str) -> range:
    return ADDS["plain" if model in TENANTS else model]


def _is_broken_connection(error: Exception) -> bool:
    if isinstance(error, grpc.aio.AioRpcError):
        # A write to a stream whose connection has just broken gives INTERNAL.
        return error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.INTERNAL)
    return not isinstance(error, TimeoutError)
