"""Memory stays bounded when clients send more than a model takes, or read less than it gives."""

import asyncio
import json
import math
import socket
import time
from collections import Counter
from concurrent.futures import as_completed

import aiohttp
import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.support.clients import infer, infer_later
from tests.support.gates import ONE, failure
from tests.support.memory import MB, Growth
from tests.support.models import X_TO_Y, inp, parameter, step
from tests.support.server import PATIENCE, eventually
from tests.support.web import JSON_SIZE, Web

pytestmark = pytest.mark.slow

STALLED = """
class TritonPythonModel:
    def execute(self, requests):
        wait_for_file("go")
        return [reply(Y=get(request, "X")[:1]) for request in requests]
"""
# For X = [number, size]. A file's length shows how far it is.
LARGE = """
class TritonPythonModel:
    def execute(self, requests):
        with open(HERE / "progress", "ab") as progress:
            progress.write(b"." * len(requests))
        pairs = [get(request, "X").astype(int) for request in requests]
        return [reply(Y=np.full(size, number, np.float32)) for number, size in pairs]
"""
ALONE = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1)]


def message(model, values, **parameters):
    request = service_pb2.ModelInferRequest(model_name=model, raw_input_contents=[values.tobytes()])
    request.inputs.add(name="X", datatype="FP32", shape=values.shape)
    for key, value in parameters.items():
        setattr(
            request.parameters[key], f"{type(value).__name__}_param".replace("int", "int64"), value
        )
    return request


async def flood_grpc(server, values, count, on_refusal, connections=1):
    data = message("stalled", values).SerializeToString()
    channels = [grpc.aio.insecure_channel(server.address, ALONE) for _ in range(connections)]

    async def call(channel):
        try:
            await channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(data)
        except grpc.RpcError as error:
            on_refusal()
            return "retry" if error.code() is grpc.StatusCode.UNAVAILABLE else error.details()
        return "answered"

    try:
        return await asyncio.gather(*(call(channels[n % connections]) for n in range(count)))
    finally:
        for channel in channels:
            await channel.close()


async def flood_many_connections(*arguments):
    return await flood_grpc(*arguments, connections=50)


async def flood_http(server, values, count, on_refusal):
    tensor = {"name": "X", "datatype": "FP32", "shape": values.shape}
    tensor["parameters"] = {"binary_data_size": values.nbytes}
    head = json.dumps({"inputs": [tensor]}).encode()
    url, body = f"http://{server.http_address}/v2/models/stalled/infer", head + values.tobytes()

    async def call():
        async with session.post(url, data=body, headers={JSON_SIZE: str(len(head))}) as response:
            if response.status == 200:
                return "answered"
            on_refusal()
            return "retry" if response.status == 503 else await response.text()

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        return await asyncio.gather(*(call() for _ in range(count)))


@pytest.mark.filterwarnings("ignore:Sending a large body")
@pytest.mark.parametrize(
    ("flood", "size"),
    [
        (flood_grpc, MB // 5),
        (flood_grpc, 4 * MB),
        (flood_grpc, 25 * MB),
        (flood_many_connections, 4 * MB),
        (flood_http, 4 * MB),
    ],
)
def test_800_mb_offered_to_a_stalled_model(serve, repository, flood, size):
    repository.add("stalled", STALLED)
    repository.add("other")
    server = serve()
    client, count = server.client(), 800 * MB // size
    fits = math.ceil((192 << 20) / size)

    async def run():
        refusals, all_refused = [], asyncio.Event()

        def on_refusal():
            refusals.append(1)
            if len(refusals) == count - fits:
                all_refused.set()

        endings = asyncio.create_task(flood(server, np.zeros(size // 4, "f"), count, on_refusal))
        async with asyncio.timeout(PATIENCE):
            while not all_refused.is_set():
                assert await asyncio.to_thread(client.is_server_live)
                assert (await asyncio.to_thread(infer, client, "other", ONE))["Y"] == 2
        peak = growth.peak
        repository.touch("stalled", "go")
        return Counter(await endings), peak

    with Growth(server) as growth:
        endings, peak = asyncio.run(run())
    print("grew by", peak // MB)
    assert endings == {"answered": fits, "retry": count - fits}
    assert 200 * MB < peak < 400 * MB


def test_uploads_that_never_end_keep_nobody_out(serve, repository):
    repository.add("other")
    server = serve()
    web, stuck = Web(server.http_address), []
    for _ in range(6):
        stuck.append(web.socket())
        stuck[-1].sendall(b"POST /v2/models/other/infer HTTP/1.1\r\nHost: a\r\n")
        stuck[-1].sendall(b"Content-Length: 1000000000\r\n\r\n{")
    try:
        assert web.send(message("other", np.zeros(MB, "f"))).tail() == np.ones(MB, "f").tobytes()
    finally:
        for connection in stuck:
            connection.shutdown(socket.SHUT_RDWR)
            connection.close()


@pytest.mark.parametrize("model", ["large", "ensemble", "sequences"])
def test_a_stream_that_is_owed_1_gb_and_not_read(serve, repository, model):
    config = X_TO_Y + (
        "sequence_batching { max_sequence_idle_microseconds: 99000000 }" * (model == "sequences")
    )
    name = model.replace("ensemble", "large")
    folder = repository.add(name, LARGE, config)
    repository.add_ensemble("ensemble", X_TO_Y, step(name, {"X": "X"}, {"Y": "Y"}))
    server, count = serve(), 500
    requests = [
        message(
            model,
            np.array([n, MB // 2], "f"),
            sequence_id=int(model == "sequences"),
            sequence_start=n == 0,
        )
        for n in range(count)
    ]
    options = [*ALONE, ("grpc.http2.bdp_probe", 0)]
    with grpc.insecure_channel(server.address, options) as channel, Growth(server) as growth:
        call = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(iter(requests))
        eventually((folder / "progress").exists)
        before = 0
        while (run := (folder / "progress").stat().st_size) != before:  # stopping is no event
            before = run
            time.sleep(0.5)
        assert run < count // 4
        if model != "sequences":
            assert infer(server.client(), name, {"X": np.array([7, 1], "f")})["Y"] == 7
        got = [np.frombuffer(m.infer_response.raw_output_contents[0], "f")[-1] for m in call]
    assert got == list(range(count))
    assert growth.peak < 200 * MB


def test_an_ensemble_counts_the_tensors_that_wait_for_a_later_step(serve, repository):
    repository.add("stalled", STALLED)
    repository.add("last", config=X_TO_Y + inp("BIG"))
    repository.add_ensemble(
        "both",
        X_TO_Y + inp("BIG") + parameter("inferlane.max_queue_bytes", 1000),
        step("stalled", {"X": "X"}, {"Y": "t"}),
        step("last", {"X": "t", "BIG": "BIG"}, {"Y": "Y"}),
    )
    client, arrays = serve().client(), {**ONE, "BIG": np.zeros(250, "f")}
    calls = [infer_later(client, "both", arrays) for _ in range(2)]
    refused = next(as_completed(calls, PATIENCE))
    assert failure(refused.result)[0] == "UNAVAILABLE"
    repository.touch("stalled", "go")
    assert [call.result()["Y"] for call in calls if call is not refused] == [2]
    assert infer(client, "both", arrays)["Y"] == 2
