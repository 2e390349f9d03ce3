"""Generated ensembles over scripted members, whose responses come in every order."""

from collections import deque

from hypothesis import given
from hypothesis import strategies as st

from inferlane.core.errors import Code, InferenceError
from inferlane.core.request import Pauser, Request, RequestHeader, Response, Tensor
from inferlane.core.spec import ModelSpec, StepSpec, TensorSpec
from inferlane.core.statistics import Statistics
from inferlane.server.scheduling.ensemble.ensemble import Ensemble


def specs(names):
    return {name: TensorSpec(name, "UINT8", (-1,)) for name in names}


def tensor(name, data):
    return Tensor(name, "UINT8", (len(data),), data)


def results(number, count, inputs):
    """What a step gives: one value, or `count` of them if it is decoupled."""
    return [bytes([number, n, sum(b"".join(inputs)) % 251]) for n in range(count or 1)]


class Call:
    def __init__(self, pending, responses, deliver):
        self.pending, self.responses, self.deliver = pending, deque(responses), deliver
        self.paused = False
        pending.append(self)

    def advance(self, error=None):
        response = Response(error=error) if error else self.responses.popleft()
        if response.final:
            self.cancel()
        self.deliver(response)

    def cancel(self):
        if self in self.pending:
            self.pending.remove(self)

    def set_paused(self, by):
        self.paused = bool(by)


class Member:
    workers = frozenset()

    def __init__(self, number, count, inputs, pending):
        fields = {"inputs": specs(inputs), "outputs": specs(["Y"]), "decoupled": bool(count)}
        self.spec = ModelSpec(f"m{number}", "1", "python", **fields)
        self.models = frozenset([self])
        self.number, self.count, self.pending = number, count, pending

    def input_gpu(self):
        return None

    def submit(self, request, deliver):
        values = results(self.number, self.count, [t.data for t in request.inputs])
        responses = [Response([tensor("Y", value)], final=not self.count) for value in values]
        return Call(self.pending, [*responses, Response()], deliver)


@st.composite
def wirings(draw):
    """For each step, its count of responses and what it reads. Step n writes "t{n}"."""
    steps, visible, unread = [], ["X"], {"X"}
    for number in range(draw(st.integers(1, 7))):
        count = draw(st.sampled_from([0, 0, 0, 1, 3]))
        reads = draw(st.sets(st.sampled_from(visible), min_size=1))
        if count:  # nothing may go round a decoupled step
            reads, visible = reads | unread, []
        steps.append((count, sorted(reads)))
        visible.append(f"t{number}")
        unread = (unread - reads) | {f"t{number}"}
    return steps, sorted(unread)


def evaluate(steps, outputs):
    rows = [{"X": b"\7"}]
    for number, (count, reads) in enumerate(steps):
        rows = [
            {**row, f"t{number}": value}
            for row in rows
            for value in results(number, count, [row[name] for name in reads])
        ]
    return [{name: row[name] for name in outputs} for row in rows]


def assemble(steps, outputs, pending, random, max_inflight):
    pairs = [
        (
            StepSpec(f"m{number}", "", {name: name for name in reads}, {"Y": f"t{number}"}),
            Member(number, count, reads, pending),
        )
        for number, (count, reads) in enumerate(steps)
    ]
    wiring, members = zip(*random.sample(pairs, len(pairs)), strict=True)
    fields = {"inputs": specs(["X"]), "outputs": specs(outputs), "steps": wiring}
    spec = ModelSpec("e", "1", "ensemble", max_inflight_steps=max_inflight, **fields)
    return Ensemble(spec, members, Statistics(), strict_outputs=True)


@given(
    wirings(),
    st.randoms(use_true_random=True),
    st.integers(1, 3),
    st.sampled_from(["finish", "finish", "cancel", "fail"]),
)
def test_answers_come_in_order_and_no_call_is_left_behind(wiring, random, max_inflight, ending):
    (steps, outputs), pending, responses = wiring, [], []
    wanted = random.sample(outputs, random.randint(1, len(outputs)))
    ensemble = assemble(steps, outputs, pending, random, max_inflight)
    call = ensemble.submit(
        Request([tensor("X", b"\7")], RequestHeader(outputs=tuple(wanted))), responses.append
    )
    assert not responses
    interrupted = False
    while pending:
        if random.random() < 0.2:
            call.set_paused(random.choice([Pauser.CLIENT, None]))
        if all(other.paused for other in pending):
            call.set_paused(None)
        chosen = random.choice([other for other in pending if not other.paused])
        if ending == "finish" or random.random() < 0.8:
            chosen.advance()
        elif ending == "cancel":
            interrupted = True
            call.cancel()
            assert not pending
        else:
            chosen.advance(InferenceError(Code.NOT_FOUND, "scripted"))
        if not pending:
            call.set_paused(None)

    got = [{t.name: t.data for t in r.outputs} for r in responses if r.outputs is not None]
    expected = evaluate(steps, wanted)
    finals = [response.final for response in responses]
    assert finals == [False] * (len(finals) - (not interrupted)) + [True] * (not interrupted)
    if interrupted or responses[-1].error:
        expected = expected[: len(got)]
    assert got == expected
    assert (ensemble._budget._nbytes, ensemble._admission.count) == (0, 0)
