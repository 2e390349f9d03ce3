"""Connections whose front end a test knows."""

import contextlib
import http.client

import psutil
import tritonclient.grpc as triton

from tests.support.server import PATIENCE, eventually

ALONE = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1)]


def clients_by_front_end(server, **options):
    """A gRPC client for each front end's process."""

    def connect(exits):
        client = triton.InferenceServerClient(server.address, channel_args=ALONE, **options)
        assert exits.enter_context(client).is_server_live()
        return client

    return _by_front_end(server, server.address, connect)


def connections_by_front_end(server, kind=http.client.HTTPConnection, **options):
    """An HTTP connection for each front end's process."""

    def connect(exits):
        connection = kind(server.http_address, timeout=PATIENCE, **options)
        exits.callback(connection.close)
        connection.request("GET", "/v2/health/live")
        connection.getresponse().read()
        return connection

    return _by_front_end(server, server.http_address, connect)


@contextlib.contextmanager
def _by_front_end(server, address, connect):
    """The kernel chooses the front end, so this connects until it has reached each."""
    front_ends, found = {process.pid: process for process in server.front_ends()}, {}
    port = int(address.rpartition(":")[2])

    def connections():
        return {
            each.raddr: front_ends[each.pid]
            for each in psutil.net_connections("tcp")
            if each.pid in front_ends and each.laddr.port == port and each.raddr
        }

    def has_reached_all():
        before, client = connections(), connect(exits)
        [process] = [process for peer, process in connections().items() if peer not in before]
        found.setdefault(process, client)
        return len(found) == len(front_ends)

    with contextlib.ExitStack() as exits:
        eventually(has_reached_all, "a connection to each front end")
        yield found


@contextlib.contextmanager
def suspended(process):
    process.suspend()
    try:
        eventually(lambda: process.status() == psutil.STATUS_STOPPED)
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()
