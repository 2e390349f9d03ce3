"""Holds a TCP port for the front ends of one server."""

import contextlib
import errno
import socket
from collections.abc import Iterator

from inferlane.server.transports.address import Address, cannot_listen


@contextlib.contextmanager
def reserve(kind: str, address: Address) -> Iterator[Address]:
    """Yields the address that was bound. Raises StartupError.

    With SO_REUSEPORT a second server would silently take a share of the connections. So the port
    is first bound without it, which fails if anyone has the port. That socket then admits the front
    ends and takes no connections itself. It keeps the port even while no front end is alive.
    """
    with contextlib.ExitStack() as sockets:
        try:
            found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
            places = list({place: family for family, _, _, _, place in found}.items())
            missing = 0
            for place, family in places:
                try:
                    sock = sockets.enter_context(socket.socket(family))
                    address = address._replace(port=_bind(sock, place, address.port))
                except OSError as error:
                    # `localhost` may also name an IPv6 address on a machine that has none.
                    missing += 1
                    is_missing = error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
                    if not is_missing or missing == len(places):
                        raise
        except OSError as error:
            raise cannot_listen(kind, address, error) from None
        yield address


def _bind(sock: socket.socket, place: tuple[object, ...], port: int) -> int:
    # SO_REUSEADDR passes the closed connections of an earlier server, and defers the check for a
    # live one to `listen`. A free port needs neither, and would be given up by `shutdown`.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, bool(port))
    sock.bind((place[0], port, *place[2:]))
    if port:
        sock.listen()
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, False)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
    if port:
        sock.shutdown(socket.SHUT_RD)
    return int(sock.getsockname()[1])
