"""Every wait and lifetime guard is needed: without any one of them, some answer is wrong."""

import pytest

from tests.devices import guards, scenarios
from tests.devices.rig import Rig

ROUNDS = 5


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    rig = Rig("simulated", tmp_path_factory.mktemp("models"))
    scenarios.build(rig, onnx=True)
    return rig


def finds_a_wrong_answer(server, rounds):
    client = server.ready().client()
    models = [model for _ in range(rounds) for model in scenarios.EXPECTED]
    return any(scenarios.wrong_answers(client, model) for model in models)


def test_the_search_for_guards_finds_each_kind():
    assert {name.rpartition(".")[2] for name in guards.find()} == {"wait", "synchronize", "hold"}


@pytest.mark.parametrize("seed", [1, 2])
def test_with_every_guard_no_order_gives_a_wrong_answer(rig, seed):
    with rig.serve(seed=seed) as server:
        assert not finds_a_wrong_answer(server, rounds=1)


@pytest.mark.parametrize("guard", guards.find())
def test_without_the_guard_an_answer_is_wrong(rig, guard):
    with rig.serve(without=guard) as server:
        assert finds_a_wrong_answer(server, ROUNDS)
