"""The front end's end of a worker's socket."""

import asyncio
import socket
import threading
from collections.abc import Callable
from typing import ClassVar

from inferlane.ipc import framing
from inferlane.ipc.messages import Message


class Channel:
    """Everything sent in one turn of the event loop leaves in one write.

    It drives the socket itself because a transport stops reading when a write fails, and the
    last words of a dead worker tell which requests it finished.
    """

    # While a worker's messages are handled, the channels that they lead on to. A pipeline's next
    # step then need not wait for the rest of the turn.
    _caused: "ClassVar[list[Channel] | None]" = None

    def __init__(
        self, sock: socket.socket, handle: Callable[[Message], None], on_end: Callable[[], None]
    ) -> None:
        self._socket = sock
        self._handle = handle
        self._on_end = on_end
        self._loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        self._decoder = framing.Decoder()
        self._pending: list[Message] = []
        self._unsent = bytearray()
        self.closed = False
        sock.setblocking(False)
        self._loop.add_reader(sock.fileno(), self._read)

    def send(self, message: Message) -> None:
        if self.closed:
            return
        if not self._pending:
            if Channel._caused is None:
                self._loop.call_soon(self.flush)
            else:
                Channel._caused.append(self)
        self._pending.append(message)

    def send_from_finalizer(self, message: Message) -> None:
        """The garbage collector runs on whichever thread it likes."""
        if threading.get_ident() == self._thread:
            self.send(message)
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
            data = self._socket.recv(framing.READ_SIZE)
        except BlockingIOError:
            return False
        except ConnectionError:
            data = b""
        if not data:
            self.close()
            self._on_end()
            return False
        outer, caused = Channel._caused, list[Channel]()
        Channel._caused = caused
        try:
            for message in self._decoder.feed(data):
                self._handle(message)
        except Exception:
            # Messages were lost with it, so the requests on this channel could only hang.
            self.close()
            self._on_end()
            raise
        finally:
            Channel._caused = outer
            for channel in caused:
                channel.flush()
        return True

    def flush(self) -> None:
        messages, self._pending = self._pending, []
        if self.closed or not messages:
            return
        frame = framing.encode(messages)
        if self._unsent:
            self._unsent += frame
        elif (sent := self._write(frame)) < len(frame):
            self._unsent += memoryview(frame)[sent:]
            self._loop.add_writer(self._socket.fileno(), self._resume_writing)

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
