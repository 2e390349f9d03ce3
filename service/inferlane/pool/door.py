"""Admits the children that a model forks, each on a channel of its own, for BLS and logging."""

import asyncio
import socket

from inferlane.core.request import Catalog
from inferlane.ipc.messages import Log, Message
from inferlane.pool.bls import Callers
from inferlane.pool.buffers import Payloads
from inferlane.pool.channel import Channel
from inferlane.pool.output import log_for_model


class Door:
    def __init__(self, sock: socket.socket, catalog: Catalog) -> None:
        self._socket = sock
        self._catalog = catalog
        self._children: set[Callers] = set()
        sock.setblocking(False)
        asyncio.get_running_loop().add_reader(sock.fileno(), self._admit)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._socket.fileno())
        self._socket.close()
        for child in list(self._children):
            self._dismiss(child)

    def _admit(self) -> None:
        try:
            _, fds, _, _ = socket.recv_fds(self._socket, 1, 1)
        except OSError:
            return
        if not fds:  # out of descriptors; the child finds its channel closed
            return

        def handle(message: Message) -> None:
            if isinstance(message, Log):
                log_for_model(*message)
            else:
                child.handle(message)

        channel = Channel(socket.socket(fileno=fds[0]), handle, lambda: self._dismiss(child))
        child = Callers(channel, Payloads(channel), self._catalog)
        self._children.add(child)

    def _dismiss(self, child: Callers) -> None:
        self._children.discard(child)
        child.channel.close()
        child.close()
