"""Accepts a channel from each child that a model forks, for its BLS calls and its log."""

import asyncio
import socket

from inferlane.server.pool.buffers import Payloads
from inferlane.server.pool.channel import Channel
from inferlane.server.pool.interfaces import OpenPeer, Peer


class ForkListener:
    def __init__(self, sock: socket.socket, open_peer: OpenPeer) -> None:
        self._socket = sock
        self._open_peer = open_peer
        self._children: dict[Channel, Peer] = {}
        sock.setblocking(False)
        asyncio.get_running_loop().add_reader(sock.fileno(), self._accept)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._socket.fileno())
        self._socket.close()
        for channel in list(self._children):
            self._drop(channel)

    def _accept(self) -> None:
        try:
            _, fds, _, _ = socket.recv_fds(self._socket, 1, 1)
        except OSError:
            return
        if not fds:  # out of descriptors; the child finds its channel closed
            return

        channel: Channel = Channel(
            socket.socket(fileno=fds[0]), lambda m: peer.handle(m), lambda: self._drop(channel)
        )
        peer = self._children[channel] = self._open_peer(channel, Payloads(channel), None, {})

    def _drop(self, channel: Channel) -> None:
        channel.close()
        self._children.pop(channel).close()
