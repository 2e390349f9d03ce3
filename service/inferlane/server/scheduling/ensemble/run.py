"""Runs one request through an ensemble.

A route is a chain of stages. A stage's steps run once, each as soon as its inputs exist. It ends
in the outputs or in a decoupled step, and the next stage runs once for each response of that step.
"""

import functools
from collections import deque
from dataclasses import dataclass, field

from inferlane.core.errors import InferenceError
from inferlane.core.request import Call, Deliver, Pauser, Request, Response, Tensor
from inferlane.core.statistics import Phases
from inferlane.core.window import Window
from inferlane.server.scheduling.ensemble.budget import Budget
from inferlane.server.scheduling.ensemble.route import Edge, Route, Step

# Of one stream's responses in later steps, and of their results that wait for their turn.
_MAX_INFLIGHT_BYTES = 32 << 20


@dataclass(slots=True)  # not frozen, which would make it slow to create
class RunContext:
    """What all the stages of one request share."""

    route: Route
    request: Request
    turn: int  # spreads requests over the workers that could run them
    max_inflight: int
    budget: Budget
    spent: Phases
    nbytes: int = 0  # of the budget

    def resize(self, old: int, new: int) -> int:
        """Change a part of `nbytes` to `new`, and return that. Growth may raise InferenceError."""
        if new > old:
            self.budget.check(self.nbytes)
        self.budget.add(new - old)
        self.nbytes += new - old
        return new

    def submit(self, step: Step, inputs: list[Tensor], deliver: Deliver) -> Call:
        request, header = self.request, self.request.header
        worker, keep = request.worker, step.keep
        if worker is not None:
            keep += tuple(key for key, tensor in step.outputs.items() if tensor in header.keep)
        elif step.workers:
            worker = step.workers[self.turn % len(step.workers)]
        export = step.export(header.export) if step.feeds_a_gpu or header.export else ()
        header = header.for_step(tuple(step.outputs), keep, export)
        member_request = Request(inputs, header, request.waiter, worker, self.spent, request.origin)
        if request.trace:
            return request.trace.follow("step", step.model, member_request, deliver)
        return step.model.submit(member_request, deliver)


def _name_outputs(step: Step, response: Response, values: dict[str, Tensor]) -> dict[str, Tensor]:
    for tensor in response.outputs or ():
        values[step.outputs[tensor.name]] = tensor
    return values


class StageRun:
    """Runs a stage's steps as their inputs appear, then the stages after it. Implements `Call`."""

    def __init__(
        self, context: RunContext, index: int, values: dict[str, Tensor], deliver: Deliver
    ) -> None:
        self._context = context
        self._index = index
        self._values = values
        self._deliver = deliver
        self._nbytes = 0  # of the budget
        self._reads: dict[str, int] = {}  # of each tensor, so far
        self._calls: dict[Step, Call] = {}
        self._waits: dict[Step, int] = {}  # how many of its leaders have yet to answer
        self._rest: _Stream | None = None
        self._paused_by: Pauser | None = None

    def start(self) -> None:
        """Raises InferenceError if a first step refuses. An empty stage delivers at once."""
        self._advance([s for s in self._context.route.stages[self._index].steps if not s.leaders])

    def cancel(self) -> None:
        while self._calls:
            self._calls.popitem()[1].cancel()
        self._drop_values()
        if rest := self._rest:
            self._rest = None
            rest.cancel()

    def set_paused(self, by: Pauser | None) -> None:
        self._paused_by = by
        for call in list(self._calls.values()):
            call.set_paused(by)
        if self._rest:
            self._rest.set_paused(by)

    def _advance(self, ready: list[Step]) -> None:
        context = self._context
        try:
            for step in ready:
                on_response = functools.partial(self._on_response, step)
                self._calls[step] = context.submit(step, self._read(step.inputs), on_response)
                if self._paused_by:
                    self._calls[step].set_paused(self._paused_by)
            if self._calls:
                if self._values or self._nbytes:
                    self._count_values()
                return
            if stream := context.route.stages[self._index].stream:
                inputs = self._read(stream.inputs)
                self._rest = _Stream(context, self._index, inputs, self._deliver)
                self._rest.set_paused(self._paused_by)
                self._drop_values()
                return
        except InferenceError:
            self.cancel()
            raise
        outputs = self._read(context.route.outputs)
        self._drop_values()
        self._deliver(Response(outputs))

    def _on_response(self, step: Step, response: Response) -> None:
        del self._calls[step]
        if response.error:
            self.cancel()
            self._deliver(Response(error=response.error))
            return
        _name_outputs(step, response, self._values)
        ready = []
        for follower in step.followers:
            waits = self._waits[follower] = self._waits.get(follower, follower.leaders) - 1
            if not waits:
                ready.append(follower)
        try:
            self._advance(ready)
        except InferenceError as error:
            self._deliver(Response(error=error.with_traceback(None)))

    def _read(self, edges: list[Edge]) -> list[Tensor]:
        """A tensor that was left out stays out; a member that requires it refuses the request."""
        tensors = []
        for edge in edges:
            if (tensor := self._values.get(edge.tensor)) is not None:
                tensors.append(edge.carry(tensor))
                if edge.readers > 1:
                    reads = self._reads[edge.tensor] = self._reads.get(edge.tensor, 0) + 1
                    if reads < edge.readers:
                        continue
                del self._values[edge.tensor]  # so that its memory is freed as early as possible
        return tensors

    def _count_values(self) -> None:
        # The ensemble's own inputs were counted when it admitted the request.
        inputs = self._context.route.inputs
        nbytes = sum([tensor.nbytes for name, tensor in self._values.items() if name not in inputs])
        self._nbytes = self._context.resize(self._nbytes, nbytes)

    def _drop_values(self) -> None:
        self._values = {}
        if self._nbytes:
            self._count_values()


@dataclass(slots=True)
class _Branch:
    """The later stages' work on one response of a decoupled step."""

    cost: int  # of that response
    responses: deque[Response] = field(default_factory=deque)  # that wait for earlier branches
    nbytes: int = 0  # of the budget
    run: StageRun | None = None


class _Stream:
    """Runs the later stages for each response of a decoupled step, and keeps their order."""

    def __init__(
        self, context: RunContext, index: int, inputs: list[Tensor], deliver: Deliver
    ) -> None:
        stage, following = context.route.stages[index : index + 2]
        assert stage.stream
        self._context = context
        self._index = index + 1
        self._step = stage.stream
        self._deliver = deliver
        # A later stream that is paused would occupy the instance that an earlier one needs.
        self._max_branches = 1 if following.stream else context.max_inflight
        self._branches: deque[_Branch] = deque()
        self._in_branches = Window(_MAX_INFLIGHT_BYTES)
        self._backlog: deque[Response] = deque()  # those that have no branch yet
        # Usually the source is paused as soon as there is a backlog. But if a later step needs its
        # model, that step may be unable to run until the source has finished.
        self._in_backlog = Window(context.budget.limit // 2 if stage.stream_recurs else 1)
        self._nbytes = 0  # of the budget
        self._source_ended = self._ended = self._pumping = False
        self._paused_by: Pauser | None = None
        self._source = context.submit(self._step, inputs, self._on_source)

    def cancel(self) -> None:
        self._ended = True
        self._source.cancel()
        self._backlog.clear()
        self._nbytes = self._context.resize(self._nbytes, 0)
        while self._branches:
            self._close(self._branches.pop())

    def set_paused(self, by: Pauser | None) -> None:
        self._paused_by = by
        for branch in list(self._branches):
            if branch.run:
                branch.run.set_paused(by)
        self._pump()

    def _on_source(self, response: Response) -> None:
        self._source_ended = response.final
        if response.outputs is not None or response.error:
            self._backlog.append(response)
            self._in_backlog.fill(response.cost)
        self._pump()

    def _on_branch(self, branch: _Branch, response: Response) -> None:
        if branch is not self._branches[0]:
            try:
                branch.nbytes = self._context.resize(branch.nbytes, branch.nbytes + response.cost)
                self._in_branches.fill(response.cost)
            except InferenceError as error:
                response = Response(error=error.with_traceback(None))
        branch.responses.append(response)
        self._pump()

    def _pump(self) -> None:
        if self._pumping:  # a branch or the consumer has called back, and the loop will go on
            return
        self._pumping = True
        try:
            while not self._ended and (self._forward() or self._start_branch()):
                pass
        finally:
            self._pumping = False
        if self._ended:
            return
        try:
            self._nbytes = self._context.resize(self._nbytes, self._in_backlog.nbytes)
        except InferenceError as error:
            self.cancel()
            self._deliver(Response(error=error.with_traceback(None)))
            return
        if self._is_exhausted():
            self._ended = True
            self._deliver(Response())
        else:
            own = None if self._in_backlog.is_open else Pauser.MODEL
            self._source.set_paused(self._paused_by or own)

    def _is_exhausted(self) -> bool:
        return self._source_ended and not self._branches and not self._backlog

    def _forward(self) -> bool:
        if not self._branches or not self._branches[0].responses:
            return False
        response = self._branches[0].responses.popleft()
        if response.error:
            self.cancel()
        elif response.final:
            self._close(self._branches.popleft())
            self._ended = self._is_exhausted()
        response.final = self._ended
        if response.final or response.outputs is not None:
            self._deliver(response)
        return True

    def _start_branch(self) -> bool:
        has_room = len(self._branches) < self._max_branches and self._in_branches.is_open
        if self._paused_by or not (self._backlog and has_room):
            return False
        response = self._backlog.popleft()
        self._branches.append(branch := _Branch(response.cost))
        self._in_backlog.drain(branch.cost)
        self._in_branches.fill(branch.cost)
        if response.error:
            branch.responses.append(response)
            return True
        deliver = functools.partial(self._on_branch, branch)
        values = _name_outputs(self._step, response, {})
        branch.run = StageRun(self._context, self._index, values, deliver)
        try:
            branch.run.start()
        except InferenceError as error:
            branch.responses.append(Response(error=error.with_traceback(None)))
        return True

    def _close(self, branch: _Branch) -> None:
        self._in_branches.drain(branch.cost + branch.nbytes)
        self._context.resize(branch.nbytes, 0)
        if run := branch.run:
            branch.run = None  # a reference cycle would keep its buffers from being reused
            run.cancel()
