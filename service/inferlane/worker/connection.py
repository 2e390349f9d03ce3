"""One process's link to the front end: the worker's own, or that of a child it forked."""

import os
import socket
import threading
from collections.abc import Callable

from inferlane.ipc.arena import Arena
from inferlane.ipc.messages import Answer, Message, Reply
from inferlane.worker.calls import BlsClient
from inferlane.worker.channel import Inbox, Outbox
from inferlane.worker.devices.registry import Devices
from inferlane.worker.tensors import Tensors


class Connection:
    def __init__(
        self,
        sock: socket.socket,
        devices: Devices,
        handle: Callable[[Message], None],
        on_close: Callable[[], None],
        *,
        arena: Arena | None = None,
        region: int = 0,
        shared: bool = False,
        exporters_fd: int | None = None,
        fork_socket: socket.socket | None = None,
    ) -> None:
        self.outbox = Outbox(sock)
        self.inbox = Inbox(sock, handle, on_close)
        self.tensors = Tensors(self.outbox, devices, arena, region, exporters_fd)
        self.calls = BlsClient(self.inbox, self.outbox, self.tensors, devices, shared, fork_socket)


class Connections:
    """Gives a forked child a connection of its own, since its parent still uses the first."""

    def __init__(self, own: Connection, fork_socket: socket.socket, devices: Devices) -> None:
        self._current: Connection | None = own
        self._fork_socket = fork_socket
        self._devices = devices
        self._lock = threading.Lock()
        self.forked = False
        self.verbose = False
        os.register_at_fork(after_in_child=self._after_fork)

    def current(self) -> Connection:
        if self._current is None:
            with self._lock:
                self._current = self._current or self._connect()
        return self._current

    def _after_fork(self) -> None:
        if self._current:
            self._current.outbox.inherited = True
        self._current = None
        self._lock = threading.Lock()
        self.forked = True

    def _connect(self) -> Connection:
        def handle(message: Message) -> None:
            if isinstance(message, Reply):
                connection.calls.on_reply(message)
            elif isinstance(message, Answer):
                connection.calls.on_answer(message)

        ours, theirs = socket.socketpair()
        ours.setblocking(True)  # whatever default timeout the model has set
        with theirs:
            socket.send_fds(self._fork_socket, [b"\0"], [theirs.fileno()])
        connection = Connection(ours, self._devices, handle, lambda: os._exit(1))
        threading.Thread(target=connection.inbox.pump, name="inferlane inbox", daemon=True).start()
        return connection
