"""Serves the calls that models make to other models (BLS)."""

from collections.abc import Hashable, Iterable, Sequence

from inferlane.core.errors import Code, InferenceError
from inferlane.core.request import Call, Deliver, Pauser, Request, Response, Servable
from inferlane.ipc import messages as m
from inferlane.pool.buffers import Payloads
from inferlane.pool.channel import Channel
from inferlane.pool.facilities import Facilities
from inferlane.pool.job import Batch, Job
from inferlane.pool.services import Services

_CANCELLED = InferenceError(Code.CANCELLED, "Request was cancelled")


class Callers:
    """The calls of one process: a worker, or a child that it forked."""

    def __init__(
        self, channel: Channel, payloads: Payloads, facilities: Facilities, worker: Hashable = None
    ) -> None:
        self.channel = channel
        self.payloads = payloads
        self.open: dict[int, _Invocation] = {}
        self._catalog = facilities.catalog
        self._worker = worker
        self._services = Services(channel, facilities)

    def handle(self, message: m.Message) -> None:
        match message:
            case m.Invoke():
                self.invoke(message)
            case m.Cancel(call_id):
                if invocation := self.open.get(call_id):
                    invocation.cancel()
            case m.Throttle(call_id, paused):
                if (invocation := self.open.get(call_id)) and paused:
                    invocation.call.pause(Pauser.MODEL)
                elif invocation:
                    invocation.call.resume()
            case m.AskLocal(question_id, model, version):
                self.channel.send(m.Answer(question_id, self._is_local(model, version), None))
            case _:
                self._services.handle(message)

    def invoke(
        self, message: m.Invoke, parents: Sequence[Job] = (), waiter: Batch | None = None
    ) -> None:
        if message.local and self._is_local(message.model, message.version) is False:
            self.channel.send(m.Elsewhere(message.call_id))
            return
        request = Request(
            self.payloads.unpack(message.inputs),
            message.outputs,
            message.request_id,
            message.parameters,
            message.correlation_id,
            message.flags,
            message.timeout_us,
            waiter=waiter,
        )
        invocation = _Invocation(self, message.call_id)
        try:
            callee = self._find(message.model, message.version)
            if callee.spec.decoupled and not message.streaming:
                raise InferenceError(
                    Code.UNSUPPORTED,
                    f"Model {message.model} is using the decoupled. The current BLS request call "
                    "doesn't support models using the decoupled transaction policy. Please use "
                    "'decoupled=True' argument to the 'exec' or 'async_exec' calls for decoupled "
                    "models.",
                )
            if message.local:
                request.home = self._worker
                request.keep = message.outputs or tuple(callee.spec.outputs)
            invocation.call = _submit(callee, request, invocation.deliver, parents)
        except InferenceError as error:
            prefix = f"Model {message.model} - Error when running inference: "
            invocation.deliver(Response(error=error.prefixed(prefix)))
        else:
            self.open[message.call_id] = invocation
            invocation.follow(parents)

    def close(self) -> None:
        for invocation in list(self.open.values()):
            invocation.cancel()
        self._services.close()

    def _find(self, model: str, version: str) -> Servable:
        try:
            return self._catalog.find(model, version)
        except InferenceError as error:
            # Triton's words, which models match on in order to retry.
            phrase = f"Failed for execute the inference request. Model '{model}' is not ready. "
            raise error.prefixed(phrase) from None

    def _is_local(self, model: str, version: str) -> bool | None:
        try:
            return self._worker in self._catalog.find(model, version).homes
        except InferenceError:
            return None


def _submit(callee: Servable, request: Request, deliver: Deliver, parents: Sequence[Job]) -> Call:
    if traces := [job.request.trace for job in parents if job.request.trace]:
        # Only an id that the model passed on tells which request of a batch the call is for.
        traces.sort(key=lambda trace: trace.request_id != request.id)
        return traces[0].follow("bls", callee, request, deliver, traces[1:])
    return callee.submit(request, deliver)


class _Invocation:
    __slots__ = ("_callers", "_id", "_parents", "call")

    call: Call

    def __init__(self, callers: Callers, call_id: int) -> None:
        self._callers = callers
        self._id = call_id
        self._parents: set[Job] = set()

    def follow(self, parents: Iterable[Job]) -> None:
        """Be cancelled when all of these are.

        Those cancelled already do not count: a model may call another to clean up after them.
        """
        for job in parents:
            if not job.cancelled:
                self._parents.add(job)
                job.dependents = job.dependents or set()
                job.dependents.add(self)

    def on_parent_cancelled(self, job: Job) -> None:
        self._parents.discard(job)
        if not self._parents:
            self.cancel()

    def cancel(self, error: InferenceError = _CANCELLED) -> None:
        if self._id in self._callers.open:
            self.call.cancel()
            self.deliver(Response(error=error))

    def deliver(self, response: Response) -> None:
        callers = self._callers
        try:
            outputs = None if response.outputs is None else callers.payloads.pack(response.outputs)
        except InferenceError as failure:
            self.cancel(failure)
            return
        if response.final:
            callers.open.pop(self._id, None)
            for job in self._parents:
                assert job.dependents
                job.dependents.discard(self)
        parameters = dict(response.parameters) if response.parameters else None
        error = m.wire_error(response.error)
        callers.channel.send(m.Reply(self._id, outputs, parameters, error, response.final))
