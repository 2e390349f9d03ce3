"""A lease's ledger: the socket on which its holder reports each direct call."""

import contextlib
import socket

from inferlane.core.statistics import Statistics
from inferlane.ipc import framing
from inferlane.ipc.links import READ_SIZE, shut_down
from inferlane.ipc.messages import CallBegan, Called


class Ledger:
    """The event loop does not watch it, so a report wakes nobody.

    The kernel keeps the reports, also if their writer dies, until the statistics are read, the
    holder asks for room or the lease ends.
    """

    def __init__(self, sock: socket.socket, statistics: Statistics) -> None:
        self.open_bytes: int | None = None  # of the call that has begun and not succeeded
        self._socket = sock
        self._statistics = statistics
        self._decoder = framing.Decoder()
        statistics.late_sources.add(self.read)

    def read(self) -> None:
        with contextlib.suppress(OSError):  # it is empty, or closed
            while data := self._socket.recv(READ_SIZE, socket.MSG_DONTWAIT):
                for report in self._decoder.feed(data):
                    if isinstance(report, CallBegan):
                        self.open_bytes = report.nbytes
                    elif isinstance(report, Called):
                        self.open_bytes = None
                        self.count(report)
                if len(data) < READ_SIZE:  # a busy holder must not keep the loop here
                    break

    def count(self, call: Called) -> None:
        statistics, (began, *phases) = self._statistics, call.times
        statistics.direct_calls += 1
        statistics.succeeded(call.arrived, call.rows, began + sum(phases))
        statistics.queue_seconds += began - call.arrived
        statistics.compute.add(*phases)
        statistics.executed(call.rows, *phases)

    def close(self) -> None:
        """A report that comes too late for it goes on the worker's channel."""
        shut_down(self._socket)
        self.read()
        self._socket.close()
        self._statistics.late_sources.remove(self.read)
