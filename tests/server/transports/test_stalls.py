"""Callers that stop in the middle of a request keep nobody else waiting."""

import asyncio
import contextlib
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from inferlane.core.allocator import bytes_in_use
from inferlane.server.transports import intake
from tests.server.transports.test_connections import DATA, PING, Frames
from tests.support.transports import Transport
from tests.support.web import Web

FLAGS = ("--stream-stall-timeout-secs=0",)  # so that no stalled caller is ever dropped
# If each of them cost the others a tenth of a second, the wait would be twice the deadline.
STALLED, DEADLINE = 300, 15
PART = struct.pack(">?I", False, 1 << 20) + bytes(100)
HEAD = b"POST /v2/models/m/infer HTTP/1.1\r\nHost: h\r\n"
SIZED = HEAD + b"Content-Length: 1000000\r\n\r\n"
CHUNKED = HEAD + b"Transfer-Encoding: chunked\r\n\r\n"
slow = pytest.mark.slow


def build(repository):
    repository.add("m")


def assert_others_are_answered(server, name):
    transport = Transport(name)

    def call(size):
        inputs = transport.inputs({"X": np.zeros(size, "f")})
        with transport.connect(server) as client:
            return client.infer("m", inputs).as_numpy("Y").sum()

    sizes, threads = [1, 250_000] * 8, ThreadPoolExecutor(8)
    try:
        assert list(threads.map(call, sizes, timeout=DEADLINE)) == sizes
    finally:
        threads.shutdown(wait=False)


@pytest.mark.parametrize(
    ("method", "connections", "sent"),
    [
        ("ModelInfer", 1, PART),
        pytest.param("ModelInfer", 1, b"", marks=slow),
        pytest.param("ModelInfer", STALLED, PART, marks=slow),
        pytest.param("ModelInfer", STALLED, b"", marks=slow),
        ("ModelStreamInfer", 1, PART),
        ("ServerLive", 1, PART),
    ],
    ids=lambda value: ("midway" if value else "early") if isinstance(value, bytes) else None,
)
def test_on_grpc(server, method, connections, sent):
    with contextlib.ExitStack() as exits:
        for _ in range(connections):
            peer = exits.enter_context(Frames(server.address))
            for stream in range(1, 2 * STALLED // connections, 2):
                peer.open(method, stream)
                if sent:
                    peer.send(DATA, sent, stream=stream)
            peer.send(PING, bytes(8))
            peer.next(PING)  # the server has read all that came before
        assert_others_are_answered(server, "grpc")


@pytest.mark.parametrize(
    "sent",
    [
        pytest.param(HEAD, id="in the headers"),
        pytest.param(SIZED, id="before the body"),
        pytest.param(SIZED + b"{", id="early in the body"),
        pytest.param(SIZED + bytes(40_000), id="midway"),
        pytest.param(CHUNKED + b"fffff\r\n" + bytes(40_000), id="midway in a chunk", marks=slow),
    ],
)
def test_on_http(server, sent):
    web = Web(server.http_address)
    with contextlib.ExitStack() as exits:
        for _ in range(STALLED):
            exits.enter_context(web.socket()).sendall(sent)
        assert web.get("/v2/health/live").status == 200
        assert_others_are_answered(server, "http")


@pytest.mark.parametrize(("front_ends", "turns"), [(1, [1, 2, 4, 8, 16]), (4, [1, 1, 1, 2, 4])])
def test_front_ends_share_the_extra_turns_that_stalls_give_out(monkeypatch, front_ends, turns):
    monkeypatch.setattr(intake, "_CHECK_SECONDS", 600)  # the test makes the checks

    async def turns_of_each_check():
        limit, totals = intake.Intake(front_ends, None), []
        waiting = [asyncio.create_task(limit.enter(peer)) for peer in range(100)]
        for _ in range(len(turns) + 1):
            await asyncio.sleep(0)
            totals.append(sum(task.done() for task in waiting))
            limit._check(bytes_in_use())
        return np.diff(totals).tolist()

    assert asyncio.run(turns_of_each_check()) == turns
