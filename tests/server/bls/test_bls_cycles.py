"""A call that could never run is refused, and every other call runs."""

import pytest
from tritonclient.utils import InferenceServerException

from tests.support.clients import floats, infer, infer_later
from tests.support.models import X_TO_Y, step
from tests.support.server import PATIENCE

# Calls the first model of the parameter `route` with the rest of it, and counts the hops.
RELAY = """
def next_call(request):
    parameters = json.loads(request.parameters())
    if "meet" in parameters:
        (Path(parameters["meet"]) / str(os.getpid())).touch()
        while len(os.listdir(parameters["meet"])) < 2:
            time.sleep(0.005)
    if route := parameters["route"].split():
        return pb_utils.InferenceRequest(
            model_name=route[0],
            inputs=[pb_utils.Tensor("X", get(request, "X") + 1)],
            requested_output_names=["Y"],
            parameters={"route": " ".join(route[1:])},
        )

class TritonPythonModel:
    def execute(self, requests):
        call = next_call(requests[0])
        return [call.exec() if call else reply(Y=get(requests[0], "X"))]
"""
ASYNC_RELAY = RELAY.replace("def execute", "async def execute").replace(
    "call.exec()", "await call.async_exec()"
)


def build(repository):
    repository.add("a", RELAY)
    repository.add("b", RELAY)
    repository.add("async", ASYNC_RELAY)
    repository.add("pair", RELAY, X_TO_Y + "instance_group { count: 2 kind: KIND_CPU }")
    repository.add("add_one")
    repository.add_ensemble("starts_with_a", X_TO_Y, step("a", {"X": "X"}, {"Y": "Y"}))
    repository.add_ensemble(
        "ends_with_a",
        X_TO_Y,
        step("add_one", {"X": "X"}, {"Y": "half"}),
        step("a", {"X": "half"}, {"Y": "Y"}),
    )


def travel(client, route, send=infer, **parameters):
    first, _, rest = route.partition(" ")
    return send(client, first, {"X": floats(0)}, parameters={"route": rest, **parameters})


@pytest.mark.parametrize(
    ("route", "hops"),
    [
        ("a b async pair", 3),
        ("pair pair", 1),
        ("pair a pair", 2),
        ("b starts_with_a", 1),
        ("b ends_with_a async", 3),
    ],
)
def test_a_chain_with_an_instance_for_each_hop_runs(client, route, hops):
    assert travel(client, route)["Y"] == hops


@pytest.mark.parametrize(
    "route",
    [
        "a a",
        "async async",
        "a b a",
        "a b async a",
        "a b b",
        "pair pair pair",
        "pair a pair a",
        "a starts_with_a",
        "a ends_with_a",
        "ends_with_a b starts_with_a",
    ],
)
def test_a_cycle_is_refused_and_the_models_carry_on(client, route):
    with pytest.raises(InferenceServerException, match="would deadlock") as refusal:
        travel(client, route)
    assert refusal.value.status() == "StatusCode.UNAVAILABLE"
    assert travel(client, "a b async pair pair")["Y"] == 4


@pytest.mark.parametrize("routes", [("a b", "b a"), ("pair pair", "pair pair")])
def test_of_two_requests_that_would_wait_for_each_other_one_is_refused(client, tmp_path, routes):
    meet = tmp_path / "meet"
    meet.mkdir()
    answers = [travel(client, route, infer_later, meet=str(meet)) for route in routes]
    (error,) = filter(None, [answer.exception(PATIENCE) for answer in answers])
    assert "would deadlock" in str(error)


def test_busy_models_that_form_no_cycle_are_never_refused(client):
    routes = ["a b async", "b async", "pair a b", "pair ends_with_a async", "async"] * 40
    answers = [travel(client, route, infer_later) for route in routes]
    assert [answer.result(PATIENCE)["Y"] for answer in answers] == [2, 1, 2, 3, 0] * 40
