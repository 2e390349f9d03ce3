"""A worker's end of its socket, shared by all of the worker's threads."""

import contextlib
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Protocol, TypeVar

from inferlane.ipc import framing
from inferlane.ipc.messages import Message

T = TypeVar("T")

_FRESH_SECONDS = 0.001
_REST_SECONDS = 0.002
_LONG_SECONDS = 0.005
_MAX_WAITS_FOR_PUMP = 100


class Outbox:
    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._pending: deque[Message] = deque()
        self._lock = threading.Lock()
        self.inherited = False  # true in a forked child, which must not use its parent's socket

    def post(self, message: Message) -> None:
        """Queue a message to leave with the next one that is sent. Safe in a finalizer."""
        self._pending.append(message)

    def send(self, message: Message, *, wait: bool = True) -> None:
        """Write all queued messages. Without `wait`, leave them to a thread that is writing."""
        self._pending.append(message)
        self.flush(wait=wait)

    def flush(self, *, wait: bool = True) -> None:
        pending = self._pending
        while not self.inherited and self._lock.acquire(wait):
            try:
                messages = []
                for _ in range(len(pending)):
                    messages.append(pending.popleft())
                if messages:
                    self._socket.sendall(framing.encode(messages))
            except OSError:
                pass  # the front end is gone, and the inbox will notice
            finally:
                self._lock.release()
            if not pending:
                return
            wait = False


class Source(Protocol):
    """A second socket for the inbox to watch."""

    fd: int

    def read(self) -> bool:
        """Handle what has arrived, without waiting. False once there can be no more."""


class Inbox:
    """Hands each message to `handle`, in order. `handle` must not wait for another message.

    `pump` reads in the background, so that a cancellation arrives while a model runs. A thread
    that waits for a message reads the socket itself when it can: waking one thread in order to
    wake another would add a context switch to every request and every BLS call.
    """

    def __init__(
        self, sock: socket.socket, handle: Callable[[Message], None], on_close: Callable[[], None]
    ) -> None:
        self._socket = sock
        self._fd = sock.fileno()
        self._handle = handle
        self._on_close = on_close
        self._decoder = framing.Decoder()
        self._buffer = memoryview(bytearray(framing.READ_SIZE))
        self._reading = threading.Lock()
        self._taken = False  # a thread is blocked on the socket in `take`
        self.is_needed = False  # some thread relies on `pump`, so `pump` must not sleep
        self._fresh_until = 0.0
        self._closed = False
        # Only epoll can take the socket from a sleeping thread without waking it.
        self._epoll = select.epoll() if hasattr(select, "epoll") else None
        if self._epoll:
            self._epoll.register(self._fd, select.EPOLLIN)
        self._source: Source | None = None
        self._both = select.poll()
        self._both.register(self._fd, select.POLLIN)

    def attach(self, source: Source) -> None:
        """Only `handle` may call this and `detach`."""
        assert self._epoll
        self._source = source
        self._both.register(source.fd, select.POLLIN)
        self._epoll.register(source.fd, 0 if self._taken else select.EPOLLIN)

    def detach(self) -> None:
        if self._source and self._epoll:
            self._both.unregister(self._source.fd)
            self._epoll.unregister(self._source.fd)
            self._source = None

    def pump(self) -> None:
        """Read until the front end closes the socket."""
        while not self._closed:
            if self._epoll is None:
                self._read(0)
                continue
            self._epoll.poll()
            with self._reading, contextlib.suppress(BlockingIOError):
                self._read_source()
                self._read(socket.MSG_DONTWAIT)
            if not self.is_needed:  # a lane with short batches reads the next ones itself
                time.sleep(_REST_SECONDS)

    def take(self, queue: SimpleQueue[T]) -> T:
        """Wait for an item of a queue that only `handle` fills and only the caller empties."""
        if self._epoll is None:
            return queue.get()
        if not queue.empty():
            if time.monotonic() > self._fresh_until:
                self._catch_up()
        elif not self._take_over():
            self.is_needed = True
        else:
            try:
                self._taken = True
                self._epoll.modify(self._fd, 0)
                if self._source:
                    self._epoll.modify(self._source.fd, 0)
                while queue.empty() and not self._closed:
                    if self._source:
                        self._read_either()
                    else:
                        self._read(0)
            finally:
                self._taken = False
                if self._source:
                    self._epoll.modify(self._source.fd, select.EPOLLIN)
                self._reading.release()
                self._epoll.modify(self._fd, select.EPOLLIN)
            self._fresh_until = time.monotonic() + _FRESH_SECONDS
        return queue.get()

    def _take_over(self) -> bool:
        if self._reading.acquire(blocking=False):
            return True
        # If no other thread is in `take`, then `pump` has the socket and will soon release it.
        return not (self._taken or self.is_needed) and self._reading.acquire(timeout=_LONG_SECONDS)

    def _catch_up(self) -> None:
        """Read any cancellations that `pump` missed while native code held the GIL."""
        for _ in range(_MAX_WAITS_FOR_PUMP):
            if self._taken:
                break
            if self._reading.acquire(timeout=_FRESH_SECONDS):
                try:
                    self._read(socket.MSG_DONTWAIT)
                except BlockingIOError:
                    pass
                finally:
                    self._reading.release()
                break
        self._fresh_until = time.monotonic() + _FRESH_SECONDS

    def _read_either(self) -> None:
        for fd, _ in self._both.poll():
            if fd == self._fd:
                self._read(0)
            else:
                self._read_source()

    def _read_source(self) -> None:
        if self._source and not self._source.read():
            self.detach()

    def _read(self, flags: int) -> None:
        try:
            size = self._socket.recv_into(self._buffer, 0, flags)
        except ConnectionError:
            size = 0
        if size:
            for message in self._decoder.feed(self._buffer[:size]):
                self._handle(message)
        elif not self._closed:
            self._closed = True
            self._on_close()
