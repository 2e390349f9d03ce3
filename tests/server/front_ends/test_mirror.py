"""The lag of a front end's copy of the models is too short to stage in a running server."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from inferlane.core.request import SEQUENCE_END, SEQUENCE_START, Demand, Request, RequestHeader
from inferlane.core.spec import ModelSpec, SequencePolicy, StepSpec
from inferlane.server.front_ends.mirror import Mirror
from inferlane.server.front_ends.snapshots import ListedModel, Snapshot

PLAIN = ModelSpec("plain", "1", "python", max_batch_size=0, inputs={}, outputs={}, instances=())
SPECS = [
    PLAIN,
    replace(PLAIN, name="stateful", sequences=SequencePolicy(slots=1, direct=True, max_idle=1)),
    replace(PLAIN, name="around", steps=(StepSpec("stateful", "", {}, {}),)),
]


@pytest.mark.parametrize(
    ("on_demand", "model", "flags", "takes_hold"),
    [
        (True, "stateful", SEQUENCE_START, True),
        (True, "around", SEQUENCE_START, True),
        (True, "stateful", SEQUENCE_END, False),
        (True, "plain", SEQUENCE_START, False),
        (False, "stateful", SEQUENCE_START, False),
    ],
)
def test_no_sequence_starts_on_a_load_that_may_be_evicted(on_demand, model, flags, takes_hold):
    mirror = Mirror(None, SimpleNamespace(are_observed=False), None, on_demand=on_demand)
    listed = [ListedModel(spec.name, {"1": n}, False, False, "") for n, spec in enumerate(SPECS)]
    added = {n: (spec, b"") for n, spec in enumerate(SPECS)}
    mirror.update(Snapshot(True, False, False, False, (), (), listed, added))
    request = Request([], RequestHeader(correlation_id=7, flags=flags))
    assert mirror.must_wait(model, Demand.of(request)) == takes_hold
