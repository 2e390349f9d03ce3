"""Keeps a number of requests in flight on loopback for a time, and checks every answer."""

import contextlib
import re
import selectors
import socket
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter

from benchmarks.http2 import Connection, framed

_SERVICE = "/inference.GRPCInferenceService/"
_PATIENCE = 120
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


def unary(port: int, traffic: Traffic, seconds: float) -> Timings:
    timings, message, start = Timings(), framed(traffic.request), perf_counter()
    began: dict[int, float] = {}
    answered: set[int] = set()
    with contextlib.closing(Connection(port, _SERVICE + "ModelInfer", _PATIENCE)) as connection:
        while True:
            while len(began) < traffic.in_flight and (now := perf_counter()) < start + seconds:
                began[stream := connection.open()] = now
                connection.send(stream, message, last=True)
            if not began:
                break
            for stream, answer in connection.exchange():
                if answer is not None:
                    traffic.check(answer)
                    answered.add(stream)
                elif stream in answered:
                    answered.remove(stream)
                    timings.latencies.append(perf_counter() - began.pop(stream))
                else:
                    raise RuntimeError("a call ended with an error")
    timings.seconds = perf_counter() - start
    return timings


def stream(port: int, traffic: Traffic, seconds: float) -> Timings:
    """On one stream, to a model that answers its requests in order."""
    timings, message, start, index = Timings(), framed(traffic.request), perf_counter(), 0
    began: deque[float] = deque()
    path = _SERVICE + "ModelStreamInfer"
    with contextlib.closing(Connection(port, path, _PATIENCE)) as connection:
        call = connection.open()
        while True:
            while len(began) < traffic.in_flight and (now := perf_counter()) < start + seconds:
                began.append(now)
                connection.send(call, message, last=False)
            if not began:
                break
            for _, answer in connection.exchange():
                if answer is None:
                    raise RuntimeError("the stream ended")
                traffic.check(answer, index)
                if index == 0:
                    timings.firsts.append(perf_counter() - began[0])
                if not (index := (index + 1) % traffic.responses):
                    timings.latencies.append(perf_counter() - began.popleft())
    timings.seconds = perf_counter() - start
    return timings


def http(port: int, traffic: Traffic, seconds: float) -> Timings:
    timings, start = Timings(), perf_counter()
    with contextlib.ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        began: dict[socket.socket, float] = {}
        for _ in range(traffic.in_flight):
            one = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            one.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            selector.register(one, selectors.EVENT_READ, (one, bytearray()))
            began[one] = perf_counter()
            one.sendall(traffic.request)
        while began:
            if not (ready := selector.select(_PATIENCE)):
                raise TimeoutError("no answer came")
            for key, _ in ready:
                one, buffer = key.data
                if not (data := one.recv(1 << 16)):
                    raise ConnectionError("the server closed the connection")
                buffer += data
                head, found, body = bytes(buffer).partition(b"\r\n\r\n")
                if not found or ((size := _LENGTH.search(head)) and len(body) < int(size[1])):
                    continue
                traffic.check(body)
                buffer.clear()
                timings.latencies.append((now := perf_counter()) - began.pop(one))
                if now < start + seconds:
                    began[one] = now
                    one.sendall(traffic.request)
    timings.seconds = perf_counter() - start
    return timings
