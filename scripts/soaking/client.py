"""The ways to send a request, and the check of what comes back."""

import asyncio
import contextlib
import itertools
import json
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import grpc
import numpy as np
from numpy.typing import NDArray

from inferlane_protocol import inference_pb2 as pb
from inferlane_protocol.inference_pb2_grpc import GRPCInferenceServiceStub
from soaking.server import HOST, MIB

ANSWERED, TOLD, KILLED = "answered", "failed as told", "failed with a worker"
REFUSED = "refused after a kill"  # and so not in the statistics
GIVING_UP = CANCELLED, LATE, CUT = "cancelled", "past its deadline", "cut off"
LOST = "lost with a front end"

Array = NDArray[np.int32]


@dataclass
class Ask:
    """One request, and what came of it."""

    id: str
    model: str
    x: Array
    expected: list[Array]
    parameters: dict[str, Any]
    # An evicted model forgets why its sequences ended, so its refusal cannot name the kill.
    follows_a_kill: Callable[[], bool] = lambda: False
    received: int = 0
    endings: list[str] = field(default_factory=list)

    def receive(self, request_id: str, y: Array) -> None:
        is_due = self.received < len(self.expected) and not self.endings and request_id == self.id
        if not (is_due and np.array_equal(y.ravel(), self.expected[self.received].ravel())):
            self.endings.append("a wrong answer")
        self.received += 1

    def end(self, error: str = "") -> None:
        if not error:
            is_whole = self.received == len(self.expected) and "fail" not in self.parameters
            ending = ANSWERED if is_whole else "a missing answer"
        elif "failed as told" in error and "fail" in self.parameters:
            ending = TOLD
        elif "START flag" in error and ("instance died" in error or self.follows_a_kill()):
            ending = REFUSED
        elif "killed by SIGKILL" in error or "instance died" in error:
            ending = KILLED
        else:
            ending = f"the error {error[:300]!r}"
        self.endings.append(ending)

    def message(self) -> pb.ModelInferRequest:
        message = pb.ModelInferRequest(model_name=self.model, id=self.id)
        message.inputs.add(name="X", datatype="INT32", shape=self.x.shape)
        message.raw_input_contents.append(self.x.tobytes())
        fields = {bool: "bool_param", int: "int64_param", float: "double_param"}
        for key, value in {**self.parameters, "triton_enable_empty_final_response": True}.items():
            setattr(message.parameters[key], fields[type(value)], value)
        return message

    def read(self, response: pb.ModelInferResponse) -> None:
        for content in response.raw_output_contents:
            self.receive(response.id, np.frombuffer(content, np.int32))


class Client:
    """Each method is one way to send requests. `deadline` is in seconds."""

    def __init__(self, grpc_port: int, http_port: int, channels: int = 1) -> None:
        options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
        # Each has a connection of its own, and soon another if its front end is killed.
        options += [
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.initial_reconnect_backoff_ms", 100),
        ]
        target = f"{HOST}:{grpc_port}"
        self.channels = [grpc.aio.insecure_channel(target, options) for _ in range(channels)]
        self.stubs = itertools.cycle(map(GRPCInferenceServiceStub, self.channels))
        self.http = aiohttp.ClientSession(f"http://{HOST}:{http_port}", read_bufsize=16 * MIB)

    async def aclose(self) -> None:
        for channel in self.channels:
            await channel.close()
        await self.http.close()

    async def unary(self, asks: list[Ask], deadline: float | None) -> None:
        try:
            asks[0].read(await next(self.stubs).ModelInfer(asks[0].message(), timeout=deadline))
        except grpc.aio.AioRpcError as error:
            if not re.search("as told|SIGKILL|instance died|START flag", error.details() or ""):
                raise
            asks[0].end(error.details() or "")
        else:
            asks[0].end()

    async def stream(self, asks: list[Ask], deadline: float | None) -> None:
        by_id = {ask.id: ask for ask in asks}
        call = next(self.stubs).ModelStreamInfer(
            iter([ask.message() for ask in asks]), timeout=deadline
        )
        try:
            async for message in call:
                response = message.infer_response
                by_id[response.id].read(response)
                if message.error_message or response.parameters["triton_final_response"].bool_param:
                    by_id[response.id].end(message.error_message)
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise ConnectionError("gRPC cancelled a stream that it could not write to") from None
        finally:
            call.cancel()

    async def infer(self, asks: list[Ask], deadline: float | None) -> None:
        [ask] = asks
        is_json = ask.x.size < 100
        tensor: dict[str, Any] = {"name": "X", "datatype": "INT32", "shape": ask.x.shape}
        tail = b"" if is_json else ask.x.tobytes()
        tensor |= (
            {"parameters": {"binary_data_size": len(tail)}} if tail else {"data": ask.x.tolist()}
        )
        parameters = {**ask.parameters, "binary_data_output": not is_json}
        head = json.dumps({"id": ask.id, "inputs": [tensor], "parameters": parameters}).encode()
        size = "Inference-Header-Content-Length"
        path, headers = f"/v2/models/{ask.model}/infer", {size: str(len(head))}
        async with (
            asyncio.timeout(deadline),
            self.http.post(path, data=aiohttp.BytesPayload(head + tail), headers=headers) as reply,
        ):
            body = await reply.read()
        split = int(reply.headers.get(size, len(body)))
        document = json.loads(body[:split])
        for output in document.get("outputs", ()):
            y = np.array(output["data"]) if is_json else np.frombuffer(body[split:], np.int32)
            ask.receive(document["id"], y)
        ask.end(document.get("error", ""))

    async def generate_stream(self, asks: list[Ask], deadline: float | None) -> None:
        [ask], error = asks, ""
        path = f"/v2/models/{ask.model}/generate_stream"
        document = {"id": ask.id, "X": ask.x.tolist(), "parameters": ask.parameters}
        async with asyncio.timeout(deadline), self.http.post(path, json=document) as reply:
            body = await reply.read()
        for event in map(json.loads, re.findall(rb"^(?:data: )?(\{.*)", body, re.MULTILINE)):
            if not (error := event.get("error", "")):
                ask.receive(event["id"], np.array(event["Y"]))
        ask.end(error)


Way = Callable[[Client, list[Ask], float | None], Awaitable[None]]


@contextlib.asynccontextmanager
async def cut_off(ports: tuple[int, int], seconds: float) -> AsyncIterator[Client]:
    """A client whose connections break, with no goodbye, that long after they open."""

    async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(ConnectionError):
            while (data := await reader.read(1 << 16)) and not writer.is_closing():
                writer.write(data)

    async def relay_to(port: int) -> asyncio.Server:
        async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            try:
                far_reader, far_writer = await asyncio.open_connection(HOST, port)
            except ConnectionError:  # its front end has just been killed
                writer.transport.abort()
                return
            for each in (writer, far_writer):
                asyncio.get_running_loop().call_later(seconds, each.transport.abort)
            await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

        return await asyncio.start_server(relay, HOST, 0)

    relays = [await relay_to(port) for port in ports]
    client = Client(*(relay.sockets[0].getsockname()[1] for relay in relays))
    try:
        yield client
    finally:
        await client.aclose()
        for each in relays:
            each.close()
