"""Sends a list of texts from a number of callers, each of which waits for its answer.

Requests are encoded before the clock starts and answers decoded after it stops, since the client
shares its cores with the server.
"""

import asyncio
import base64
import contextlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple

import aiohttp
import numpy as np

from benchmarks.http2 import Connection, framed
from benchmarks.load import PATIENCE, SERVICE
from benchmarks.text.tasks import NEW_TOKENS
from inferlane_protocol import inference_pb2 as pb

_COMPLETIONS, _JSON = "/v1/completions", {"Content-Type": "application/json"}
_GREEDY = {"temperature": 0, "max_tokens": NEW_TOKENS}


@dataclass
class Call:
    request: bytes
    began: float = 0.0
    messages: list[bytes] = field(default_factory=list)
    arrivals: list[float] = field(default_factory=list)

    def receive(self, message: bytes) -> None:
        self.messages.append(message)
        self.arrivals.append(perf_counter())


class Client(NamedTuple):
    transport: Callable[[int, str, list[Call], int], None]
    path: str
    encode: Callable[[str, str], bytes]  # a model's name and a text
    decode: Callable[[list[bytes]], Any]


def over_grpc(port: int, path: str, calls: list[Call], callers: int) -> None:
    waiting, running = calls[::-1], {}
    with contextlib.closing(Connection(port, path, PATIENCE)) as connection:
        while waiting or running:
            while waiting and len(running) < callers:
                call = running[stream := connection.open()] = waiting.pop()
                call.began = perf_counter()
                connection.send(stream, framed(call.request), last=True)
            for stream, message in connection.exchange():
                if message is not None:
                    running[stream].receive(message)
                elif not running.pop(stream).messages:
                    raise RuntimeError("a call ended with an error")


def over_http(port: int, path: str, calls: list[Call], callers: int) -> None:
    waiting, url = iter(calls), f"http://127.0.0.1:{port}{path}"

    async def caller() -> None:
        # llama.cpp drops the connection after a stream, though it has offered to keep it.
        connector = aiohttp.TCPConnector(force_close=path == _COMPLETIONS)
        async with aiohttp.ClientSession(connector=connector, headers=_JSON) as session:
            for call in waiting:
                call.began = perf_counter()
                async with session.post(url, data=call.request) as response:
                    if not response.ok:
                        raise RuntimeError(f"status {response.status}: {await response.text()}")
                    async for line in response.content:
                        if line.strip():
                            call.receive(line)

    async def everyone() -> None:
        await asyncio.gather(*(caller() for _ in range(callers)))

    asyncio.run(everyone())


def _v2_request(model: str, shape: list[int], **inputs: str | bool) -> bytes:
    request = pb.ModelInferRequest(model_name=model)
    for name, value in inputs.items():
        if isinstance(value, bool):
            request.inputs.add(name=name, datatype="BOOL", shape=shape)
            request.raw_input_contents.append(bytes([value]))
        else:
            request.inputs.add(name=name, datatype="BYTES", shape=shape)
            data = value.encode()
            request.raw_input_contents.append(len(data).to_bytes(4, "little") + data)
    return request.SerializeToString()


def _v2_text(model: str, text: str) -> bytes:
    return _v2_request(model, [1, 1], TEXT=text)


def _v2_vector(messages: list[bytes]) -> Any:
    (data,) = pb.ModelInferResponse.FromString(messages[0]).raw_output_contents
    return np.frombuffer(data, np.float32)


def _v2_prompt(model: str, text: str) -> bytes:
    sampling = json.dumps({**_GREEDY, "min_tokens": NEW_TOKENS})
    return _v2_request(model, [1], text_input=text, stream=True, sampling_parameters=sampling)


def _v2_completion(messages: list[bytes]) -> str:
    pieces = []
    for message in map(pb.ModelStreamInferResponse.FromString, messages):
        if message.error_message:
            raise RuntimeError(message.error_message)
        pieces += [data[4:] for data in message.infer_response.raw_output_contents]
    return b"".join(pieces).decode()


def _openai_text(model: str, text: str) -> bytes:
    return json.dumps({"model": model, "input": text, "encoding_format": "base64"}).encode()


def _openai_vector(messages: list[bytes]) -> Any:
    (item,) = json.loads(b"".join(messages))["data"]
    return np.frombuffer(base64.b64decode(item["embedding"]), np.float32)


def _openai_prompt(model: str, text: str) -> bytes:
    # llama.cpp has no min_tokens. Its ignore_eos does the same, by barring the end token.
    options = {**_GREEDY, "ignore_eos": True, "stream": True}
    return json.dumps({"model": model, "prompt": text, **options}).encode()


def _openai_completion(messages: list[bytes]) -> str:
    events = [line.removeprefix(b"data:").strip() for line in messages]
    return "".join(json.loads(each)["choices"][0]["text"] for each in events if each != b"[DONE]")


V2 = {
    "embed": Client(over_grpc, SERVICE + "ModelInfer", _v2_text, _v2_vector),
    "generate": Client(over_grpc, SERVICE + "ModelStreamInfer", _v2_prompt, _v2_completion),
}
OPENAI = {
    "embed": Client(over_http, "/v1/embeddings", _openai_text, _openai_vector),
    "generate": Client(over_http, _COMPLETIONS, _openai_prompt, _openai_completion),
}
