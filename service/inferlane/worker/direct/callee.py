"""The serving end of a link: takes its calls, and answers each on it or through the front end."""

import socket
import threading
from collections.abc import Callable
from typing import cast

from inferlane.core.errors import Code, InferenceError
from inferlane.ipc import framing
from inferlane.ipc.links import NO_SIGNAL, READ_SIZE, LinkSpec, shut_down
from inferlane.ipc.messages import HandOver, Reply, Run, WireRequest, wire_error
from inferlane.worker.channel import Outbox


class ServedLink:
    """`read` and `recall` are for the inbox. The rest works from any thread."""

    def __init__(
        self,
        sock: socket.socket,
        spec: LinkSpec,
        outbox: Outbox,
        run: "Callable[[list[WireRequest], ServedLink], None]",
    ) -> None:
        self.fd = sock.fileno()
        self._socket = sock
        self._spec = spec
        self._outbox = outbox
        self._run = run
        self._decoder = framing.Decoder()
        self._open: HandOver | None = None  # the call that has had no reply on the link
        self._lock = threading.Lock()  # makes one step of writing a reply and clearing `_open`

    def read(self) -> bool:
        """Take what has arrived, without waiting. False once the link has ended."""
        try:
            data = self._socket.recv(READ_SIZE, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return True
        except ConnectionError:
            return False
        for message in self._decoder.feed(data):
            lane_id, requests = cast(Run, message)
            _, _, inputs, arrived = requests[0]
            with self._lock:
                self._open = HandOver(lane_id, self._spec.rows(inputs), arrived)
            self._run(requests, self)
        return bool(data)

    def send(self, reply: Reply, *, wait: bool = True) -> None:
        """Only a plain success goes on the link, since the front end has rules for all else."""
        call, spec, outputs = self._open, self._spec, None if reply.error else reply.outputs
        if call and outputs is not None and spec.are_as_declared(outputs, spec.outputs, call.rows):
            with self._lock:
                try:
                    self._socket.sendall(framing.encode((reply,)), NO_SIGNAL)
                except ConnectionError:
                    pass
                else:
                    self._open = None
                    return
        self.hand_over()
        self._outbox.send(reply, wait=wait)

    def hand_over(self) -> None:
        """End the link. The next message tells the front end of the open call, if there is one."""
        shut_down(self._socket)
        if call := self._open:
            self._outbox.post(call)

    def recall(self) -> None:
        """The front end has shut the link down, and has a job for a call that may be open."""
        while self.read():
            pass
        with self._lock:
            self._outbox.send(self._open or _no_call(self._spec))

    def __del__(self) -> None:
        self._socket.close()


def no_link(spec: LinkSpec) -> Reply:
    """Ends the front end's job for a link that never got here, on which a call may be open."""
    error = InferenceError(Code.UNAVAILABLE, "the called model's worker has too many open files")
    return _no_call(spec)._replace(error=wire_error(error))


def _no_call(spec: LinkSpec) -> Reply:
    """Ends the front end's job for a link on which no call was open."""
    return Reply(spec.call_id, None, None, None, True, None, spec.lane_id)
