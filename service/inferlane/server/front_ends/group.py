"""Starts the front ends, keeps their mirrors current, and replaces those that die."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Iterable

from inferlane.core.errors import InferenceError, StartupError
from inferlane.server.api.access import Access
from inferlane.server.api.control_plane import ControlPlane
from inferlane.server.api.shared_memory import Regions
from inferlane.server.front_ends.child import Child
from inferlane.server.front_ends.holds import Holds
from inferlane.server.front_ends.main import Setup
from inferlane.server.front_ends.reservation import reserve
from inferlane.server.observability.observing import Observer, noted_header_names
from inferlane.server.pool.supervisor import restart_delay
from inferlane.server.repository.repository import Repository
from inferlane.server.transports.address import Address, Port
from inferlane.server.transports.ports import Ports

_STABLE_SECONDS = 30.0
# How long a probe or a stop waits for a front end that may have hung.
_BRIEF_SECONDS = 0.25
_MODEL_CONTROL = ("load", "unload")

_log = logging.getLogger("inferlane")


class FrontEnds:
    """Stands in for `Transports` in the scheduler's process."""

    def __init__(
        self,
        count: int,
        ports: Ports,
        repository: Repository,
        control: ControlPlane,
        regions: Regions,
        access: Access | None,
        observer: Observer | None,
    ) -> None:
        names = noted_header_names() if observer else ()
        self._setup = Setup(count, ports, access, regions.extensions, names, repository.on_demand)
        self._repository = repository
        self._control = control
        self._regions = regions
        self._observer = observer
        self._children: dict[int, Child] = {}
        self._supervisors: list[asyncio.Task[None]] = []
        self._published: object = None
        repository.confirm_changes_with(self._wait_for_mirrors)

    @contextlib.asynccontextmanager
    async def listen(self) -> AsyncIterator[tuple[Address | None, Address | None]]:
        """Yields the addresses of HTTP and gRPC. Raises StartupError."""
        async with contextlib.AsyncExitStack() as exits:
            ports = self._setup.ports
            http, grpc = (
                self._share("HTTP", ports.http, exits),
                self._share("gRPC", ports.grpc, exits),
            )
            self._setup = self._setup._replace(ports=ports._replace(http=http, grpc=grpc))
            exits.push_async_callback(self._close)
            exits.callback(asyncio.create_task(self._publish_changes()).cancel)
            numbers = range(1, self._setup.front_ends + 1)
            for error in await asyncio.gather(*map(self._start, numbers), return_exceptions=True):
                if error:
                    raise error
            self._supervisors = [asyncio.create_task(self._supervise(n)) for n in numbers]
            yield http.address if http else None, grpc.address if grpc else None

    async def drain(self, grace: float) -> None:
        """Refuse new work, and give what was accepted `grace` seconds."""
        self._stop_supervising()
        self._publish()
        children = self._children.values()
        listening = [child for child in children if child.is_listening]
        # None is replaced any more. But one that hangs is still killed, since its paused requests
        # may occupy the instances that other front ends' requests wait for.
        self._supervisors = [asyncio.create_task(_watch(child)) for child in listening]
        drained = [child.link.tell("drain", grace) for child in listening]
        await asyncio.gather(*(child.kill() for child in children if not child.is_listening))
        await _wait(drained, grace + _BRIEF_SECONDS)

    def _share(self, kind: str, port: Port | None, exits: contextlib.AsyncExitStack) -> Port | None:
        if port and port.address.path:
            _log.warning("only front end 1 serves %s, since a Unix socket cannot be shared", kind)
        elif port:
            address = exits.enter_context(reserve(kind, port.address))
            return port._replace(address=address, front_ends=self._setup.front_ends)
        return port

    async def _start(self, number: int) -> None:
        """Raises StartupError."""
        ports = self._setup.ports
        if number > 1:
            http, grpc = (p if p and not p.address.path else None for p in (ports.http, ports.grpc))
            ports = ports._replace(http=http, grpc=grpc)
        name = f"front end {number}"
        try:
            holds = Holds(self._repository, self._publish)
            child = Child(
                name, self._repository, self._regions, self._observer, self._answer, holds
            )
        except OSError as error:
            raise StartupError(f"{name} did not start: {error}") from None
        self._children[number] = child
        try:
            await child.start(self._setup._replace(ports=ports))
        except StartupError:
            await child.kill()
            raise

    async def _supervise(self, number: int) -> None:
        crashes = 0
        while True:
            child, came_up = self._children[number], time.monotonic()
            await _watch(child)
            was_stable = child.session.has_served or time.monotonic() - came_up > _STABLE_SECONDS
            crashes = 0 if was_stable else crashes
            while True:
                crashes += 1
                await asyncio.sleep(restart_delay(crashes))
                try:
                    await self._start(number)
                    break
                except StartupError as error:
                    _log.error("cannot restart %s: %s", child.name, error)
            _log.info("restarted %s", child.name)

    def _stop_supervising(self) -> None:
        for supervisor in self._supervisors:
            supervisor.cancel()

    async def _close(self) -> None:
        self._stop_supervising()
        children = self._children.values()
        await _wait([child.link.tell("close") for child in children], _BRIEF_SECONDS)
        await asyncio.gather(*(child.kill() for child in children))

    async def _answer(self, method: str, *arguments: object) -> object:
        """The caller may go to any front end next, so all must know what this answer tells it."""
        patience = None if method in _MODEL_CONTROL else _BRIEF_SECONDS
        try:
            result: object = await getattr(self._control, method)(*arguments)
        except InferenceError:
            await self._wait_for_mirrors(patience)
            raise
        await self._wait_for_mirrors(patience)
        return result

    async def _wait_for_mirrors(self, patience: float | None = None) -> None:
        """It ends even with no patience given, since a front end that hangs is killed."""
        self._publish()
        await _wait([child.updated for child in self._children.values() if child.updated], patience)

    async def _publish_changes(self) -> None:
        while True:
            self._publish()
            await self._repository.next_change().wait()

    def _publish(self) -> None:
        if self._published is not self._repository.next_change():
            self._published = self._repository.next_change()
            for child in self._children.values():
                child.update()


async def _watch(child: Child) -> None:
    await child.watch()
    _log.error("%s %s; its connections are lost", child.name, child.cause)


async def _wait(answers: Iterable[asyncio.Future[bytes]], seconds: float | None) -> None:
    if pending := [answer for answer in answers if not answer.done()]:
        await asyncio.wait(pending, timeout=seconds)
