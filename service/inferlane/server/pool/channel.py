"""The front end's end of a worker's socket."""

import asyncio
import socket
import threading
from collections.abc import Callable
from typing import ClassVar

from inferlane.ipc import framing
from inferlane.ipc.messages import Message

_MAX_POSTED_SECONDS = 0.02


class Channel:
    """Everything sent in one turn of the event loop leaves in one write.

    It drives the socket itself because an asyncio transport stops reading when a write fails, and
    a dead worker's last messages tell which requests it finished.
    """

    # The channels that are written to while a worker's messages are handled. They are flushed right
    # afterwards, so that a pipeline's next step does not wait for the rest of the loop's turn.
    _to_flush: "ClassVar[list[Channel] | None]" = None

    def __init__(
        self, sock: socket.socket, handle: Callable[[Message], None], on_end: Callable[[], None]
    ) -> None:
        self._socket = sock
        self._handle = handle
        self._on_end = on_end
        self._loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        self._decoder = framing.Decoder()
        self._received = memoryview(bytearray(framing.READ_SIZE))
        self._pending: list[Message] = []
        self._posted: list[Message] = []
        self._timer: asyncio.TimerHandle | None = None
        self._unsent = bytearray()
        self.closed = False
        sock.setblocking(False)
        self._loop.add_reader(sock.fileno(), self._read)

    def send(self, message: Message) -> None:
        if self.closed:
            return
        if not self._pending:
            if Channel._to_flush is None:
                self._loop.call_soon(self.flush)
            else:
                Channel._to_flush.append(self)
        self._pending.append(message)

    def post(self, message: Message) -> None:
        """For a message that is not worth waking the worker. It leaves with the next, or soon."""
        if not self.closed:
            self._posted.append(message)
            self._timer = self._timer or self._loop.call_later(_MAX_POSTED_SECONDS, self._on_timer)

    def send_from_finalizer(self, message: Message, *, is_urgent: bool = True) -> None:
        """The garbage collector runs on whichever thread it likes."""
        if threading.get_ident() == self._thread:
            (self.send if is_urgent else self.post)(message)
        elif not self.closed:
            self._loop.call_soon_threadsafe(self.send, message)

    def drain(self) -> None:
        """Handle all that has arrived."""
        while not self.closed and self._read():
            pass

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
            self._socket.close()

    def _read(self) -> bool:
        try:
            size = self._socket.recv_into(self._received)
        except BlockingIOError:
            return False
        except ConnectionError:
            size = 0
        if not size:
            self.close()
            self._on_end()
            return False
        outer = Channel._to_flush
        written: list[Channel] = []
        Channel._to_flush = written
        try:
            for message in self._decoder.feed(self._received[:size]):
                self._handle(message)
        except Exception:
            # Messages were lost with it, so the requests on this channel could only hang.
            self.close()
            self._on_end()
            raise
        finally:
            Channel._to_flush = outer
            for channel in written:
                channel.flush()
        return True

    def flush(self) -> None:
        messages, self._pending = self._pending, []
        if self.closed or not messages:
            return
        if self._posted:
            messages, self._posted = self._posted + messages, []
        frame = framing.encode(messages)
        if self._unsent:
            self._unsent += frame
        elif (sent := self._write(frame)) < len(frame):
            self._unsent += memoryview(frame)[sent:]
            self._loop.add_writer(self._socket.fileno(), self._resume_writing)

    def _on_timer(self) -> None:
        self._timer, posted, self._posted = None, self._posted, []
        for message in posted:
            self.send(message)

    def _resume_writing(self) -> None:
        del self._unsent[: self._write(self._unsent)]
        if not self._unsent:
            self._loop.remove_writer(self._socket.fileno())

    def _write(self, data: bytes | bytearray) -> int:
        try:
            return self._socket.send(data)
        except BlockingIOError:
            return 0
        except ConnectionError:
            return len(data)  # reading finds the end, after what the worker did send
