"""Keeps a number of requests in flight on loopback for a time, and checks every answer.

The requests are sent in a cycle. Neighbours differ, so a stale or misplaced answer is wrong.
"""

import contextlib
import itertools
import re
import selectors
import socket
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from benchmarks.http2 import Connection, framed

SERVICE = "/inference.GRPCInferenceService/"
PATIENCE = 120
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)


@dataclass
class Traffic:
    request: bytes  # a ModelInferRequest, or a whole HTTP request
    verify: Callable[[bytes, int], None]  # raises unless that is the right nth response
    in_flight: int
    responses: int = 1  # to each request
    _good: dict[int, bytes] = field(default_factory=dict)

    def check(self, answer: bytes, index: int = 0) -> None:
        """Decoding is dear, so an answer that repeats a verified one is only compared."""
        if self._good.get(index) != answer:
            self.verify(answer, index)
            self._good[index] = answer


@dataclass
class Timings:
    latencies: list[float] = field(default_factory=list)
    firsts: list[float] = field(default_factory=list)  # until a stream's first response
    seconds: float = 0.0


def unary(port: int, kinds: Sequence[Traffic], seconds: float, connections: int = 1) -> Timings:
    """The requests in flight are shared equally among the connections."""
    turns = itertools.cycle([(framed(each.request), each) for each in kinds])
    timings, in_flight = Timings(), kinds[0].in_flight // connections
    began: dict[Connection, dict[int, tuple[float, Traffic]]] = {}
    answered: set[tuple[Connection, int]] = set()

    def refill(connection: Connection) -> None:
        calls = began[connection]
        while len(calls) < in_flight and (now := perf_counter()) < start + seconds:
            message, traffic = next(turns)
            calls[stream := connection.open()] = now, traffic
            connection.send(stream, message, last=True)
        connection.flush()
        if not calls:
            selector.unregister(connection)
            del began[connection]

    with contextlib.ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        for _ in range(connections):
            connection = Connection(port, SERVICE + "ModelInfer", PATIENCE)
            stack.callback(connection.close)
            selector.register(connection, selectors.EVENT_READ, connection)
            began[connection] = {}
        start = perf_counter()
        for connection in list(began):
            refill(connection)
        while began:
            # A lone connection waits in its read, which spares the client a system call.
            for connection in _readable(selector) if connections > 1 else list(began):
                calls = began[connection]
                for stream, answer in connection.exchange():
                    if answer is not None:
                        calls[stream][1].check(answer)
                        answered.add((connection, stream))
                    elif (connection, stream) in answered:
                        answered.remove((connection, stream))
                        timings.latencies.append(perf_counter() - calls.pop(stream)[0])
                    else:
                        raise RuntimeError("a call ended with an error")
                refill(connection)
        timings.seconds = perf_counter() - start
    return timings


def stream(port: int, kinds: Sequence[Traffic], seconds: float) -> Timings:
    """On one stream, to a model that answers its requests in order."""
    turns = itertools.cycle([(framed(each.request), each) for each in kinds])
    timings, in_flight, index = Timings(), kinds[0].in_flight, 0
    began: deque[tuple[float, Traffic]] = deque()
    path = SERVICE + "ModelStreamInfer"
    with contextlib.closing(Connection(port, path, PATIENCE)) as connection:
        call, start = connection.open(), perf_counter()
        while True:
            while len(began) < in_flight and (now := perf_counter()) < start + seconds:
                message, traffic = next(turns)
                began.append((now, traffic))
                connection.send(call, message, last=False)
            if not began:
                break
            for _, answer in connection.exchange():
                if answer is None:
                    raise RuntimeError("the stream ended")
                sent, traffic = began[0]
                traffic.check(answer, index)
                if index == 0:
                    timings.firsts.append(perf_counter() - sent)
                if not (index := (index + 1) % traffic.responses):
                    timings.latencies.append(perf_counter() - sent)
                    began.popleft()
        timings.seconds = perf_counter() - start
    return timings


def http(port: int, kinds: Sequence[Traffic], seconds: float) -> Timings:
    turns, timings = itertools.cycle(kinds), Timings()
    began: dict[socket.socket, tuple[float, Traffic]] = {}

    def send(one: socket.socket) -> None:
        traffic = next(turns)
        began[one] = perf_counter(), traffic
        one.sendall(traffic.request)

    with contextlib.ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        start = perf_counter()
        for _ in range(kinds[0].in_flight):
            one = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            one.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            selector.register(one, selectors.EVENT_READ, (one, bytearray()))
            send(one)
        while began:
            for one, buffer in _readable(selector):
                if not (data := one.recv(1 << 16)):
                    raise ConnectionError("the server closed the connection")
                buffer += data
                head, found, body = bytes(buffer).partition(b"\r\n\r\n")
                if not found or ((size := _LENGTH.search(head)) and len(body) < int(size[1])):
                    continue
                sent, traffic = began.pop(one)
                traffic.check(body)
                buffer.clear()
                timings.latencies.append((now := perf_counter()) - sent)
                if now < start + seconds:
                    send(one)
        timings.seconds = perf_counter() - start
    return timings


def _readable(selector: selectors.BaseSelector) -> list[Any]:
    if not (ready := selector.select(PATIENCE)):
        raise TimeoutError("no answer came")
    return [key.data for key, _ in ready]
