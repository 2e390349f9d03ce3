"""An ensemble: dataflow in the front end, so that each step keeps its own queue and batching."""

import asyncio
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from inferlane.core.errors import InferenceError
from inferlane.core.request import (
    SEQUENCE_END,
    SEQUENCE_START,
    Deliver,
    Request,
    Response,
    Servable,
    common_gpu,
)
from inferlane.core.signature import Signature
from inferlane.core.spec import ModelSpec, TensorSpec
from inferlane.core.statistics import Failure, Phases, Statistics
from inferlane.server.scheduling.admission import Admission
from inferlane.server.scheduling.ensemble.budget import Budget
from inferlane.server.scheduling.ensemble.graph import check_graph
from inferlane.server.scheduling.ensemble.route import Route, plan_route
from inferlane.server.scheduling.ensemble.run import RunContext, StageRun
from inferlane.server.scheduling.job import Job
from inferlane.server.scheduling.validation.inputs import InputChecker
from inferlane.server.scheduling.validation.outputs import OutputChecker

_DEFAULT_MAX_INFLIGHT = 32
_MAX_ROUTES = 64


class Ensemble(Servable):
    """Constructing it raises ConfigError if the wiring is wrong."""

    def __init__(
        self,
        spec: ModelSpec,
        members: Sequence[Servable],
        statistics: Statistics,
        *,
        strict_outputs: bool,
        on_idle: Callable[[str], None] | None = None,
    ) -> None:
        self._graph = check_graph(spec, [member.spec for member in members])
        reads_metadata = any(member.spec.signature.reads_metadata for member in members)
        self.spec = replace(
            spec,
            decoupled=self._graph.decoupled,
            outputs=_with_labels(spec, members),
            signature=Signature(reads_metadata=reads_metadata, reads_tensor_parameters=True),
        )
        self.statistics = statistics
        self.workers = frozenset.intersection(*(m.workers for m in members))
        if not spec.inputs.keys().isdisjoint(spec.outputs):
            self.workers = frozenset()  # it could hand back a tensor that its caller cannot read
        self.models = frozenset().union(*(m.models for m in members))
        self._members = members
        self._inputs = InputChecker(self.spec)
        self._outputs = OutputChecker(spec, strict_outputs)
        self._routes: dict[tuple[str, ...], Route] = {}
        self._turns = itertools.count()
        self._prefix = f"in ensemble '{spec.name}', "
        self._admission = Admission(spec, on_idle)
        self._budget = Budget(spec)
        self._runs: dict[Job, StageRun] = {}

    def submit(self, request: Request, deliver: Deliver) -> Job:
        rows = self._inputs.accept(request).rows
        job = Job(request, deliver, rows, on_pause=self._on_pause)
        try:
            self._budget.check()
            self._admission.admit(job)
        except InferenceError:
            self.statistics.failed(job.arrived, Failure.REJECTED)
            raise
        outputs = request.header.outputs
        max_inflight = self.spec.max_inflight_steps or _DEFAULT_MAX_INFLIGHT
        route, turn = self._route(outputs), next(self._turns)
        context = RunContext(route, request, turn, max_inflight, self._budget, Phases())
        has_rows = request.inputs and not self.spec.decoupled
        respond = functools.partial(self._respond, job, rows if has_rows else None)
        run = self._runs[job] = StageRun(context, 0, {t.name: t for t in request.inputs}, respond)
        request.inputs = []  # the steps hold them from here on, each as long as it needs to
        job.at_end(functools.partial(self._on_end, context.spent))
        job.start()
        if self._graph.producers.keys().isdisjoint(outputs):
            # It needs no step, yet must not be answered inside `submit`.
            asyncio.get_running_loop().call_soon(run.start)
            return job
        try:
            run.start()
        except InferenceError as error:
            job.refuse()
            raise error.prefixed(self._prefix) from None
        return job

    async def is_ready(self) -> bool:
        return all(await asyncio.gather(*(member.is_ready() for member in self._members)))

    @property
    def is_idle(self) -> bool:
        return not self._admission.count

    def input_gpu(self) -> int | None:
        inputs = self.spec.inputs.keys()
        if not inputs.isdisjoint(self.spec.outputs):
            return None
        steps = zip(self.spec.steps, self._members, strict=True)
        return common_gpu(
            m.input_gpu() for s, m in steps if not inputs.isdisjoint(s.inputs.values())
        )

    async def drained(self) -> None:
        await self._admission.emptied()

    def _route(self, outputs: tuple[str, ...]) -> Route:
        if outputs not in self._routes:
            if len(self._routes) >= _MAX_ROUTES:
                self._routes.clear()
            self._routes[outputs] = plan_route(self.spec, self._members, self._graph, outputs)
        return self._routes[outputs]

    def _on_pause(self, job: Job) -> None:
        self._runs[job].set_paused(job.flow.paused_by)

    def _respond(self, job: Job, rows: int | None, response: Response) -> None:
        header = job.request.header
        if response.error:
            response.error = response.error.prefixed(self._prefix)
        elif response.outputs is not None:
            response.parameters = {
                "sequence_id": header.correlation_id,
                "sequence_start": bool(header.flags & SEQUENCE_START),
                "sequence_end": bool(header.flags & SEQUENCE_END),
            }
            try:
                self._outputs.check(response.outputs, rows)
            except InferenceError as error:
                response = Response(error=error.with_traceback(None), final=response.final)
        if response.error:
            job.blame(Failure.OTHER)
        job.respond(response)

    def _on_end(self, spent: Phases, job: Job) -> None:
        self._runs.pop(job).cancel()
        statistics = self.statistics
        if job.failure:
            statistics.failed(job.arrived, job.failure)
            return
        phases = (spent.input, spent.infer, spent.output)
        statistics.succeeded(job.arrived, job.rows)
        statistics.compute.add(*phases)
        statistics.executed(job.rows, *phases)
        if outer := job.request.spent:
            outer.add(*phases)


def _with_labels(spec: ModelSpec, members: Sequence[Servable]) -> dict[str, TensorSpec]:
    """An output with no label file of its own has that of the member that makes it."""
    outputs = dict(spec.outputs)
    for step, member in zip(spec.steps, members, strict=True):
        for theirs, ours in step.outputs.items():
            if ours in outputs and not outputs[ours].labels:
                outputs[ours] = replace(outputs[ours], labels=member.spec.output(theirs).labels)
    return outputs
