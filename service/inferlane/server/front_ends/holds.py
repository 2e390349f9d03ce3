"""The scheduler's side of the holds by which one front end keeps models loaded on demand."""

from collections.abc import Callable

from inferlane.core.request import Demand
from inferlane.server.repository.directory import Directory


class Holds:
    """The front end numbers them, so that it can release one whose answer is still on its way."""

    def __init__(self, directory: Directory, publish: Callable[[], None]) -> None:
        self._directory = directory
        self._publish = publish
        self._releases: dict[int, Callable[[], None]] = {}

    async def hold(self, number: int, name: str, demand: Demand) -> None:
        self._releases[number] = await self._directory.wait_for(name, demand)
        self._publish()  # so that the mirror has the model before the answer comes

    async def release(self, number: int) -> None:
        if release := self._releases.pop(number, None):
            release()

    def close(self) -> None:
        while self._releases:
            self._releases.popitem()[1]()
