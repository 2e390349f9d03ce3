"""The seeded mix of models, sizes, transports and impatient clients."""

import asyncio
import collections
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
    Ask,
    Client,
    Way,
    cut_off,
)
from soaking.models import ADDS
from soaking.server import PATIENCE


class Load:
    client: Client  # a new one for each round, so that no connection is open between them

    def __init__(self, ports: tuple[int, int], seed: int) -> None:
        self.ports = ports
        self.sent = 0
        self.endings = collections.Counter[tuple[str, str]]()  # by model
        self.ways = collections.Counter[str]()
        self._random = random.Random(seed)
        self._latency = 0.02  # clients give up within about this, to meet every stage

    async def send_until(self, total: int, *, impatient: bool) -> None:
        choose = self._random.choice
        while self.sent < total:
            model = choose([*ADDS, "summer"])
            if model == "summer":
                await self._sequence(total, impatient)
                continue
            streams = len(ADDS[model]) > 1
            ways: list[Way] = [Client.stream, Client.generate_stream]
            way = choose(ways if streams else [*ways, *[Client.unary, Client.infer] * 3])
            count = min(choose([1, 2, 4]), total - self.sent) if way is Client.stream else 1
            models = [model, *(choose(list(ADDS)) for _ in range(count - 1))]
            await self._send(way, [self._ask(model, way) for model in models], impatient)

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
        return Ask(str(self.sent), model, x, [x + n for n in ADDS[model]], parameters)

    async def _sequence(self, total: int, impatient: bool) -> None:
        sequence_id, size = self.sent + 1, self._random.choice([2, 2, 2, 9000])
        so_far = np.zeros((1, size), np.int32)
        for step in range(3):
            if self.sent >= total:
                return
            self.sent += 1
            x = np.full((1, size), self.sent % (1 << 28), np.int32)
            so_far = so_far + x
            flags = {"sequence_start": step == 0, "sequence_end": step == 2}
            ask = Ask(str(self.sent), "summer", x, [so_far], {"sequence_id": sequence_id, **flags})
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
            unended = "a hang" if patience.expired() else fate or f"the error {error!r}"
        if not fate:
            self._latency += (min(time.monotonic() - began, 0.1) - self._latency) / 50
        for ask in asks:
            self.ways[way.__name__] += 1
            self.endings[ask.model, " and ".join(ask.endings) or unended] += 1
