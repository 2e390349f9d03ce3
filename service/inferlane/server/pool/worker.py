"""A worker, which keeps its identity while its process dies and is replaced."""

from inferlane.core.errors import LoadError
from inferlane.server.pool.buffers import SharedMemory
from inferlane.server.pool.connection import WorkerConnection
from inferlane.server.pool.cuda_ipc import IpcAvailability
from inferlane.server.pool.interfaces import OpenPeer
from inferlane.server.pool.launch.process import Launcher


class Worker:
    def __init__(
        self,
        label: str,
        launcher: Launcher,
        memory: SharedMemory | None,
        open_peer: OpenPeer,
        cuda_ipc: IpcAvailability | None = None,
    ) -> None:
        self._cuda_ipc = cuda_ipc
        self.launcher = launcher
        self.retired = False
        self._label = label
        self._memory = memory
        self._open_peer = open_peer
        self._connections: list[WorkerConnection] = []  # all but the last are exiting

    @property
    def is_running(self) -> bool:
        return any(not connection.channel.closed for connection in self._connections)

    @property
    def has_ipc(self) -> bool:
        return self._cuda_ipc is not None and self._cuda_ipc.is_on

    def connect(self) -> WorkerConnection:
        """The connection to the running process, which is started if there is none."""
        if self.retired:
            raise LoadError("the server is stopping")
        living = self._connections = [c for c in self._connections if not c.process.exited.is_set()]
        if not living or living[-1].channel.closed:
            try:
                living.append(
                    WorkerConnection(
                        self,
                        self._label,
                        self.launcher,
                        self._memory,
                        self._open_peer,
                        self._cuda_ipc,
                    )
                )
            except OSError as error:
                raise LoadError(f"cannot start a worker: {error}") from None
        return living[-1]

    async def kill(self) -> None:
        self.retired = True
        for connection in self._connections:
            connection.process.kill()
        for connection in self._connections:
            await connection.process.exited.wait()
