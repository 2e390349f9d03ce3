"""One request's way through an ensemble."""

import functools
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from inferlane.core import hosting
from inferlane.core.errors import InferenceError
from inferlane.core.request import Call, Deliver, Parameter, Pauser, Request, Response, Tensor
from inferlane.core.statistics import Phases
from inferlane.scheduling.ensemble_route import Edge, Route, Step

# Of one stream's responses in later steps, so that a lone client cannot overflow their queues.
_MAX_INFLIGHT_BYTES = 32 << 20


@dataclass(slots=True)  # not frozen, which would make it slow to create
class Journey:
    """What all the stages of one request share."""

    route: Route
    request: Request
    turn: int  # spreads requests over the workers that could run them
    max_inflight: int
    spent: Phases

    def submit(self, step: Step, values: dict[str, Tensor], deliver: Deliver) -> Call:
        request = self.request
        home, keep = request.home, step.keep
        if home is not None:
            keep += tuple(key for key, tensor in step.outputs.items() if tensor in request.keep)
        elif step.homes:
            home = step.homes[self.turn % len(step.homes)]
        inputs, parameters = _read(step.inputs, values), request.parameters
        if step.model.spec.plan:
            parameters = _with_hints(parameters, inputs)
        member_request = Request(
            inputs,
            tuple(step.outputs),
            request.id,
            parameters,
            request.correlation_id,
            request.flags,
            request.timeout_us,
            request.priority,
            request.waiter,
            home,
            keep,
            self.spent,
            request.headers,
        )
        if request.trace:
            return request.trace.follow("step", step.model, member_request, deliver)
        return step.model.submit(member_request, deliver)


def _read(edges: list[Edge], values: dict[str, Tensor]) -> list[Tensor]:
    """A tensor that was left out stays out; a member that requires it refuses the request."""
    tensors = []
    for edge in edges:
        # Its only reader takes it, so that its memory is freed as early as possible.
        tensor = values.get(edge.tensor) if edge.shared else values.pop(edge.tensor, None)
        if tensor is not None:
            tensors.append(edge.carry(tensor))
    return tensors


def _with_hints(given: dict[str, Parameter], inputs: list[Tensor]) -> dict[str, Parameter]:
    hints = {hosting.tensor_parameter(k, t.name): value for t in inputs for k, value in t.hints}
    return given | hints


def note_hints(tensors: Iterable[Tensor], parameters: Mapping[str, Parameter]) -> None:
    for tensor in tensors:
        tensor.hints = hosting.hints_of(parameters, tensor.name) or tensor.hints


def _named(step: Step, response: Response) -> dict[str, Tensor]:
    if response.parameters and step.model.spec.plan:
        note_hints(response.outputs or (), response.parameters)
    return {step.outputs[tensor.name]: tensor for tensor in response.outputs or ()}


class StageRun:
    """Runs a stage's steps as their inputs appear, then the stages after it. Implements `Call`."""

    __slots__ = (
        "_calls",
        "_deliver",
        "_index",
        "_journey",
        "_paused",
        "_rest",
        "_values",
        "_waits",
    )

    def __init__(
        self, journey: Journey, index: int, values: dict[str, Tensor], deliver: Deliver
    ) -> None:
        self._journey = journey
        self._index = index
        self._values = values
        self._deliver = deliver
        self._calls: dict[Step, Call] = {}
        self._waits: dict[Step, int] = {}
        self._rest: _Stream | None = None
        self._paused: Pauser | None = None

    def start(self) -> None:
        """Raises InferenceError if a first step refuses. An empty stage delivers at once."""
        self._advance([s for s in self._journey.route.stages[self._index].steps if not s.leaders])

    def cancel(self) -> None:
        while self._calls:
            self._calls.popitem()[1].cancel()
        self._values = {}
        if rest := self._rest:
            self._rest = None
            rest.cancel()

    def pause(self, by: Pauser = Pauser.CLIENT) -> None:
        self.set_paused(by)

    def resume(self) -> None:
        self.set_paused(None)

    def set_paused(self, paused: Pauser | None) -> None:
        self._paused = paused
        for call in list(self._calls.values()):
            call.pause(paused) if paused is Pauser.CLIENT else call.resume()
        if self._rest:
            self._rest.set_paused(paused)

    def _advance(self, ready: list[Step]) -> None:
        journey = self._journey
        try:
            for step in ready:
                on_response = functools.partial(self._on_response, step)
                self._calls[step] = journey.submit(step, self._values, on_response)
                if self._paused is Pauser.CLIENT:
                    self._calls[step].pause()
            if self._calls:
                return
            if stream := journey.route.stages[self._index].stream:
                self._rest = _Stream(journey, self._index + 1, stream, self._values, self._deliver)
                self._rest.set_paused(self._paused)
                self._values = {}
                return
        except InferenceError:
            self.cancel()
            raise
        outputs = _read(journey.route.outputs, self._values)
        self._values = {}
        self._deliver(Response(outputs))

    def _on_response(self, step: Step, response: Response) -> None:
        del self._calls[step]
        if response.error:
            self.cancel()
            self._deliver(Response(error=response.error))
            return
        self._values.update(_named(step, response))
        ready = []
        for follower in step.followers:
            waits = self._waits[follower] = self._waits.get(follower, follower.leaders) - 1
            if not waits:
                ready.append(follower)
        try:
            self._advance(ready)
        except InferenceError as error:
            self._deliver(Response(error=error.with_traceback(None)))


class _Branch:
    """The later stages' work on one response of a decoupled step."""

    __slots__ = ("nbytes", "responses", "run")

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.responses: deque[Response] = deque()
        self.run: StageRun | None = None


class _Stream:
    """Runs the later stages for each response of a decoupled step, and keeps their order."""

    def __init__(
        self, journey: Journey, index: int, step: Step, values: dict[str, Tensor], deliver: Deliver
    ) -> None:
        self._journey = journey
        self._index = index
        self._step = step
        self._deliver = deliver
        # A later stream that is held back would occupy the instance that an earlier one needs.
        self._limit = 1 if journey.route.stages[index].stream else journey.max_inflight
        # Making the source wait for a step that needs its instance would be a deadlock.
        self._source_may_wait = not journey.route.stages[index - 1].stream_recurs
        self._inflight_bytes = 0
        self._unstarted: deque[Response] = deque()
        self._branches: deque[_Branch] = deque()
        self._source_ended = self._ended = self._pumping = False
        self._paused: Pauser | None = None
        self._source = journey.submit(step, values, self._on_source)

    def cancel(self) -> None:
        self._ended = True
        self._source.cancel()
        self._unstarted.clear()
        while self._branches:
            branch = self._branches.pop()
            if run := branch.run:
                branch.run = None  # a cycle would keep the branch's buffers from being reused
                run.cancel()

    def set_paused(self, paused: Pauser | None) -> None:
        self._paused = paused
        for branch in list(self._branches):
            if branch.run:
                branch.run.set_paused(paused)
        self._pump()

    def _on_source(self, response: Response) -> None:
        self._source_ended = response.final
        if response.outputs is not None or response.error:
            self._unstarted.append(response)
        self._pump()

    def _on_branch(self, branch: _Branch, response: Response) -> None:
        branch.responses.append(response)
        self._pump()

    def _pump(self) -> None:
        if self._pumping:  # a branch or the consumer called back; the loop below will see to it
            return
        self._pumping = True
        try:
            while not self._ended and (self._forward() or self._start_branch()):
                pass
        finally:
            self._pumping = False
        if self._ended:
            return
        if self._source_ended and not self._branches and not self._unstarted:
            self._ended = True
            self._deliver(Response())
        elif self._paused or (self._unstarted and self._source_may_wait):
            self._source.pause(self._paused or Pauser.MODEL)
        else:
            self._source.resume()

    def _forward(self) -> bool:
        if not self._branches or not self._branches[0].responses:
            return False
        response = self._branches[0].responses.popleft()
        if response.error:
            self.cancel()
        elif response.final:
            branch = self._branches.popleft()
            branch.run = None
            self._inflight_bytes -= branch.nbytes
            self._ended = self._source_ended and not self._branches and not self._unstarted
        response.final = self._ended
        if response.final or response.outputs is not None:
            self._deliver(response)
        return True

    def _start_branch(self) -> bool:
        if self._paused or not self._unstarted or len(self._branches) >= self._limit:
            return False
        if self._inflight_bytes >= _MAX_INFLIGHT_BYTES:
            return False
        response = self._unstarted.popleft()
        branch = _Branch(sum([tensor.nbytes for tensor in response.outputs or ()]))
        self._branches.append(branch)
        self._inflight_bytes += branch.nbytes
        if response.error:
            branch.responses.append(response)
            return True
        deliver = functools.partial(self._on_branch, branch)
        branch.run = StageRun(self._journey, self._index, _named(self._step, response), deliver)
        try:
            branch.run.start()
        except InferenceError as error:
            branch.responses.append(Response(error=error.with_traceback(None)))
        return True
