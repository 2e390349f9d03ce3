"""The calling end of links: asks for a lease on a callee that is used often, and calls over it."""

import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import Any, cast

from inferlane.ipc import framing
from inferlane.ipc.links import NO_SIGNAL, READ_SIZE, LinkSpec, receive_link, shut_down
from inferlane.ipc.messages import (
    AskLease,
    CallBegan,
    Called,
    Message,
    ReadLedger,
    Reply,
    Resume,
    Run,
    WireTensor,
)
from inferlane.worker.channel import Outbox
from inferlane.worker.runtimes.base import BlsCall

# A lease costs about as much as two calls, so one is asked for only after this many. The number
# doubles whenever a lease is refused or ends early.
_MIN_STREAK, _MAX_STREAK = 8, 256
_MAX_CALLEES = 64
_CALLS_PER_READING = 32  # the ledger has room for about four times as many


def _write(sock: socket.socket, message: Message) -> bool:
    """False if the socket has been shut down."""
    try:
        sock.sendall(framing.encode((message,)), NO_SIGNAL)
    except ConnectionError:
        return False
    return True


class _Link:
    def __init__(self, spec: LinkSpec, sock: socket.socket, ledger: socket.socket) -> None:
        self.spec = spec
        self.calls = 0
        self.ledger = ledger
        self._socket = sock
        self._decoder = framing.Decoder()
        self._all_outputs = tuple(spec.outputs)

    def send(self, call: BlsCall, inputs: list[WireTensor], arrived: float) -> bool:
        """False if the callee will never see the call."""
        header, spec = call.header, self.spec
        if not spec.takes(inputs, header.outputs):
            return False
        if not header.outputs:
            header = header._replace(outputs=self._all_outputs)
        run = Run(spec.lane_id, [(spec.call_id, header[:], inputs, arrived)])
        nbytes = header.nbytes
        for tensor in inputs:
            nbytes += len(cast(bytes, tensor[3]))
        self.calls += 1
        return _write(self.ledger, CallBegan(nbytes)) and _write(self._socket, run)

    def receive(self) -> Reply | None:
        """None if the link has ended, and the reply will go to the front end."""
        try:
            while data := self._socket.recv(READ_SIZE):
                if messages := self._decoder.feed(data):
                    return cast(Reply, messages[0])
        except ConnectionError:
            pass
        return None

    def close(self) -> None:
        shut_down(self._socket)
        self._socket.close()
        self.ledger.close()


@dataclass(slots=True)
class _Callee:
    link: _Link | None = None
    streak: int = 0  # small calls in a row through the front end
    needed: int = _MIN_STREAK

    def back_off(self) -> None:
        self.needed = min(2 * self.needed, _MAX_STREAK)


class DirectCaller:
    """Serves only the `exec` calls that `execute` makes on a lane's own thread.

    Such a call blocks the lane, so a link never has two. It is reported before it returns, so
    whoever learns of its outcome also finds it in the statistics.
    """

    def __init__(self, outbox: Outbox, fork_socket: socket.socket, ask: Callable[..., Any]) -> None:
        self._outbox = outbox
        self._fork_socket = fork_socket
        self._ask = ask
        self._thread = threading.get_ident()
        self._callees: dict[tuple[str, str], _Callee] = {}
        self._is_calling = False  # a signal's handler may make a call in the middle of one

    def call(
        self, call: BlsCall, inputs: list[WireTensor], lane_id: int, call_id: int
    ) -> Reply | Resume | None:
        """The reply; or the message that asks the front end for it; or None if nothing was sent."""
        if self._is_calling or threading.get_ident() != self._thread:
            return None
        key = (call.model, call.version)
        if (callee := self._callees.get(key)) is None:
            if len(self._callees) >= _MAX_CALLEES and not self._forget_unlinked():
                return None
            callee = self._callees[key] = _Callee()
        self._is_calling = True
        try:
            link = callee.link or self._lease(callee, call, inputs, lane_id)
            return self._call_over(link, callee, call, inputs, call_id) if link else None
        except BaseException:  # from a signal's handler; the reply must not answer the next call
            self._unlink(callee)
            raise
        finally:
            self._is_calling = False

    def _call_over(
        self, link: _Link, callee: _Callee, call: BlsCall, inputs: list[WireTensor], call_id: int
    ) -> Reply | Resume | None:
        arrived = monotonic()
        if not link.send(call, inputs, arrived):
            self._unlink(callee)
            return None
        rows = link.spec.rows(inputs)
        if (reply := link.receive()) is None:
            self._unlink(callee)
            return Resume(call_id, call.model, call.version, rows, arrived, call.parents)
        assert reply.times
        report = Called(call.model, call.version, rows, arrived, reply.times)
        if not _write(link.ledger, report):
            self._outbox.send(report)
        elif not link.calls % _CALLS_PER_READING:
            self._outbox.send(ReadLedger(call.model, call.version))
        return reply

    def _lease(
        self, callee: _Callee, call: BlsCall, inputs: list[WireTensor], lane_id: int
    ) -> _Link | None:
        is_small = all(type(tensor[3]) is bytes for tensor in inputs)
        callee.streak = callee.streak + 1 if is_small else 0
        if callee.streak <= callee.needed:
            return None
        callee.streak = 0
        if fields := self._ask(AskLease, lane_id, call.model, call.version):
            spec = LinkSpec(*fields)
            if sockets := receive_link(self._fork_socket, spec.call_id, 2):
                callee.link = _Link(spec, *sockets)
                return callee.link
        callee.back_off()
        return None

    def _unlink(self, callee: _Callee) -> None:
        if link := callee.link:
            callee.link = None
            link.close()
            if link.calls < _MIN_STREAK:
                callee.back_off()
            else:
                callee.needed = _MIN_STREAK

    def _forget_unlinked(self) -> bool:
        """Returns whether that has made room."""
        self._callees = {key: callee for key, callee in self._callees.items() if callee.link}
        return len(self._callees) < _MAX_CALLEES
