"""A request's state machine, under any order of events."""

from hypothesis import given, settings
from hypothesis import strategies as st

from inferlane.core.errors import Code, InferenceError
from inferlane.core.request import Pauser, Request, Response, Tensor
from inferlane.core.statistics import Failure
from inferlane.server.scheduling.job import Job, JobState

ERROR = InferenceError(Code.INTERNAL, "as told")

# Each event, and if it is an ending: whether the caller hears of it, and what is blamed.
EVENTS = {
    "start": (Job.start, None),
    "requeue": (Job.requeue, None),
    "pause": (lambda job: job.set_paused(Pauser.CLIENT), None),
    "resume": (lambda job: job.set_paused(None), None),
    "stream": (lambda job: job.respond(Response([], final=False)), None),
    "answer": (lambda job: job.respond(Response([])), (True, None)),
    "raise": (lambda job: job.respond(Response(error=ERROR)), (True, Failure.BACKEND)),
    "time out": (lambda job: job.fail(ERROR, Failure.REJECTED), (True, Failure.REJECTED)),
    "die": (lambda job: job.fail(ERROR), (True, Failure.OTHER)),
    "cancel": (Job.cancel, (False, Failure.CANCELED)),
    "stall": (lambda job: job.cancel(ERROR), (True, Failure.CANCELED)),
    "refuse": (Job.refuse, (False, Failure.OTHER)),
}
ENDINGS = [name for name, (_, ending) in EVENTS.items() if ending]
OTHERS = [name for name in EVENTS if name not in ENDINGS]


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from(OTHERS)),
    st.sampled_from(ENDINGS),
    st.lists(st.sampled_from(list(EVENTS))),
    st.sampled_from(list(EVENTS)),
)
def test_it_ends_once_and_frees_everything_before_its_caller_hears(before, ending, after, nested):
    seen, state = [], JobState.QUEUED

    def release(job):
        seen.append("released")
        EVENTS[nested][0](job)  # as when an ensemble cancels the step that has just answered

    def forgotten(job):
        seen.append("forgotten")

    request = Request([Tensor("X", "UINT8", (1,), b"x")])
    job = Job(request, lambda response: seen.append(response.final))
    for each in (forgotten, release):
        job.at_end(each)
    job.forget(forgotten)
    for name in before:
        EVENTS[name][0](job)
        state = {"start": JobState.RUNNING, "requeue": JobState.QUEUED}.get(name, state)
        assert (job.state, job.failure) == (state, None)
    for name in (ending, *after):
        EVENTS[name][0](job)
        is_told, blame = EVENTS[ending][1]
        assert seen == [False] * before.count("stream") + ["released"] + [True] * is_told
        assert (job.state, job.failure, request.inputs) == (JobState.ENDED, blame, [])
        assert job.cancelled == (blame is Failure.CANCELED)
