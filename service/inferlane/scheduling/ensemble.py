"""An ensemble: dataflow in the front end, so that each step keeps its own queue and batching."""

import asyncio
import itertools
import time
from collections.abc import Hashable, Sequence
from dataclasses import replace

from inferlane.core.errors import InferenceError
from inferlane.core.hosting import without_hints
from inferlane.core.request import (
    SEQUENCE_END,
    SEQUENCE_START,
    Call,
    Deliver,
    Pauser,
    Request,
    Response,
    Servable,
)
from inferlane.core.spec import ModelSpec, TensorSpec
from inferlane.core.statistics import Backlog, Failure, Phases, Statistics
from inferlane.scheduling.ensemble_graph import check_graph
from inferlane.scheduling.ensemble_route import Route, plan_route
from inferlane.scheduling.ensemble_run import Journey, StageRun, note_hints
from inferlane.scheduling.inputs import InputChecker
from inferlane.scheduling.outputs import OutputChecker
from inferlane.scheduling.queue import too_many_bytes

_DEFAULT_MAX_INFLIGHT = 32
_MAX_ROUTES = 64


class Ensemble:
    """Implements `Servable`. Constructing it raises ConfigError if the wiring is wrong."""

    def __init__(
        self,
        spec: ModelSpec,
        members: Sequence[Servable],
        statistics: Statistics,
        *,
        strict_outputs: bool,
    ) -> None:
        self._graph = check_graph(spec, [member.spec for member in members])
        self.spec = replace(
            spec,
            decoupled=self._graph.decoupled,
            outputs=_with_labels(spec, members),
            reads_headers=any(member.spec.reads_headers for member in members),
        )
        self.statistics = statistics
        self.homes: frozenset[Hashable] = frozenset.intersection(*(m.homes for m in members))
        if not spec.inputs.keys().isdisjoint(spec.outputs):
            self.homes = frozenset()  # it could hand back a tensor that its caller cannot read
        self.leaves: frozenset[Hashable] = frozenset().union(*(m.leaves for m in members))
        self._members = members
        self._inputs = InputChecker(spec)
        self._outputs = OutputChecker(spec, strict_outputs)
        self._routes: dict[tuple[str, ...], Route] = {}
        self._turns = itertools.count()
        self._prefix = f"in ensemble '{spec.name}', "
        self._open = self._open_bytes = 0
        self._drained: asyncio.Event | None = None

    def submit(self, request: Request, deliver: Deliver) -> Call:
        rows = self._inputs.accept(request).rows
        # A step's queue does not count the tensors that wait here for a later step.
        if self._open_bytes >= (max_bytes := self.spec.queue.max_bytes):
            self.statistics.failed(time.monotonic(), Failure.REJECTED)
            raise too_many_bytes(self.spec.name, self._open_bytes, max_bytes)
        call = _EnsembleCall(self, request, rows, deliver)
        if request.parameters:
            note_hints(request.inputs, request.parameters)
            request.parameters = without_hints(request.parameters)
        values = {tensor.name: tensor for tensor in request.inputs}
        request.inputs = []  # the steps hold them from here on, each as long as it needs to
        max_inflight = self.spec.max_inflight_steps or _DEFAULT_MAX_INFLIGHT
        route = self._route(request.outputs)
        journey = Journey(route, request, next(self._turns), max_inflight, call.spent)
        run = call.run = StageRun(journey, 0, values, call.on_response)
        if self._graph.producers.keys().isdisjoint(request.outputs):
            # It needs no step, yet may not be answered inside `submit`.
            asyncio.get_running_loop().call_soon(lambda: run.start() if call.run else None)
            return call
        try:
            run.start()
        except InferenceError as error:
            call.end(Failure.OTHER)
            raise error.prefixed(self._prefix) from None
        return call

    async def is_ready(self) -> bool:
        return all(await asyncio.gather(*(member.is_ready() for member in self._members)))

    def backlog(self) -> Backlog:
        return Backlog(0, 0)  # requests wait in its members

    def succeed(self, predecessor: Servable) -> None:
        pass

    def begin_closing(self) -> None:
        pass

    async def drained(self) -> None:
        self._drained = self._drained or asyncio.Event()
        if self._open:
            await self._drained.wait()

    def _route(self, outputs: tuple[str, ...]) -> Route:
        if outputs not in self._routes:
            if len(self._routes) >= _MAX_ROUTES:
                self._routes.clear()
            self._routes[outputs] = plan_route(self.spec, self._members, self._graph, outputs)
        return self._routes[outputs]


class _EnsembleCall:
    """Implements `Call`: finishes the steps' responses, and accounts for the request."""

    __slots__ = (
        "_arrived",
        "_checked_rows",
        "_deliver",
        "_ensemble",
        "_failure",
        "_nbytes",
        "_request",
        "_rows",
        "run",
        "spent",
    )

    def __init__(self, ensemble: Ensemble, request: Request, rows: int, deliver: Deliver) -> None:
        self._ensemble = ensemble
        self._request = request
        self._rows = rows
        self._checked_rows = None if ensemble.spec.decoupled or not request.inputs else rows
        self._deliver = deliver
        self._arrived = time.monotonic()
        self._failure: Failure | None = None
        self.spent = Phases()
        self.run: StageRun | None = None  # until it has ended
        self._nbytes = sum([tensor.nbytes for tensor in request.inputs])
        ensemble._open += 1
        ensemble._open_bytes += self._nbytes

    def cancel(self) -> None:
        if run := self.run:
            self.end(Failure.CANCELED)
            run.cancel()

    def pause(self, by: Pauser = Pauser.CLIENT) -> None:
        if self.run:
            self.run.pause(by)

    def resume(self) -> None:
        if self.run:
            self.run.resume()

    def on_response(self, response: Response) -> None:
        ensemble, request = self._ensemble, self._request
        if response.error:
            response.error = response.error.prefixed(ensemble._prefix)
        elif response.outputs is not None:
            response.parameters = {
                "sequence_id": request.correlation_id,
                "sequence_start": bool(request.flags & SEQUENCE_START),
                "sequence_end": bool(request.flags & SEQUENCE_END),
            }
            try:
                ensemble._outputs.check(response.outputs, self._checked_rows)
            except InferenceError as error:
                response = Response(error=error.with_traceback(None), final=response.final)
        if response.error:
            self._failure = Failure.OTHER
        if response.final:
            self.end(self._failure)
        self._deliver(response)

    def end(self, failure: Failure | None) -> None:
        ensemble, spent = self._ensemble, self.spent
        self.run = None
        ensemble._open -= 1
        ensemble._open_bytes -= self._nbytes
        if ensemble._drained and not ensemble._open:
            ensemble._drained.set()
        statistics = ensemble.statistics
        if failure:
            statistics.failed(self._arrived, failure)
            return
        phases = (spent.input, spent.infer, spent.output)
        statistics.succeeded(self._arrived, self._rows)
        statistics.compute.add(*phases)
        statistics.executed(self._rows, *phases)
        if outer := self._request.spent:
            outer.add(*phases)


def _with_labels(spec: ModelSpec, members: Sequence[Servable]) -> dict[str, TensorSpec]:
    """An output with no label file of its own has that of the member that makes it."""
    outputs = dict(spec.outputs)
    for step, member in zip(spec.steps, members, strict=True):
        for theirs, ours in step.outputs.items():
            if ours in outputs and not outputs[ours].labels:
                outputs[ours] = replace(outputs[ours], labels=member.spec.output(theirs).labels)
    return outputs
