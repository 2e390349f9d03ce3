"""A place for lanes. It keeps its identity while its process comes and goes."""

from inferlane.core.errors import LoadError
from inferlane.pool.facilities import Facilities
from inferlane.pool.link import Link
from inferlane.pool.process import Launcher


class Worker:
    def __init__(
        self, facilities: Facilities, label: str, launcher: Launcher, *, shared: bool
    ) -> None:
        self._facilities = facilities
        self._label = label
        self._launcher = launcher
        self._links: list[Link] = []  # the last is the current one; others are on their way out
        self.shared = shared
        self.has_terminal = launcher.has_terminal
        self.retired = False

    def connect(self) -> Link:
        """The link to the running process, which is started if there is none."""
        if self.retired:
            raise LoadError("the server is stopping")
        self._links = [link for link in self._links if not link.process.exited.is_set()]
        if not self._links or self._links[-1].channel.closed:
            try:
                link = Link(self._facilities, self, self._label, self._launcher, shared=self.shared)
            except OSError as error:
                raise LoadError(f"cannot start a worker: {error}") from None
            self._links.append(link)
        return self._links[-1]

    async def kill(self) -> None:
        self.retired = True
        for link in self._links:
            link.process.kill()
        for link in self._links:
            await link.process.exited.wait()
