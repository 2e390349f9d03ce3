"""Models under any order of arrivals, cancellations, pauses, timeouts, errors and deaths."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from inferlane.core import spec as s
from inferlane.core.errors import InferenceError
from inferlane.core.padding import Padding
from inferlane.core.request import (
    SEQUENCE_END,
    SEQUENCE_START,
    Pauser,
    Request,
    RequestHeader,
    Tensor,
)
from inferlane.core.statistics import Backlog, Statistics
from inferlane.ipc.arena import MIN_SHARED_BYTES
from inferlane.server.scheduling.ensemble.ensemble import Ensemble
from tests.support.simulation import TOLD, World


def tensors(*names):
    return {name: s.TensorSpec(name, "UINT8", (-1,)) for name in names}


def instances(count):
    return tuple(s.InstanceSpec(f"i{number}", "CPU") for number in range(count))


BASE = s.ModelSpec(
    "subject",
    "1",
    "python",
    max_batch_size=4,
    inputs=tensors("X"),
    outputs=tensors("Y"),
    instances=instances(1),
)
STEPS = (
    s.StepSpec("subject", "", {"X": "X"}, {"Y": "T"}),
    s.StepSpec("later", "", {"X": "T"}, {"Y": "Y"}),
)
# Two steps of one request in one model, so that the ending of one can cancel the other.
FORK = (
    s.StepSpec("member", "", {"X": "X"}, {"Y": "Y"}),
    s.StepSpec("member", "", {"X": "X"}, {"Y": "Z"}),
)

batching = st.builds(
    s.BatchPolicy, st.just(4), st.frozensets(st.integers(1, 4)), st.sampled_from([0, 2.0])
)
levels = st.builds(
    s.LevelPolicy, st.sampled_from([0, 0, 3]), st.just(0), st.just(True), st.booleans()
)
queues = st.builds(
    s.QueuePolicy,
    max_bytes=st.sampled_from([1 << 30, 4 * MIN_SHARED_BYTES]),
    levels=st.just(2),
    default_level=st.just(1),
    default=levels,
    preserve_ordering=st.booleans(),
)
models = st.builds(
    replace,
    st.just(BASE),
    instances=st.integers(1, 3).map(instances),
    decoupled=st.booleans(),
    batching=st.none() | batching,
    queue=queues,
)
models |= st.builds(
    replace,
    st.just(BASE),
    instances=st.integers(1, 3).map(instances),
    batching=batching,
    lengths=st.builds(
        s.LengthPolicy,
        st.sampled_from([0, 1 << 30]),
        st.sampled_from([None, Padding({"X": (1,)}, {"X": b"\0"}, {"Y": (1,)})]),
    ),
    queue=queues,
)
sequence_models = st.builds(
    replace,
    st.just(replace(BASE, outputs=tensors("Y", "HISTORY"))),
    instances=st.integers(1, 2).map(instances),
    batching=batching,
    sequences=st.builds(
        s.SequencePolicy,
        slots=st.integers(1, 3),
        direct=st.booleans(),
        max_idle=st.sampled_from([3.0, 50.0]),
        min_utilization=st.sampled_from([0.0, 1.0]),
        states=st.just((s.StateSpec("OLD", "NEW", "UINT8", (-1,), (0,), b""),)),
    ),
)
seeds = st.randoms(use_true_random=True)


class Sent:
    def __init__(self, model, tag, random, rows, **fields):
        self.tag, self.fields = tag, fields
        self.x = bytes([tag]) * rows * random.choice([1, 1, MIN_SHARED_BYTES])
        self.responses, self.call, self.cancelled = [], None, False
        inputs = [Tensor("X", "UINT8", (rows, len(self.x) // rows), self.x)]
        header = RequestHeader(str(tag), timeout_us=random.choice([0, 0, 1_000_000]), **fields)
        request = Request(inputs, header)
        try:
            self.call = model.submit(request, self.receive)
        except InferenceError:
            assert not self.responses

    def receive(self, response):
        assert self.call, "a response came inside `submit`"
        assert not self.cancelled
        assert not self.has_ended()
        outputs = {tensor.name: bytes(tensor.content()) for tensor in response.outputs or ()}
        assert outputs.get("Y", self.x) == self.x
        self.responses.append((outputs, response.error and response.error.message, response.final))

    def has_ended(self):
        return any(final for _, _, final in self.responses)

    def cancel(self):
        self.cancelled = self.cancelled or not self.has_ended()
        self.call.cancel()


async def churn(world, random, model, send):
    """Returns the accepted requests, once each has had its one ending."""
    accepted, runs_at_cancel = [], {}
    for tag in range(random.randint(5, 120)):
        busy = [worker for worker in world.workers if worker.is_busy()]
        living = [worker for worker in world.workers if not worker.closed]
        [event] = random.choices(
            ["send", "work", "fail", "cancel", "pause", "kill", "wait"], [10, 9, 1, 1.5, 2, 0.7, 1]
        )
        if event == "send" and (sent := send(tag)).call:
            accepted.append(sent)
        elif event in ("work", "fail") and busy:
            random.choice(busy).advance(event == "fail")
        elif event == "cancel" and accepted:
            (sent := random.choice(accepted[-6:])).cancel()
            runs_at_cancel.setdefault(str(sent.tag), len(world.runs))
        elif event == "pause" and accepted:
            random.choice(accepted[-6:]).call.set_paused(random.choice([*Pauser, None]))
        elif event == "kill" and living:
            random.choice(living).kill()
        if event == "wait" or random.random() < 0.5:  # or the next comes in the same turn
            await world.wait(1.5 if event == "wait" else 0)
    for sent in accepted:
        sent.call.set_paused(None)
    await world.settle()

    assert all(sent.has_ended() != sent.cancelled for sent in accepted)
    runs = [tag for name, tag in world.runs if name == BASE.name]
    assert len(set(runs)) == len(runs), "a request ran twice"
    for position, (_, tag) in enumerate(world.runs):
        assert position < runs_at_cancel.get(tag, position + 1), "it began after its cancellation"
    answered = [x for x in accepted if x.has_ended() and not any(r[1] for r in x.responses)]
    assert model.statistics.successes == len(answered)
    assert all(instance.is_up and not instance.listener.is_busy for instance in world.instances)
    assert all(each.backlog() == Backlog(0, 0) for each in world.models)
    assert world.live_buffers() == 0
    return accepted


@settings(max_examples=225)
@given(models, st.booleans(), seeds)
def test_each_request_has_one_ending_and_returns_its_buffers(spec, is_a_step, random):
    async def main():
        model = await world.load(spec)
        if is_a_step:
            members = [model, await world.load(replace(BASE, name="later"))]
            outer = replace(BASE, name="outer", steps=STEPS)
            model = Ensemble(outer, members, Statistics(), strict_outputs=True)

        def send(tag):
            return Sent(model, tag, random, random.randint(1, 3), priority=random.randint(0, 2))

        for sent in await churn(world, random, model, send):
            if sent.has_ended() and not any(error for _, error, _ in sent.responses):
                assert sum("Y" in outputs for outputs, _, _ in sent.responses) == 1 + spec.decoupled

    world = World()
    world.run(main())


@settings(max_examples=100)
@given(models, seeds)
def test_so_does_a_request_with_two_steps_in_one_model(spec, random):
    async def main():
        member = await world.load(replace(spec, name="member", decoupled=False))
        outer = replace(BASE, name="outer", outputs=tensors("Y", "Z"), steps=FORK)
        model = Ensemble(outer, [member, member], Statistics(), strict_outputs=True)
        await churn(world, random, model, lambda tag: Sent(model, tag, random, 1))

    world = World()
    world.run(main())


def test_one_small_response_does_not_let_many_large_ones_be_sent_ahead():
    async def main():
        model = await world.load(BASE)
        [worker] = world.workers

        def send(size):
            model.submit(Request([Tensor("X", "UINT8", (1, size), bytes(size))]), lambda _: None)

        for size in (4 << 20, 1):  # a response is as large as its request
            send(size)
            await world.settle()
        for _ in range(40):
            send(1)
        assert len(worker.batches) <= 4
        for _ in range(40):
            worker.advance()
            send(1)
        assert len(worker.batches) == 32

    world = World()
    world.run(main())


@settings(max_examples=150)
@given(sequence_models, seeds)
def test_a_sequences_answer_rests_on_all_of_its_earlier_requests_and_no_others(spec, random):
    async def main():
        model = await world.load(spec)

        def send(tag):
            flags = SEQUENCE_START * (random.random() < 0.35) | SEQUENCE_END * (
                random.random() < 0.15
            )
            return Sent(model, tag, random, 1, correlation_id=random.randint(1, 4), flags=flags)

        histories = {}
        for sent in await churn(world, random, model, send):
            key = sent.fields["correlation_id"]
            if sent.fields["flags"] & SEQUENCE_START:
                histories[key] = b""
            [(outputs, error, _)] = sent.responses or [({}, "cancelled", True)]
            if error != TOLD[1]:  # the model's own error leaves the state as it was
                histories[key] += bytes([sent.tag])
            assert error or outputs["HISTORY"] == histories[key]

    world = World()
    world.run(main())
