"""Calls the HTTP port without a client library, so that a request can be as wrong as one likes."""

import contextlib
import http.client
import json
import socket
from typing import NamedTuple

from tests.support import wire
from tests.support.server import PATIENCE

JSON_SIZE = "Inference-Header-Content-Length"


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        """Without the binary tensors that may follow."""
        return json.loads(self.body[: int(self.headers.get(JSON_SIZE, len(self.body)))])

    def tail(self):
        return self.body[int(self.headers.get(JSON_SIZE, len(self.body))) :]

    def data(self):
        return {output["name"]: output["data"] for output in self.json()["outputs"]}

    def events(self):
        *events, rest = self.body.split(b"\n\n")
        assert not rest
        assert all(event.startswith(b"data: ") for event in events)
        return [json.loads(event[6:]) for event in events]

    def refusal(self):
        return self.status, self.json()["error"]


class Web:
    def __init__(self, address):
        self.address = address

    def connect(self):
        return contextlib.closing(http.client.HTTPConnection(self.address, timeout=PATIENCE))

    def socket(self):
        host, _, port = self.address.rpartition(":")
        return socket.create_connection((host, int(port)), PATIENCE)

    def call(self, method, path, body=None, headers=None):
        """A dict or list is sent as JSON, and an iterator in chunks."""
        with self.connect() as connection:
            data = json.dumps(body).encode() if isinstance(body, dict | list) else body
            connection.request(method, path, data, headers or {})
            return read(connection.getresponse())

    def get(self, path):
        return self.call("GET", path)

    def post(self, path, body=b"", headers=None):
        return self.call("POST", path, body, headers)

    def infer(self, model, body, headers=None):
        return self.post(f"/v2/models/{model}/infer", body, headers)

    def infer_binary(self, model, document, tail, headers=None):
        head = json.dumps(document).encode()
        return self.infer(model, head + tail, {JSON_SIZE: len(head), **(headers or {})})

    def send(self, message, headers=None):
        """A `ModelInferRequest`, said in HTTP. It must pass `is_sayable`."""
        document = {"id": message.id, "inputs": [], "outputs": []}
        document["parameters"] = {"binary_data_output": True, **wire.parameters(message)}
        raw = iter(message.raw_input_contents)
        for tensor in message.inputs:
            entry = {"name": tensor.name, "datatype": tensor.datatype, "shape": list(tensor.shape)}
            if tensor.parameters:
                entry["parameters"] = wire.parameters(tensor)
            else:
                entry["parameters"] = {"binary_data_size": len(next(raw))}
            document["inputs"].append(entry)
        for output in message.outputs:
            parameters = wire.parameters(output)
            parameters["binary_data"] = "shared_memory_region" not in parameters
            document["outputs"].append({"name": output.name, "parameters": parameters})
        version = message.model_version and f"/versions/{message.model_version}"
        tail = b"".join(message.raw_input_contents)
        return self.infer_binary(message.model_name + version, document, tail, headers)


def is_sayable(message):
    """Whether the message uses nothing that only gRPC has."""
    unshared = [tensor for tensor in message.inputs if not tensor.parameters]
    return (
        bool(message.model_name)
        and (not message.model_version or message.model_version.isdigit())
        and len(unshared) == len(message.raw_input_contents)
        and all(value.ListFields() for value in message.parameters.values())
    )


def read(response):
    return Reply(response.status, response.headers, response.read())


def tensor(name, datatype, shape, data=None, **parameters):
    entry = {"name": name, "datatype": datatype, "shape": shape}
    return entry | ({"parameters": parameters} if parameters else {"data": data})
