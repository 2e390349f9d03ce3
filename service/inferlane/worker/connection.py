"""One process's link to the front end: the worker's own, or that of a child it forked."""

import os
import socket
import threading
from collections.abc import Callable

from inferlane.devices.registry import Devices
from inferlane.ipc.arena import Arena
from inferlane.ipc.messages import Answer, Message, Reply
from inferlane.worker.calls import Calls
from inferlane.worker.channel import Inbox, Outbox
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
    ) -> None:
        self.outbox = Outbox(sock)
        self.inbox = Inbox(sock, handle, on_close)
        self.tensors = Tensors(self.outbox, devices, arena, region)
        self.calls = Calls(self.inbox, self.outbox, self.tensors, devices, shared)


class Connections:
    """Gives a forked child a connection of its own: its parent's is mid-conversation."""

    def __init__(self, own: Connection, door: socket.socket, devices: Devices) -> None:
        self._current: Connection | None = own
        self._door = door
        self._devices = devices
        self._lock = threading.Lock()
        self.forked = False
        self.verbose = False
        os.register_at_fork(after_in_child=self._disown)

    def current(self) -> Connection:
        if self._current is None:
            with self._lock:
                self._current = self._current or self._knock()
        return self._current

    def _disown(self) -> None:
        if self._current:
            self._current.outbox.disowned = True
        self._current = None
        self._lock = threading.Lock()
        self.forked = True

    def _knock(self) -> Connection:
        def handle(message: Message) -> None:
            if isinstance(message, Reply):
                connection.calls.on_reply(message)
            elif isinstance(message, Answer):
                connection.calls.on_answer(message)

        ours, theirs = socket.socketpair()
        ours.setblocking(True)  # whatever default timeout the model has set
        with theirs:
            socket.send_fds(self._door, [b"\0"], [theirs.fileno()])
        connection = Connection(ours, self._devices, handle, lambda: os._exit(1))
        threading.Thread(target=connection.inbox.pump, name="inferlane inbox", daemon=True).start()
        return connection
