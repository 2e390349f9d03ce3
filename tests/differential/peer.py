"""Calls either server, and reduces what it answers to plain values that can be compared."""

import base64
import io
import json
import re
from typing import NamedTuple

import grpc
from google.protobuf.json_format import MessageToDict
from tritonclient.utils import deserialize_bytes_tensor

from inferlane_protocol import inference_pb2 as pb
from inferlane_protocol.inference_pb2_grpc import GRPCInferenceServiceStub
from tests.support import wire
from tests.support.server import PATIENCE
from tests.support.web import Web


class Failed(NamedTuple):
    code: str | int | None  # gRPC's name or HTTP's number; a stream's error messages have none
    text: str


class Peer:
    def __init__(self, channel, http_address, metrics_address):
        self.channel = channel
        self.stub = GRPCInferenceServiceStub(channel)
        self.web = Web(http_address)
        self._metrics = Web(metrics_address)

    def call(self, method, **fields):
        message = getattr(pb, f"{method}Request")(**fields)
        return self._unary(method, message, _plain)

    def infer(self, message, via="grpc", headers=None):
        if via == "grpc":
            metadata = list((headers or {}).items())
            return self._unary("ModelInfer", message, _response, metadata)
        reply = self.web.send(message, headers)
        return _binary_response(reply) if reply.status == 200 else Failed(*reply.refusal())

    def http(self, path, body=None, headers=None):
        """A GET, or with a body a POST. Gives the JSON, if there is any."""
        reply = self.web.call("GET" if body is None else "POST", path, body, headers)
        document = reply.json() if reply.body else None
        return (
            document if reply.status == 200 else Failed(reply.status, (document or {}).get("error"))
        )

    def load(self, name, via, **parameters):
        """None or Failed, like the next two."""
        return self._control("Load", name, via, parameters)

    def unload(self, name, via, **parameters):
        return self._control("Unload", name, via, parameters)

    def register(self, name, via, **fields):
        if via == "grpc":
            return self.call("SystemSharedMemoryRegister", name=name, **fields) or None
        return self.http(f"/v2/systemsharedmemory/region/{name}/register", fields)

    def is_ready(self, name):
        return self.call("ModelReady", name=name).get("ready", False)

    def pending(self, name):
        key = f'nv_inference_pending_request_count{{model="{name}",version="1"}}'
        return int(self.metrics()[key])

    def metrics(self):
        """The text of each sample's value, by its name and labels."""
        page = self._metrics.get("/metrics").body.decode()
        return dict(re.findall(r"^([^#].*) (\S+)$", page, re.MULTILINE))

    def stream(self, *messages, metadata=()):
        """Every message up to the end of the stream, and then its status unless that is OK."""
        seen = []
        call = self.stub.ModelStreamInfer(iter(messages), timeout=PATIENCE, metadata=metadata)
        try:
            for message in call:
                seen.append(_response(message.infer_response))
                if message.error_message:
                    seen[-1]["error"] = Failed(None, message.error_message)
        except grpc.RpcError as error:
            seen.append(Failed(error.code().name, error.details()))
        return seen

    def _control(self, verb, name, via, parameters):
        if via == "grpc":
            kinds = {bool: "bool_param", str: "string_param", bytes: "bytes_param"}
            typed = {key: {kinds[type(value)]: value} for key, value in parameters.items()}
            return self.call(f"RepositoryModel{verb}", model_name=name, parameters=typed) or None
        texts = {k: base64.b64encode(v).decode() for k, v in parameters.items() if type(v) is bytes}
        body = {"parameters": parameters | texts}
        return self.http(f"/v2/repository/models/{name}/{verb.lower()}", body)

    def _unary(self, method, message, reduce, metadata=()):
        try:
            return reduce(getattr(self.stub, method)(message, timeout=PATIENCE, metadata=metadata))
        except grpc.RpcError as error:
            return Failed(error.code().name, error.details())


def unordered(response):
    """For ensembles, whose outputs Triton sends in the order of a hash table."""
    return {**response, **{key: sorted(response[key]) for key in ("outputs", "contents")}}


def _plain(message):
    return MessageToDict(message, preserving_proto_field_name=True)


def _response(response):
    return {
        "model": (response.model_name, response.model_version),
        "id": response.id,
        "parameters": wire.parameters(response),
        "outputs": [(each.name, each.datatype, list(each.shape)) for each in response.outputs],
        "contents": list(response.raw_output_contents),
    }


def _binary_response(reply):
    document, tail = reply.json(), io.BytesIO(reply.tail())
    outputs = document["outputs"]
    sizes = [each.get("parameters", {}).get("binary_data_size", 0) for each in outputs]
    return {
        "model": (document["model_name"], document["model_version"]),
        "id": document.get("id", ""),
        "parameters": document.get("parameters", {}),
        "outputs": [(each["name"], each["datatype"], each["shape"]) for each in outputs],
        "contents": [tail.read(size) for size in sizes],
    }


def status(answer):
    return answer.code if isinstance(answer, Failed) else "OK"


def reported(answer, output="SEEN"):
    """The JSON in the first element of a model's output."""
    assert not isinstance(answer, Failed), answer
    index = [name for name, _, _ in answer["outputs"]].index(output)
    return json.loads(deserialize_bytes_tensor(answer["contents"][index])[0])


def keeping(phrase, seen):
    """Cut each error's text down to the phrase, if it has it. inferlane adds the cause."""
    if isinstance(seen, Failed):
        return (
            seen._replace(text=phrase)
            if phrase is not None and phrase in (seen.text or "")
            else seen
        )
    if isinstance(seen, dict):
        return {key: keeping(phrase, value) for key, value in seen.items()}
    return [keeping(phrase, item) for item in seen] if isinstance(seen, list) else seen
