"""An ensemble: dataflow in the front end, so that each step keeps its own queue and batching."""

import asyncio
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import replace

from inferlane.core.errors import InferenceError
from inferlane.core.request import (
    SEQUENCE_END,
    SEQUENCE_START,
    Call,
    Deliver,
    Request,
    Response,
    Servable,
)
from inferlane.core.spec import ModelSpec
from inferlane.scheduling.ensemble_graph import check_graph
from inferlane.scheduling.ensemble_route import Route, plan_route
from inferlane.scheduling.ensemble_run import Journey, StageRun
from inferlane.scheduling.inputs import InputChecker
from inferlane.scheduling.outputs import OutputChecker

_DEFAULT_MAX_INFLIGHT = 32
_MAX_ROUTES = 64


class Ensemble:
    """Implements `Servable`. Constructing it raises ConfigError if the wiring is wrong."""

    def __init__(
        self, spec: ModelSpec, members: Sequence[Servable], *, strict_outputs: bool
    ) -> None:
        self._graph = check_graph(spec, [member.spec for member in members])
        self.spec = replace(spec, decoupled=spec.decoupled or self._graph.decoupled)
        self.homes: frozenset[Hashable] = frozenset.intersection(*(m.homes for m in members))
        if not spec.inputs.keys().isdisjoint(spec.outputs):
            self.homes = frozenset()  # it could hand back a tensor that its caller cannot read
        self._members = members
        self._leaves: list[frozenset[Servable]] = [
            frozenset().union(*m._leaves) if isinstance(m, Ensemble) else frozenset([m])
            for m in members
        ]
        self._inputs = InputChecker(spec)
        self._outputs = OutputChecker(spec, strict_outputs)
        self._routes: dict[tuple[str, ...], Route] = {}
        self._turns = itertools.count()
        self._prefix = f"in ensemble '{spec.name}', "

    def submit(self, request: Request, deliver: Deliver) -> Call:
        accepted = self._inputs.accept(request)
        rows = None if self.spec.decoupled or not request.inputs else accepted.rows
        parameters = {
            "sequence_id": request.correlation_id,
            "sequence_start": bool(request.flags & SEQUENCE_START),
            "sequence_end": bool(request.flags & SEQUENCE_END),
        }

        def finish(response: Response) -> None:
            if response.error:
                response.error = response.error.prefixed(self._prefix)
            elif response.outputs is not None:
                response.parameters = parameters
                if error := self._outputs.check(response.outputs, rows):
                    response = Response(error=error, final=response.final)
            deliver(response)

        values = {tensor.name: tensor for tensor in request.inputs}
        request.inputs = []  # the steps hold them from here on, each as long as it needs to
        max_inflight = self.spec.max_inflight_steps or _DEFAULT_MAX_INFLIGHT
        journey = Journey(self._route(request.outputs), request, next(self._turns), max_inflight)
        run = StageRun(journey, 0, values, finish)
        if self._graph.producers.keys().isdisjoint(request.outputs):
            return _Deferred(run)
        try:
            run.start()
        except InferenceError as error:
            raise error.prefixed(self._prefix) from None
        return run

    async def is_ready(self) -> bool:
        return all(await asyncio.gather(*(member.is_ready() for member in self._members)))

    def _route(self, outputs: tuple[str, ...]) -> Route:
        if outputs not in self._routes:
            if len(self._routes) >= _MAX_ROUTES:
                self._routes.clear()
            route = plan_route(self.spec, self._members, self._leaves, self._graph, outputs)
            self._routes[outputs] = route
        return self._routes[outputs]


class _Deferred:
    """A request for inputs alone needs no step, yet may not be answered inside `submit`."""

    def __init__(self, run: StageRun) -> None:
        self._handle = asyncio.get_running_loop().call_soon(run.start)

    def cancel(self) -> None:
        self._handle.cancel()

    def pause(self) -> None:
        pass

    def resume(self) -> None:
        pass
