"""A client for servers with a short stall timeout."""

import contextlib
import http.client

from tests.support.server import PATIENCE
from tests.support.web import Web


class JoinedWeb(Web):
    """Sends each request in one write, since a pause after the headers would count as a stall."""

    def connect(self):
        return contextlib.closing(_Connection(self.address, timeout=PATIENCE))


class _Connection(http.client.HTTPConnection):
    def request(self, *arguments):
        self._pieces = []
        super().request(*arguments)
        super().send(b"".join(self._pieces))

    def send(self, data):
        self._pieces.append(data)
