"""A model as its callers see it: checks a request, admits it and hands it to the dispatcher."""

import asyncio
from collections.abc import Sequence
from typing import Protocol, cast

from inferlane.core.errors import Code, InferenceError
from inferlane.core.request import Deliver, Request, Servable, common_gpu
from inferlane.core.spec import ModelSpec
from inferlane.core.statistics import Backlog, Failure, Statistics
from inferlane.server.pool.instance import Instance
from inferlane.server.pool.readiness import ReadinessProbe
from inferlane.server.scheduling.admission import Admission
from inferlane.server.scheduling.dispatcher import Dispatcher, Options
from inferlane.server.scheduling.executor import Executor
from inferlane.server.scheduling.job import Job
from inferlane.server.scheduling.lease import InstanceLease, has_nothing_to_decide
from inferlane.server.scheduling.validation.inputs import InputChecker


class Waiter(Protocol):
    """What `Request.waiter` is, if it is set."""

    def wait_for(self, job: Job, model: str, dispatcher: Dispatcher) -> None:
        """Raises InferenceError if the job could never run while this waits for it."""


class ScheduledModel(Servable):
    def __init__(
        self,
        spec: ModelSpec,
        instances: Sequence[Instance],
        statistics: Statistics,
        options: Options,
    ) -> None:
        self.spec = spec
        self.statistics = statistics
        self.models = frozenset([self])
        # A sequence stays on its instance, so no caller may choose the worker.
        self.workers = frozenset(
            each.worker for each in instances if each.worker.launcher.shared and not spec.sequences
        )
        # A lost input would fail the requests of other sequences too.
        self._gpu = None if spec.sequences else common_gpu(each.input_gpu for each in instances)
        self._worker = instances[0].worker  # all are launched alike
        self._probes = [ReadinessProbe(instance) for instance in instances]
        self._inputs = InputChecker(spec)
        self._admission = Admission(spec, options.on_idle)
        self.dispatcher = Dispatcher(spec, instances, statistics, self._admission, options)
        self._queue = self.dispatcher.queue
        # After a reload, the requests of older sequences reach the old load through the new one.
        self._predecessor: ScheduledModel | None = None
        self._successors: list[ScheduledModel] = []  # its own version, and perhaps a new one

    def submit(self, request: Request, deliver: Deliver) -> Job:
        if self._predecessor and (earlier := self._predecessor._with_sequence_of(request)):
            return earlier.submit(request, deliver)
        rows, batch_key, _, _, length = self._inputs.accept(request)
        job = Job(request, deliver, rows, batch_key, self.dispatcher.review_flow, length)
        try:
            self._admission.admit(job)
            if request.waiter:
                cast(Waiter, request.waiter).wait_for(job, self.spec.name, self.dispatcher)
            self.dispatcher.add(job)
        except InferenceError as error:
            job.refuse()
            if error.code is Code.UNAVAILABLE:  # a malformed request is no failure of the model
                self.statistics.failed(job.arrived, Failure.REJECTED)
            raise
        job.at_end(self._record)
        return job

    def lend(self, holder: Executor) -> InstanceLease | None:
        """An idle instance for the holder's calls, if they may skip the queue. Raises OSError."""
        executor = has_nothing_to_decide(self.spec) and self.dispatcher.executor_to_lend()
        if not executor:
            return None
        return InstanceLease(
            self.spec, executor, holder, self._admission, self.statistics, self._record
        )

    async def is_ready(self) -> bool:
        up = [probe for probe in self._probes if probe.instance.is_up]
        asked = [probe.is_ready() for probe in up if probe.instance.has_probe]
        return all(await asyncio.gather(*asked)) if asked else bool(up)

    @property
    def is_up(self) -> bool:
        return any(probe.instance.is_up for probe in self._probes)

    @property
    def is_idle(self) -> bool:
        return not (self._admission.count or self._queue.has_sequences or self._predecessor)

    def backlog(self) -> Backlog:
        return self.dispatcher.backlog()

    def input_gpu(self) -> int | None:
        return self._gpu if self._worker.has_ipc else None

    def take_over_from(self, predecessor: Servable) -> None:
        if isinstance(predecessor, ScheduledModel) and predecessor.spec.sequences:
            self._predecessor = predecessor
            predecessor._successors.append(self)

    def give_up_sequence(self, start: Request) -> None:
        self._with_sequence_of(start)  # a queue that is asked about a START ends its sequence

    def begin_closing(self) -> None:
        self._queue.begin_closing()
        if self._predecessor:
            self._predecessor.begin_closing()

    async def drained(self) -> None:
        # With no successor it was unloaded, so no request can reach it or its predecessors.
        model = None if self._successors else self
        while model:
            model._queue.close()
            model = model._predecessor
        if self._predecessor:
            await self._predecessor.drained()
        if self._successors:
            await self._queue.sequences_ended()
            while self._successors:
                self._successors.pop()._predecessor = None
        await self._admission.emptied()

    def _with_sequence_of(self, request: Request) -> "ScheduledModel | None":
        if self._queue.continues(request):
            return self
        return self._predecessor._with_sequence_of(request) if self._predecessor else None

    def _record(self, job: Job) -> None:
        statistics = self.statistics
        if job.failure or job.times is None:
            statistics.failed(job.arrived, job.failure or Failure.OTHER)
            return
        began, input_seconds, infer_seconds, output_seconds = job.times
        statistics.succeeded(job.arrived, job.rows)
        statistics.queue_seconds += began - job.arrived
        statistics.compute.add(input_seconds, infer_seconds, output_seconds)
        if spent := job.request.spent:
            spent.add(input_seconds, infer_seconds, output_seconds)
