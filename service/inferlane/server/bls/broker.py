"""Submits the calls that models make to other models (BLS), and relays the responses."""

import asyncio
from collections.abc import Hashable, Mapping, Sequence

from inferlane.core.errors import Code, InferenceError, printable
from inferlane.core.model_metrics import Families
from inferlane.core.request import (
    Call,
    Catalog,
    Deliver,
    Demand,
    Pauser,
    Request,
    RequestHeader,
    Response,
    Servable,
)
from inferlane.ipc import messages as m
from inferlane.server.bls.leases import Leases
from inferlane.server.bls.services import Services
from inferlane.server.bls.wait_graph import CallingBatch, WaitGraph
from inferlane.server.model_log import log_for_model
from inferlane.server.pool.buffers import Payloads
from inferlane.server.pool.channel import Channel
from inferlane.server.pool.instance import Instance
from inferlane.server.pool.interfaces import Lane
from inferlane.server.scheduling.executor import Executor
from inferlane.server.scheduling.job import ENDED, Job

_CANCELLED = InferenceError(Code.CANCELLED, "Request was cancelled")
_MAX_PARENTS = 64


class Broker:
    """What the sessions of all workers share."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.metrics = Families()  # those that models declare
        self.waits = WaitGraph()
        self.sessions: set[Session] = set()
        self.fetches: set[asyncio.Task[None]] = set()  # they finish even if their session ends
        self._verbose = False

    def open_session(
        self, channel: Channel, payloads: Payloads, worker: Hashable, lanes: Mapping[int, Lane]
    ) -> "Session":
        channel.send(m.Verbosity(self._verbose))
        self.sessions.add(session := Session(self, channel, payloads, worker, lanes))
        return session

    def review_leases(self) -> None:
        """A model has been loaded or unloaded."""
        for session in self.sessions:
            session.leases.review()

    def set_verbose(self, verbose: bool) -> None:
        """Workers send their models' verbose messages only while this is on."""
        self._verbose = verbose
        for session in self.sessions:
            session.channel.send(m.Verbosity(verbose))


class Session:
    """Implements `Peer` for one process: a worker, or a child that it forked."""

    def __init__(
        self,
        broker: Broker,
        channel: Channel,
        payloads: Payloads,
        worker: Hashable,
        lanes: Mapping[int, Lane],
    ) -> None:
        self.channel = channel
        self.payloads = payloads
        self.calls: dict[int, _BlsCall] = {}
        self.leases = Leases(channel, broker.catalog, broker.waits)
        self._broker = broker
        self._worker = worker
        self._lanes = lanes
        self._services = Services(channel, broker.catalog, broker.metrics)
        self._deferred: set[asyncio.Task[None]] = set()

    def handle(self, message: m.Message) -> None:
        match message:
            case m.Invoke():
                if executor := self._executor(message.lane_id):
                    executor.stop_lending()  # so that no cycle can hide behind a lease
                if (
                    executor
                    and executor.instance.is_warming_up
                    and not self._broker.catalog.on_demand
                ):
                    task = asyncio.create_task(self._invoke_once_loaded(message, executor))
                    self._deferred.add(task)
                    task.add_done_callback(self._deferred.discard)
                else:
                    self._invoke(message, executor)
            case m.AskLease():
                self.leases.ask(message, self._executor(message.lane_id))
            case m.ReadLedger(model, version):
                self.leases.last(model, version).lease.ledger.read()
            case m.Called(model, version):
                self.leases.last(model, version).lease.ledger.count(message)
            case m.Resume():
                self._resume(message)
            case m.Cancel(call_id):
                if call := self.calls.get(call_id):
                    call.cancel()
            case m.Throttle(call_id, paused):
                if (call := self.calls.get(call_id)) and call.callee:
                    call.callee.set_paused(Pauser.MODEL if paused else None)
            case m.AskLocal(question_id, model, version):
                self.channel.send(m.Answer(question_id, self._is_local(model, version), None))
            case m.AskGpu(question_id, model, version):
                self.channel.send(m.Answer(question_id, self._input_gpu(model, version), None))
            case m.Abort(call_id, error):
                failure = InferenceError(Code.INTERNAL, f"cannot send the call's inputs: {error}")
                _BlsCall(self, call_id, None).deliver(Response(error=failure))
            case m.Fetch(question_id, token):
                self._broker.fetches.add(
                    task := asyncio.create_task(self._fetch(question_id, token))
                )
                task.add_done_callback(self._broker.fetches.discard)
            case m.Log(model, level, text, call_ids, lane_id):
                jobs = _jobs(self._executor(lane_id), call_ids)
                log_for_model(model, level, text, [job.request for job in jobs])
            case _:
                self._services.handle(message)

    def close(self) -> None:
        self._broker.sessions.discard(self)
        for task in self._deferred:
            task.cancel()
        for call in list(self.calls.values()):
            call.cancel()
        self.leases.close()
        self._services.close()

    def _executor(self, lane_id: int) -> Executor | None:
        lane = self._lanes.get(lane_id)
        listener = lane.listener if isinstance(lane, Instance) else None
        return listener if isinstance(listener, Executor) else None

    async def _fetch(self, question_id: int, token: int) -> None:
        try:
            answer = m.Answer(question_id, await self.payloads.refetch(token), None)
        except InferenceError as error:
            answer = m.Answer(question_id, None, printable(error.message))
        self.channel.send(answer)

    async def _invoke_once_loaded(self, message: m.Invoke, executor: Executor) -> None:
        """Models load side by side, so the one that a warm-up calls may not be there yet."""
        await self._broker.catalog.wait_until_loaded(message.model, executor.instance.model)
        self._invoke(message, executor)

    def _invoke(self, message: m.Invoke, executor: Executor | None) -> None:
        if message.local and self._is_local(message.model, message.version) is False:
            self.channel.send(m.Elsewhere(message.call_id))
            return
        header = RequestHeader._make(message.header)
        request = Request(self.payloads.unpack(message.inputs), header)
        if executor and executor.batches:
            batch = executor.batches[0]
            request.waiter = CallingBatch(self._broker.waits, executor, batch, message.holds_lane)
        parents = _jobs(executor, message.parents)
        call = _BlsCall(self, message.call_id, message.gpu)

        def submit(error: InferenceError | None) -> None:
            try:
                if error:
                    raise error
                call.begin(self._submit(message, request, call.deliver, parents), parents)
            except InferenceError as refusal:
                prefix = f"Model {message.model} - Error when running inference: "
                call.deliver(Response(error=refusal.prefixed(prefix)))

        if not self._broker.catalog.on_demand:
            submit(None)
            return
        lane = self._lanes.get(message.lane_id)
        demand = Demand(request.nbytes, header.timeout_us, False, lane.model if lane else "")
        call.begin(None, parents)
        try:
            call.keep(self._broker.catalog.hold(message.model, demand, submit))
        except InferenceError as refusal:
            submit(refusal)

    def _submit(
        self, message: m.Invoke, request: Request, deliver: Deliver, parents: Sequence[Job]
    ) -> Call:
        callee, header = self._find(message.model, message.version), request.header
        if callee.spec.decoupled and not message.streaming:
            raise InferenceError(
                Code.UNSUPPORTED,
                f"Model {message.model} is using the decoupled. The current BLS request call "
                "doesn't support models using the decoupled transaction policy. Please use "
                "'decoupled=True' argument to the 'exec' or 'async_exec' calls for decoupled "
                "models.",
            )
        if message.local:
            if self._worker not in callee.workers:  # it was loaded for this call, with a new config
                raise InferenceError(Code.UNAVAILABLE, "it has left its caller's worker group")
            request.worker = self._worker
            request.amend(keep=header.outputs or tuple(callee.spec.outputs))
        elif message.gpu is not None and self.payloads.has_ipc:
            names = header.outputs or callee.spec.outputs
            request.amend(export=tuple((name, message.gpu) for name in names))
        if traces := [job.request.trace for job in parents if job.request.trace]:
            # Only an id that the model passed on tells which request of a batch the call is for.
            traces.sort(key=lambda trace: trace.request_id != header.id)
            return traces[0].follow("bls", callee, request, deliver, traces[1:])
        return callee.submit(request, deliver)

    def _resume(self, message: m.Resume) -> None:
        lease, _, holder = self.leases.last(message.model, message.version)
        lease.adopt(message.rows, message.arrived)
        parents = _jobs(holder, message.parents)
        call = _BlsCall(self, message.call_id, None)
        call.begin(lease.job, parents)
        lease.deliver_to(call.deliver)
        # A cancellation revokes the lease, so the call was made before any of them.
        if parents and all(job.cancelled for job in parents):
            call.cancel()

    def _find(self, model: str, version: str) -> Servable:
        try:
            return self._broker.catalog.find(model, version)
        except InferenceError as error:
            # Triton's words, which models match on in order to retry.
            phrase = f"Failed for execute the inference request. Model '{model}' is not ready. "
            raise error.prefixed(phrase) from None

    def _input_gpu(self, model: str, version: str) -> list[int | None]:
        try:
            return [self._broker.catalog.find(model, version).input_gpu()]
        except InferenceError:
            return []

    def _is_local(self, model: str, version: str) -> bool | None:
        try:
            return self._worker in self._broker.catalog.find(model, version).workers
        except InferenceError:
            return None


def _jobs(executor: Executor | None, call_ids: Sequence[int] | None) -> list[Job]:
    """A thread of the model's own names no requests, and may be working for any of them."""
    jobs = executor.jobs if executor else {}
    if call_ids is None:
        return list(jobs.values()) if len(jobs) <= _MAX_PARENTS else []
    return [jobs[call_id] for call_id in call_ids if call_id in jobs]


class _BlsCall:
    """One call. It is cancelled once all the requests that it was made for have been."""

    __slots__ = ("_gpu", "_hold", "_id", "_parents", "_session", "callee")

    def __init__(self, session: Session, call_id: int, gpu: int | None) -> None:
        self._session = session
        self._gpu = gpu
        self._id = call_id
        self._parents: list[Job] = []
        self._hold: Call | None = None
        self.callee: Call | None = None  # None while its model is loaded on demand

    def keep(self, hold: Call) -> None:
        """Until the call ends, which it may have already."""
        if self._id in self._session.calls:
            self._hold = hold
        else:
            hold.cancel()

    def begin(self, callee: Call | None, parents: Sequence[Job]) -> None:
        self.callee = callee
        if self._id in self._session.calls:
            return
        self._session.calls[self._id] = self
        # Those that are cancelled already do not count, since the call may clean up after them.
        self._parents = [job for job in parents if job.state is not ENDED]
        for job in self._parents:
            job.at_end(self._on_parent_end)

    def cancel(self, error: InferenceError = _CANCELLED) -> None:
        if self._id in self._session.calls:
            if self.callee:
                self.callee.cancel()
            self.deliver(Response(error=error))

    def deliver(self, response: Response) -> None:
        session, tensors = self._session, response.outputs
        try:
            outputs = None if tensors is None else session.payloads.pack(tensors, self._gpu)
        except InferenceError as failure:
            self.cancel(failure)
            return
        if response.final:
            session.calls.pop(self._id, None)
            if hold := self._hold:
                self._hold = None
                hold.cancel()
            for job in self._parents:
                job.forget(self._on_parent_end)
        parameters = dict(response.parameters) if response.parameters else None
        error = m.wire_error(response.error)
        session.channel.send(m.Reply(self._id, outputs, parameters, error, response.final))

    def _on_parent_end(self, job: Job) -> None:
        if all(parent.cancelled for parent in self._parents):
            self.cancel()
