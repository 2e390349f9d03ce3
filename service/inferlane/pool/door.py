"""Admits the children that a model forks, each on a channel of its own, for BLS and logging."""

import asyncio
import socket

from inferlane.pool.bls import Callers
from inferlane.pool.buffers import Payloads
from inferlane.pool.channel import Channel
from inferlane.pool.facilities import Facilities


class Door:
    def __init__(self, sock: socket.socket, facilities: Facilities) -> None:
        self._socket = sock
        self._facilities = facilities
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

        channel = Channel(
            socket.socket(fileno=fds[0]), lambda m: child.handle(m), lambda: self._dismiss(child)
        )
        child: Callers = Callers(channel, Payloads(channel), self._facilities)
        self._children.add(child)

    def _dismiss(self, child: Callers) -> None:
        self._children.discard(child)
        child.channel.close()
        child.close()
