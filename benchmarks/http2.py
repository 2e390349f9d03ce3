"""Just enough HTTP/2 to make gRPC calls.

A gRPC library costs the client about as much CPU as the server spends, on the same cores, and
would flatten every ratio. perf_analyzer is light, but needs calls that KServe and MLServer lack.
"""

import socket
import struct
from collections import deque
from collections.abc import Iterator

_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _GOAWAY, _WINDOW = 0, 1, 3, 4, 6, 7, 8
_END_STREAM, _ACK, _END_HEADERS = 1, 1, 4
_INITIAL_WINDOW, _MAX_FRAME = 4, 5
_WIDE = 1 << 30
_HEAD = struct.Struct(">IBI")


def _frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return _HEAD.pack(len(payload) << 8 | kind, flags, stream) + payload


def _header_block(path: str) -> bytes:
    fields = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "localhost"}
    fields |= {"content-type": "application/grpc", "te": "trailers"}
    return b"".join(
        bytes([0, len(name)]) + name.encode() + bytes([len(value)]) + value.encode()
        for name, value in fields.items()
    )


def framed(message: bytes) -> bytes:
    return struct.pack(">BI", 0, len(message)) + message


class _Call:
    __slots__ = ("incoming", "received", "sent", "unsent")

    def __init__(self) -> None:
        self.unsent: deque[tuple[memoryview, bool]] = deque()
        self.sent = self.received = 0  # less what window updates have made up for
        self.incoming = bytearray()


class Connection:
    def __init__(self, port: int, path: str, patience: float) -> None:
        self._socket = socket.create_connection(("127.0.0.1", port), patience)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._block = _header_block(path)
        self._calls: dict[int, _Call] = {}
        self._sending: dict[int, _Call] = {}
        self._next_id = 1
        self._window = self._stream_window = 65_535
        self._max_frame = 16_384
        self._received = 0
        self._buffer = bytearray()
        self._scratch = memoryview(bytearray(1 << 20))
        settings = struct.pack(">HIHI", _INITIAL_WINDOW, _WIDE, _MAX_FRAME, 1 << 20)
        self._out: list[bytes | memoryview] = [
            b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
            _frame(_SETTINGS, 0, 0, settings),
            _frame(_WINDOW, 0, 0, _WIDE.to_bytes(4)),
        ]

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def open(self) -> int:
        stream, self._next_id = self._next_id, self._next_id + 2
        self._calls[stream] = _Call()
        self._out.append(_frame(_HEADERS, _END_HEADERS, stream, self._block))
        return stream

    def send(self, stream: int, message: bytes, *, last: bool) -> None:
        """`message` is `framed`."""
        call = self._sending[stream] = self._calls[stream]
        call.unsent.append((memoryview(message), last))

    def exchange(self) -> Iterator[tuple[int, bytes | None]]:
        """Write, read once, and yield each stream's messages and then None at its end."""
        self.flush()
        size = self._socket.recv_into(self._scratch)
        if not size:
            raise ConnectionError("the server closed the connection")
        buffer, position = self._buffer, 0
        buffer += self._scratch[:size]
        while len(buffer) - position >= _HEAD.size:
            word, flags, stream = _HEAD.unpack_from(buffer, position)
            start = position + _HEAD.size
            if (end := start + (word >> 8)) > len(buffer):
                break
            position, kind = end, word & 0xFF
            if kind == _DATA:
                yield from self._on_data(stream, buffer, start, end)
            elif (kind == _HEADERS and flags & _END_STREAM) or kind == _RESET:
                if self._calls.pop(stream, None):
                    self._sending.pop(stream, None)
                    yield stream, None
            elif kind != _HEADERS:
                self._on_control(kind, flags, stream, bytes(buffer[start:end]))
        del buffer[:position]

    def _on_data(
        self, stream: int, buffer: bytearray, start: int, end: int
    ) -> Iterator[tuple[int, bytes]]:
        call = self._calls[stream]
        with memoryview(buffer) as view:
            call.incoming += view[start:end]
        self._received += end - start
        call.received += end - start
        if self._received > _WIDE // 2:
            self._out.append(_frame(_WINDOW, 0, 0, self._received.to_bytes(4)))
            self._received = 0
        if call.received > _WIDE // 2:
            self._out.append(_frame(_WINDOW, 0, stream, call.received.to_bytes(4)))
            call.received = 0
        data = call.incoming
        while len(data) >= 5 and len(data) >= (stop := 5 + int.from_bytes(data[1:5])):
            with memoryview(data) as view:
                message = bytes(view[5:stop])
            del data[:stop]
            yield stream, message

    def _on_control(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        if kind == _WINDOW and not stream:
            self._window += int.from_bytes(payload)
        elif kind == _WINDOW and stream in self._calls:
            self._calls[stream].sent -= int.from_bytes(payload)
        elif kind == _PING and not flags & _ACK:
            self._out.append(_frame(_PING, _ACK, 0, payload))
        elif kind == _SETTINGS and not flags & _ACK:
            settings = dict(struct.iter_unpack(">HI", payload))
            self._stream_window = settings.get(_INITIAL_WINDOW, self._stream_window)
            self._max_frame = settings.get(_MAX_FRAME, self._max_frame)
            self._out.append(_frame(_SETTINGS, _ACK, 0))
        elif kind == _GOAWAY:
            raise ConnectionError(f"the server went away: {payload[8:]!r}")

    def flush(self) -> None:
        for stream, call in list(self._sending.items()):
            while call.unsent:
                data, last = call.unsent[0]
                room = min(self._window, self._stream_window - call.sent, self._max_frame)
                if (size := min(len(data), room)) <= 0:
                    break
                self._window -= size
                call.sent += size
                flags = _END_STREAM if last and size == len(data) else 0
                self._out += (_HEAD.pack(size << 8 | _DATA, flags, stream), data[:size])
                if size == len(data):
                    call.unsent.popleft()
                else:
                    call.unsent[0] = (data[size:], last)
            else:
                del self._sending[stream]
        small: list[bytes | memoryview] = []
        for piece in self._out:
            if len(piece) < 64 << 10:
                small.append(piece)
            else:
                self._socket.sendall(b"".join(small), socket.MSG_MORE)
                self._socket.sendall(piece)
                small = []
        if small:
            self._socket.sendall(b"".join(small))
        self._out = []
