"""A lease: an idle instance set aside for one BLS caller, whose worker then calls it directly."""

import contextlib
import socket
from collections.abc import Callable

from inferlane.core.errors import InferenceError
from inferlane.core.request import Deliver, Request, Response
from inferlane.core.signature import Signature
from inferlane.core.spec import ModelSpec, QueuePolicy
from inferlane.core.statistics import Statistics
from inferlane.ipc.links import LinkSpec, shut_down
from inferlane.ipc.messages import Lend, Recall
from inferlane.server.scheduling.admission import Admission
from inferlane.server.scheduling.executor import Executor
from inferlane.server.scheduling.job import ENDED, Job
from inferlane.server.scheduling.ledger import Ledger


def has_nothing_to_decide(spec: ModelSpec) -> bool:
    """Whether a request that finds an instance idle always runs at once, alone and as it is."""
    reshapes = any(t.reshape is not None for t in (*spec.inputs.values(), *spec.outputs.values()))
    return (
        not (spec.batching or spec.sequences or spec.decoupled or spec.execute_timeout or reshapes)
        and spec.queue == QueuePolicy()
        and spec.signature == Signature()
    )


class InstanceLease:
    """Implements `Revocable`.

    While it lasts, the instance gets nothing from the dispatcher, and the front end knows of its
    calls only from the ledger. Whatever needs a decision revokes it: another request, a
    cancellation, an error, a reload or a death.

    Revoking shuts the link down, which needs no help from either worker. One call may be open at
    that moment, so `job` then enters the executor as if it had been dispatched, and every rule
    for a running job applies to it. If a call was open, both workers say so, and the first to be
    heard describes it through `adopt`. If none was, the callee ends the job with an empty reply.
    """

    def __init__(
        self,
        spec: ModelSpec,
        executor: Executor,
        holder: Executor,
        admission: Admission,
        statistics: Statistics,
        record: Callable[[Job], None],
    ) -> None:
        """Raises OSError."""
        self.job = Job(Request([]), self._on_response, rows=0)
        self.link = LinkSpec.of(spec, self.job.id, executor.instance.lane_id)
        self.on_adopt: Callable[[], None] = lambda: None
        self._executor = executor
        self._holder = holder
        self._admission = admission
        self._statistics = statistics
        self._record = record
        self._connection = executor.instance.connection
        self._is_adopted = False
        self._response: Response | None = None  # until the caller asks for it
        self._deliver: Deliver | None = None
        with contextlib.ExitStack() as opened:
            self._socket, callees = map(opened.enter_context, socket.socketpair())
            ours, self._holders_ledger = map(opened.enter_context, socket.socketpair())
            self._connection.process.send_link(self.job.id, callees)
            opened.pop_all()
        callees.close()
        self.ledger = Ledger(ours, statistics)
        executor.lend(self, holder)

    @property
    def open_bytes(self) -> int | None:
        self.ledger.read()
        return self.ledger.open_bytes

    def connect(self) -> None:
        """Give each worker its end. Raises OSError.

        This does not wait for the callee. If that were stuck, the waiting call would be in no
        table, so it could be neither counted nor cancelled.
        """
        self._connection.channel.send(Lend(self.link[:]))
        process = self._holder.instance.connection.process
        with self._holders_ledger:
            process.send_link(self.job.id, self._socket, self._holders_ledger)

    def revoke(self) -> None:
        if self._socket.fileno() < 0:
            return
        shut_down(self._socket)
        self._socket.close()
        self._holders_ledger.close()
        self.ledger.close()
        self.job.resize(self.ledger.open_bytes or 0)
        self._admission.enter(self.job)
        self._executor.take_back(self.job, self._holder)
        self._connection.channel.send(Recall(self.link[:]))

    def adopt(self, rows: int, arrived: float) -> None:
        self.revoke()
        if not self._is_adopted:
            self._is_adopted = True
            self._statistics.direct_calls += 1
            self.job.describe(rows, arrived)
            if self.job.state is ENDED:
                self._record(self.job)
            else:
                self.job.at_end(self._record)
        if self.job.state is not ENDED:
            try:
                self.on_adopt()
            except InferenceError as error:
                self.job.cancel(error.with_traceback(None))

    def deliver_to(self, deliver: Deliver) -> None:
        """The open call's response, which may have come already."""
        self._deliver = deliver
        if response := self._response:
            self._on_response(response)

    def _on_response(self, response: Response) -> None:
        deliver, self._deliver = self._deliver, None
        self._response = None if deliver else response
        if deliver:
            deliver(response)
