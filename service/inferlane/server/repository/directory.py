"""Finds models by name, for the repository and for each front end's mirror of it."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator

from inferlane.core.errors import Code, InferenceError, invalid, suggestion
from inferlane.core.request import Demand, Servable
from inferlane.server.repository.lifecycle.listing import Listing, Served


class Directory(ABC):
    """All that the transports know of the models."""

    def __init__(self, *, on_demand: bool) -> None:
        self.on_demand = on_demand  # a model loads when it is called
        self.is_paused = False  # new work waits, so that some model falls idle and makes room
        self.started = False  # the first loads have ended
        self.leaving = False  # it reports not ready
        self.closing = False  # and takes no more from clients
        self.initial: Collection[str] = ()  # the models to load at the start
        self._changed = asyncio.Event()

    @property
    @abstractmethod
    def on_disk(self) -> Collection[str]:
        """The names that have a folder, loaded or not."""

    @abstractmethod
    def listing(self, name: str) -> Listing | None:
        """None if no load of it has ever begun."""

    @abstractmethod
    def listings(self) -> Iterable[Listing]:
        """In the order of their names."""

    @abstractmethod
    def find(self, name: str, version: str) -> Servable:
        """A quick `served`, for each request."""

    @abstractmethod
    async def is_ready(self) -> bool: ...

    @abstractmethod
    async def wait_for(self, name: str, demand: Demand) -> Callable[[], None]:
        """Load the model on demand, and keep it until the result is called. Raises InferenceError.

        For a name that has no folder it returns at once, and `find` then gives the error.
        """

    def must_wait(self, name: str, demand: Demand) -> bool:
        if not self.on_demand:
            return False
        listing = self.listing(name)
        return not (listing and listing.versions) or self.is_kept_back(name, demand)

    def is_kept_back(self, name: str, demand: Demand) -> bool:
        """Whether a pause applies. Clients also send sequence ids to models that keep no state."""
        return self.is_paused and (
            demand.is_new_work or (demand.names_sequence and not self._has_sequences(name))
        )

    async def bring_in(self, name: str, demand: Demand) -> None:
        """The model then stays loaded until the caller's next `await`. Raises InferenceError."""
        if self.must_wait(name, demand):
            asyncio.get_running_loop().call_soon(await self.wait_for(name, demand))

    @contextlib.asynccontextmanager
    async def holding(self, name: str, demand: Demand) -> AsyncIterator[None]:
        """Like `bring_in`, for a caller that submits its requests over time."""
        with contextlib.ExitStack() as held:
            if self.on_demand:
                held.callback(await self.wait_for(name, demand))
            yield

    def served(self, name: str, version: str) -> Served:
        """The given version, or the newest for "". Raises InferenceError."""
        if version and not (version.isascii() and version.isdigit() and len(version) < 20):
            raise invalid(f"failed to get model version from specified version string '{version}'")
        if listing := self.listing(name) or self._known_as(name):
            return listing.served(version)
        if name in self.initial and not self.started:
            raise InferenceError(Code.UNAVAILABLE, f"model '{name}' is still loading")
        advice = (
            "; it has not been loaded" if name in self.on_disk else suggestion(name, self.on_disk)
        )
        raise InferenceError(
            Code.NOT_FOUND, f"Request for unknown model: '{name}' is not found{advice}"
        )

    def __contains__(self, name: str) -> bool:
        return name in self.on_disk or bool(self.listing(name) or self._known_as(name))

    def all_served(self, name: str | None = None) -> Iterator[Served]:
        """Each version of the model, or of every model."""
        for listing in self.listings() if name is None else [self.listing(name)]:
            if listing:
                yield from listing.versions.values()

    def starting_with(self, backend: str) -> list[str]:
        """The models of this backend whose workers are being started."""
        return [each.name for each in self.listings() if each.starting_backend == backend]

    async def is_model_ready(self, name: str, version: str) -> bool:
        try:
            return name in self and await self.find(name, version).is_ready()
        except InferenceError:
            return False

    def next_change(self) -> asyncio.Event:
        """Set the next time that anything here changes, or a model loses or regains an instance."""
        return self._changed

    def _has_sequences(self, name: str) -> bool:
        specs = (served.servable.spec for served in self.all_served(name))
        return any(
            spec.sequences or any(self._has_sequences(step.model) for step in spec.steps)
            for spec in specs
        )

    def _known_as(self, name: str) -> Listing | None:
        """The model that has this alias, if only one has."""
        found = [listing for listing in self.listings() if name and listing.alias == name]
        return found[0] if len(found) == 1 else None

    def _announce(self) -> None:
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()
