"""Brings a model in for a request that can be read only once the model's spec is known."""

import asyncio
from collections.abc import Callable
from typing import Self

from inferlane.core.request import Demand, Request
from inferlane.server.repository.directory import Directory


class Turn:
    """The request waits only once, and must be submitted before the first `await` after the block.

    Both coroutines raise InferenceError. Neither waits unless models load on demand.
    """

    __slots__ = ("_catalog", "_name", "_release")

    def __init__(self, catalog: Directory, name: str) -> None:
        self._catalog = catalog
        self._name = name
        self._release: Callable[[], None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._release:
            asyncio.get_running_loop().call_soon(self._release)

    def needs_load(self) -> bool:
        catalog = self._catalog
        return catalog.on_demand and catalog.must_wait(self._name, Demand(is_new_work=False))

    async def to_read(self, nbytes: int) -> None:
        if self.needs_load():
            demand = Demand(nbytes, is_new_work=False)
            self._release = await self._catalog.wait_for(self._name, demand)

    async def to_submit(self, request: Request) -> None:
        if self._catalog.on_demand and not self._release:
            await self._catalog.bring_in(self._name, Demand.of(request))
