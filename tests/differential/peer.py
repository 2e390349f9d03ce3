"""Calls either server, and reduces what it answers to plain values that can be compared."""

import http.client
from typing import NamedTuple

import grpc
from google.protobuf.json_format import MessageToDict

from inferlane_protocol import inference_pb2 as pb
from inferlane_protocol.inference_pb2_grpc import GRPCInferenceServiceStub
from tests.support import wire
from tests.support.server import PATIENCE


class Failed(NamedTuple):
    code: str | None  # a stream's error messages have none
    text: str


class Peer:
    def __init__(self, channel, http_address):
        self.channel = channel
        self._stub = GRPCInferenceServiceStub(channel)
        self._http_address = http_address

    def call(self, method, **fields):
        message = getattr(pb, f"{method}Request")(**fields)
        return self._unary(method, message, _plain)

    def infer(self, message):
        return self._unary("ModelInfer", message, _response)

    def report(self, message, output="SEEN"):
        """The JSON in a model's output."""
        return wire.json_in(self._stub.ModelInfer(message, timeout=PATIENCE), output)

    def stream(self, *messages, metadata=()):
        """Every message up to the end of the stream, and then its status unless that is OK."""
        seen = []
        call = self._stub.ModelStreamInfer(iter(messages), timeout=PATIENCE, metadata=metadata)
        try:
            for message in call:
                seen.append(_response(message.infer_response))
                if message.error_message:
                    seen[-1]["error"] = Failed(None, message.error_message)
        except grpc.RpcError as error:
            seen.append(Failed(error.code().name, error.details()))
        return seen

    def http_status(self, path, method="GET"):
        connection = http.client.HTTPConnection(self._http_address, timeout=PATIENCE)
        try:
            connection.request(method, path)
            return connection.getresponse().status
        finally:
            connection.close()

    def _unary(self, method, message, reduce):
        try:
            return reduce(getattr(self._stub, method)(message, timeout=PATIENCE))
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


def keeping(phrase, seen):
    """Cut each error's text down to the phrase, if it has it. inferlane adds the cause."""
    if isinstance(seen, Failed):
        return seen._replace(text=phrase) if phrase is not None and phrase in seen.text else seen
    if isinstance(seen, dict):
        return {key: keeping(phrase, value) for key, value in seen.items()}
    return [keeping(phrase, item) for item in seen] if isinstance(seen, list) else seen
