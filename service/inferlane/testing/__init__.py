"""Test models: one in the test's own process, or a whole repository behind a real server.

Both are called as `inferlane_client.RemoteModel` is, and raise its errors. The public surface is
what this file exports.
"""

from inferlane.testing._local_model import LocalModel
from inferlane.testing._local_server import LocalServer, server_fixture

__all__ = ["LocalModel", "LocalServer", "server_fixture"]
