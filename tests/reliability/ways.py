"""Every way to send an `Errand`, each on a connection of its own that a test can break."""

import contextlib
import http.client
import json
import select
import socket
import struct
import threading

import grpc
import numpy as np

from inferlane_protocol.inference_pb2_grpc import GRPCInferenceServiceStub
from tests.support import web, wire
from tests.support.server import PATIENCE

WAYS = ("unary", "stream", "infer", "generate_stream")


class Sent:
    """`outcome` is Y as a list, or the text of the error. It checks that nothing follows."""

    def __init__(self, server, way, errand, deadline=PATIENCE):
        self.errand, self._way = errand, way
        self._exits = contextlib.ExitStack()
        if way in ("unary", "stream"):
            self._send_grpc(server.address, deadline)
        else:
            self._send_http(server.http_address)

    def outcome(self):
        with self._exits:
            try:
                return getattr(self, f"_read_{self._way}")()
            except grpc.RpcError as error:
                return f"{error.code().name}: {error.details()}"
            except (ConnectionError, http.client.IncompleteRead) as error:
                return f"UNAVAILABLE: {error!r}"

    def is_answered(self):
        return self.outcome() == self.errand.y

    def cancel(self):
        self._exits.close()

    def cut(self):
        """As when the client's machine restarts: a reset, and no word from its library."""
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        if self._way in ("unary", "stream"):
            self._socket.shutdown(socket.SHUT_RD)  # which ends the relay
            self._relay.join(PATIENCE)
        self._exits.close()

    def _send_grpc(self, address, deadline):
        errand, enter = self.errand, self._exits.enter_context
        listener = enter(socket.create_server(("127.0.0.1", 0)))
        self._socket = web.Web(address).socket()
        self._relay = threading.Thread(target=_relay, args=(listener, self._socket), daemon=True)
        self._relay.start()
        channel = enter(grpc.insecure_channel(f"127.0.0.1:{listener.getsockname()[1]}"))
        stub = GRPCInferenceServiceStub(channel)
        message = wire.request(errand.model, {"X": np.float32(errand.x)}, ["Y"], errand.parameters)
        if self._way == "unary":
            self._call = stub.ModelInfer.future(message, timeout=deadline)
        else:
            self._call = stub.ModelStreamInfer(iter([message]), timeout=deadline)
        self._exits.callback(self._call.cancel)

    def _send_http(self, address):
        errand = self.errand
        body = {"X": errand.x, "parameters": errand.parameters}
        if self._way == "infer":
            body["inputs"] = [web.tensor("X", "FP32", [len(errand.x)], body.pop("X"))]
        self._connection = self._exits.enter_context(web.Web(address).connect())
        self._connection.request("POST", f"/v2/models/{errand.model}/{self._way}", json.dumps(body))
        self._socket = self._connection.sock

    def _read_unary(self):
        return wire.values(self._call.result())["Y"]

    def _read_stream(self):
        message = next(self._call)
        with contextlib.suppress(grpc.RpcError):  # a server that stops ends its streams
            assert next(self._call, None) is None
        return message.error_message or wire.values(message.infer_response)["Y"]

    def _read_infer(self):
        reply = web.read(self._connection.getresponse())
        return reply.data()["Y"] if reply.status == 200 else reply.refusal()[1]

    def _read_generate_stream(self):
        reply = web.read(self._connection.getresponse())
        [event] = reply.events() if reply.body.startswith(b"data: ") else [reply.json()]
        return event.get("error") or event["Y"]


def _relay(listener, far):
    with far, contextlib.suppress(OSError), listener.accept()[0] as near:
        listener.close()
        while True:
            for source in select.select([near, far], [], [])[0]:
                if not (data := source.recv(1 << 16)):
                    return
                (far if source is near else near).sendall(data)
