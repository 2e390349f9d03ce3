"""The drain delay, pings, the age of connections, Unix sockets and compression."""

import contextlib
import http.client
import socket
import struct
import tempfile
from pathlib import Path

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from grpc_health.v1 import health_pb2, health_pb2_grpc

from inferlane_protocol.inference_pb2 import ModelInferRequest
from tests.support.clients import Stream, floats, infer
from tests.support.gates import GATE, GATE_CONFIG, ONE, Held
from tests.support.server import PATIENCE, Server
from tests.support.web import Web, tensor

pytestmark = pytest.mark.slow

DATA, HEADERS, SETTINGS, PING, GOAWAY = 0, 1, 4, 6, 7
ACK = END_STREAM = 1
END_HEADERS = 4


class Frames:
    """A bare HTTP/2 connection, since gRPC's clients hide what these tests are about."""

    def __init__(self, address):
        self._socket = Web(address).socket()
        self._file = self._socket.makefile("rb")
        self._socket.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        self.send(SETTINGS)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._file.close()
        self._socket.close()

    def send(self, kind, payload=b"", flags=0, stream=0):
        self._socket.sendall(
            len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload
        )

    def next(self, *kinds):
        """The kind and payload of the next such frame, or None at the connection's end."""
        with contextlib.suppress(ConnectionError):
            while head := self._file.read(9):
                kind, flags, payload = head[3], head[4], self._file.read(int.from_bytes(head[:3]))
                if kind == SETTINGS and not flags & ACK:
                    self.send(SETTINGS, flags=ACK)
                if kind in kinds:
                    return kind, payload
        return None

    def open(self, method, stream, accept="identity"):
        headers = {":method": "POST", ":scheme": "http", ":authority": "test", "te": "trailers"}
        headers[":path"] = f"/inference.GRPCInferenceService/{method}"
        headers |= {"content-type": "application/grpc", "grpc-accept-encoding": accept}
        block = "".join(f"\0{len(k):c}{k}{len(v):c}{v}" for k, v in sorted(headers.items()))
        self.send(HEADERS, block.encode(), END_HEADERS, stream)

    def infer(self, message, accept):
        """The response's flag for compression, and its size."""
        self.open("ModelInfer", 1, accept)
        body = message.SerializeToString()
        self.send(DATA, struct.pack(">?I", False, len(body)) + body, END_STREAM, 1)
        return struct.unpack_from(">?I", self.next(DATA)[1])


def test_a_server_that_drains_is_not_ready_and_serves_on(repository, serve):
    repository.add("m")
    server = serve("--drain-delay-secs=600")
    client, web = server.client(), Web(server.http_address)
    with grpc.insecure_channel(server.address) as channel:
        health = health_pb2_grpc.HealthStub(channel)
        watches = [health.Watch(health_pb2.HealthCheckRequest(service=n)) for n in ("", "m")]
        assert [next(w).status for w in watches] == [health_pb2.HealthCheckResponse.SERVING] * 2
        server.process.terminate()
        assert [next(w).status for w in watches] == [health_pb2.HealthCheckResponse.NOT_SERVING] * 2
    assert (client.is_server_live(), client.is_server_ready()) == (True, False)
    assert web.get("/v2/health/ready").status == 400

    assert infer(server.client(), "m", ONE)["Y"] == [2]
    with Stream(client) as stream:
        stream.send("m", ONE)
        assert stream.collect()[0]["Y"] == [2]
    reply = web.infer("m", {"inputs": [tensor("X", "FP32", [1], [1])]})
    assert (reply.data(), reply.headers["Connection"]) == ({"Y": [2]}, "close")
    assert server.stop() == 143  # a second signal does not wait


def test_the_server_pings_and_drops_a_peer_that_never_answers(serve):
    server = serve("--grpc-keepalive-time=100", "--grpc-keepalive-timeout=200")
    with Frames(server.address) as peer:
        peer._socket.settimeout(15)  # under gRPC's own timeouts
        assert peer.next(PING)
        assert peer.next() is None


@pytest.mark.parametrize(("strikes", "is_dropped"), [(1, True), (0, False)])
def test_a_limit_on_pings(serve, strikes, is_dropped):
    interval = "--grpc-http2-min-recv-ping-interval-without-data=60000"
    server = serve(interval, f"--grpc-http2-max-ping-strikes={strikes}")
    assert "no effect" not in server.log
    with Frames(server.address) as peer:
        for _ in range(20):
            peer.send(PING, b"12345678")
            if (answer := peer.next(PING, GOAWAY))[0] == GOAWAY:
                break
    assert answer[1].endswith(b"too_many_pings") is is_dropped


def test_an_old_connection_ends_and_its_calls_do_not(repository, serve):
    repository.add("gate", GATE, GATE_CONFIG)
    server = serve("--grpc-max-connection-age=200", "--grpc-max-connection-age-grace=1")
    with Stream(server.client()) as stream:
        stream.send("gate", ONE)
        stream.collect()
        held = Held(server, repository, "gate")
        for _ in range(3):  # each is younger than the stream's
            with Frames(server.address) as peer:
                assert peer.next(GOAWAY)[1].endswith(b"max_age")
        assert held.release()["Y"] == [2]
        stream.send("gate", ONE)
        assert stream.collect()[0]["Y"] == [2]


@pytest.mark.parametrize("level", ["none", "low"])
def test_responses_are_compressed_for_those_who_accept_it(repository, serve, level):
    repository.add("m")
    server = serve(f"--grpc-infer-response-compression-level={level}")
    message = ModelInferRequest(model_name="m", raw_input_contents=[bytes(8000)])
    message.inputs.add(name="X", datatype="FP32", shape=[2000])
    for accept in ("identity", "identity,gzip"):
        with Frames(server.address) as peer:
            is_compressed, size = peer.infer(message, accept)
        assert is_compressed == (size < 8000) == (level == "low" and "gzip" in accept)
    ones = {"X": np.ones(100_000, np.float32)}
    for algorithm in ("gzip", "deflate"):
        assert (infer(server.client(), "m", ones, compression_algorithm=algorithm)["Y"] == 2).all()


@pytest.fixture
def sockets():
    with tempfile.TemporaryDirectory() as folder:  # pytest's are too long for a socket
        yield Path(folder)


def get_over(path, route):
    with contextlib.closing(http.client.HTTPConnection("test", timeout=PATIENCE)) as connection:
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.connect(str(path))
        connection.request("GET", route)
        return connection.getresponse().status


def test_unix_sockets(repository, serve, sockets):
    repository.add("m")
    flags = [f"--{kind}-address=unix://{sockets / kind}" for kind in ("grpc", "http", "metrics")]
    crashed = serve(*flags)
    crashed.process.kill()
    crashed.wait()
    assert len(list(sockets.iterdir())) == 3

    server = serve(*flags)
    for flag in flags[:2]:
        rival = serve(flag, wait=False)
        assert rival.wait() == 1
        assert "the socket is in use" in rival.log
    with triton.InferenceServerClient(f"unix:{sockets / 'grpc'}") as client:
        assert infer(client, "m", {"X": floats(1)})["Y"] == [2]
    assert get_over(sockets / "http", "/v2/models/m") == 200
    assert get_over(sockets / "metrics", "/metrics") == 200
    assert server.stop() == 0
    assert not list(sockets.iterdir())


def test_a_path_that_cannot_be_a_socket(repository, sockets):
    (sockets / "file").write_text("precious")
    for flag, message in (
        (f"--grpc-address=unix:{sockets}/file", "a file that is not a socket is there"),
        (f"--grpc-address=unix:{sockets}/no/folder", "No such file or directory"),
        (f"--host=unix:{sockets}/all", "each port needs a socket of its own"),
    ):
        with Server(repository.path, flag) as server:
            assert server.wait() == 1
        assert message in server.log
    assert (sockets / "file").read_text() == "precious"
