"""A link: the socket over which one worker calls an instance that it has leased in another.

It carries one call at a time, as a `Run` and its `Reply`, and only calls about which the front end
would have nothing to say. Any of the three processes may shut it down at any moment. The kernel
then decides each race: a message was either written whole before that, and is still read, or its
writer gets an error and sends it through the front end instead.
"""

import contextlib
import socket
import sys
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from inferlane.core.spec import ModelSpec, Shape, fits
from inferlane.ipc.messages import WireTensor

# Other systems drop what is unread when a socket is shut down.
HAS_LINKS = sys.platform == "linux"
NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)  # a model may have made SIGPIPE fatal
READ_SIZE = 64 << 10

_Declared: TypeAlias = Mapping[str, tuple[str, Shape]]  # by name; without the batch dimension


class LinkSpec(NamedTuple):
    """What may cross a link. It words no refusal: whatever does not fit goes to the front end."""

    call_id: int  # of every call on the link, in the callee's worker
    lane_id: int  # the callee's
    max_batch_size: int
    inputs: _Declared
    required: frozenset[str]
    outputs: _Declared

    @classmethod
    def of(cls, spec: ModelSpec, call_id: int, lane_id: int) -> "LinkSpec":
        inputs = {name: (each.datatype, each.dims) for name, each in spec.inputs.items()}
        required = frozenset(name for name, each in spec.inputs.items() if not each.optional)
        outputs = {name: (each.datatype, each.dims) for name, each in spec.outputs.items()}
        return cls(call_id, lane_id, spec.max_batch_size, inputs, required, outputs)

    def rows(self, inputs: list[WireTensor]) -> int:
        return inputs[0][2][0] if self.max_batch_size else 1

    def takes(self, inputs: list[WireTensor], outputs: tuple[str, ...]) -> bool:
        if not inputs or len(self.outputs.keys() & outputs) != len(outputs):
            return False
        if len(inputs) < len(self.inputs) and not self.required <= {t[0] for t in inputs}:
            return False
        if not self.max_batch_size:
            return self.are_as_declared(inputs, self.inputs, 1)
        rows = inputs[0][2][0] if inputs[0][2] else 0
        return 0 < rows <= self.max_batch_size and self.are_as_declared(inputs, self.inputs, rows)

    def are_as_declared(self, tensors: list[WireTensor], declared: _Declared, rows: int) -> bool:
        batch = (rows,) if self.max_batch_size else ()
        for name, datatype, shape, payload, _, parameters in tensors:
            # The front end keeps the books on every tensor that is outside its message.
            if name not in declared or type(payload) is not bytes or parameters:
                return False
            wanted, dims = declared[name]
            if datatype != wanted or (shape != batch + dims and not fits(shape, batch + dims)):
                return False
        return len(tensors) < 2 or len({tensor[0] for tensor in tensors}) == len(tensors)


def shut_down(link: socket.socket) -> None:
    """Unlike `close`, this ends it for every process that has it."""
    with contextlib.suppress(OSError):
        link.shutdown(socket.SHUT_RDWR)


def receive_link(fork_socket: socket.socket, call_id: int, count: int) -> list[socket.socket]:
    """A lease's sockets, which must have been sent already. Empty if descriptors have run out."""
    while True:
        label, fds, _, _ = socket.recv_fds(fork_socket, 32, 2)
        sockets = [socket.socket(fileno=fd) for fd in fds]
        if int(label) == call_id and len(sockets) == count:
            break
        for each in sockets:
            each.close()
        if int(label) == call_id:  # or else an exception interrupted the call that asked for it
            return []
    for each in sockets:
        each.set_inheritable(False)
        each.setblocking(True)  # whatever default timeout the model has set
    return sockets
