"""Deaths, leaving clients, crowds and reloads, for each runtime, transport and route to a model."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.reliability.ways import WAYS, Sent
from tests.reliability.zoo import GATED, ROUTES, RUNTIMES, Errand, wait_until_it_has, worker_of
from tests.reliability.zoo import build as build
from tests.support.gates import is_gone
from tests.support.metrics import counts
from tests.support.server import eventually
from tests.support.web import Web

pytestmark = pytest.mark.slow

FLAGS = ["--model-control-mode=explicit", "--load-model=*"]
# What differs by runtime is behind the lane, and what differs by way and route is before it.
POSITIONS = [
    *itertools.product(["python"], WAYS, ROUTES),
    ("torch", "infer", "ensemble"),
    ("onnx", "stream", "bls"),
    ("litapi", "generate_stream", "direct"),
    ("kserve", "unary", "ensemble"),
]


@pytest.mark.parametrize(("model", "way", "route"), POSITIONS)
def test_a_death_fails_the_running_request_and_no_other(server, model, way, route):
    (worker := worker_of(server, model)).suspend()
    running = Sent(server, way, Errand(server, model, route))
    wait_until_it_has(server, model, 1)
    routes = ["direct", "ensemble"] if route == "bls" else ROUTES
    waiting = [
        Sent(server, way, Errand(server, model, route))
        for way, route in zip(WAYS, [*routes, "direct", "ensemble"], strict=False)
    ]
    wait_until_it_has(server, model, 1 + len(waiting))
    assert Sent(server, way, Errand(server, "front")).is_answered()
    worker.kill()
    assert f"'{model}_0' is not healthy: its worker was killed by SIGKILL" in running.outcome()
    assert [sent.outcome() for sent in waiting] == [sent.errand.y for sent in waiting]
    assert "back" not in running.errand.ran_in()


def test_a_death_on_a_hosted_models_own_route(server):
    errand, web = Errand(server, "litapi").hold(), Web(server.http_address)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(web.post, "/predict", {"X": errand.x})
        errand.wait_until_running()
        worker_of(server, "litapi").kill()
        assert reply.result().status == 500
    assert "killed by SIGKILL" in reply.result().json()["detail"]
    assert web.post("/predict", {"X": errand.y[1:]}).json() == {"Y": errand.x[1:]}


def test_the_death_of_a_caller_cancels_its_call(server):
    sent = Sent(server, "infer", errand := Errand(server, "python", "bls").hold())
    errand.wait_until_running()
    worker_of(server, "caller").kill()
    assert "'caller_0' is not healthy" in sent.outcome()
    errand.wait_until_seen_cancelled()
    errand.release()
    assert Sent(server, "infer", Errand(server, "python", "bls")).is_answered()


def test_a_large_tensor_outlives_the_step_that_made_it_and_its_first_reader(server):
    blocker = Sent(server, "unary", Errand(server, "python").hold())
    blocker.errand.wait_until_running()
    done = counts(server.client(), "front").get("success", 0)
    sent = Sent(server, "infer", Errand(server, "python", "ensemble", size=50_000))
    eventually(lambda: counts(server.client(), "front").get("success") == done + 1)
    worker_of(server, "front").kill()
    server.wait_for_log("restarted 'front_0'")
    assert Sent(server, "unary", Errand(server, "front", size=50_000)).is_answered()
    worker_of(server, "python").kill()
    assert "SIGKILL" in blocker.outcome()
    assert sent.is_answered()


LEAVINGS = [
    *itertools.product(WAYS, ROUTES, ["cancel", "cut"]),
    ("unary", "ensemble", "deadline"),
    ("stream", "bls", "deadline"),
]


@pytest.mark.parametrize(("way", "route", "how"), LEAVINGS)
def test_running_work_sees_its_client_leave(server, way, route, how):
    errand = Errand(server, "python", route).hold()
    sent = Sent(server, way, errand, 2 if how == "deadline" else 60)
    errand.wait_until_running()
    if how == "deadline":
        assert sent.outcome().startswith("DEADLINE_EXCEEDED")
    else:
        getattr(sent, how)()
    errand.wait_until_seen_cancelled()
    errand.release()
    assert Sent(server, way, Errand(server, "python", route)).is_answered()
    assert "back" not in errand.ran_in()
    for model in ("python", "caller"):
        wait_until_it_has(server, model, 0)


@pytest.mark.parametrize(
    ("model", "way", "how"),
    [
        *itertools.product(["python"], WAYS, ["cancel", "cut"]),
        ("python", "unary", "deadline"),
        *zip(GATED[1:], WAYS[1:], ["cut", "cancel", "cancel"], strict=True),
    ],
)
def test_queued_work_never_runs_once_its_client_has_left(server, model, way, how):
    blocker = Sent(server, "unary", Errand(server, model).hold())
    blocker.errand.wait_until_running()
    deadline = 2 if how == "deadline" else 60
    queued = [Sent(server, way, Errand(server, model, route), deadline) for route in ROUTES]
    wait_until_it_has(server, model, 4)
    for sent in queued:
        sent.outcome() if how == "deadline" else getattr(sent, how)()
    wait_until_it_has(server, model, 1)  # each client's leaving has been noticed
    wait_until_it_has(server, "caller", 0)
    blocker.errand.release()
    assert blocker.is_answered()
    last = Errand(server, model)
    assert Sent(server, way, last).is_answered()
    last.wait_until_running()  # the log has caught up
    assert [sent.errand.ran_in() for sent in queued] == [[], ["front"], []]
    wait_until_it_has(server, model, 0)


def test_a_crowd_of_mixed_sizes_each_get_their_own_answer(server):
    """Large buffers are reused, though two models overwrite their inputs and one keeps them."""
    draw = random.Random(0)
    orders = [
        (way, Errand(server, model, route, draw.choice([2, 8191, 8192, draw.randint(3, 30_000)])))
        for model, way, route in itertools.product(RUNTIMES, WAYS, ROUTES * 2)
    ]
    draw.shuffle(orders)
    with ThreadPoolExecutor(12) as pool:
        assert all(pool.map(lambda order: Sent(server, *order).is_answered(), orders))


@pytest.mark.parametrize("model", RUNTIMES)
def test_a_stuck_model_leaves_health_and_the_others_answering(server, model):
    (worker := worker_of(server, model)).suspend()
    try:
        stuck = Sent(server, "infer", Errand(server, model))
        wait_until_it_has(server, model, 1)
        assert Web(server.http_address).get("/v2/health/live").status == 200
        assert server.client().is_server_live()
        assert Sent(server, "unary", Errand(server, "back", "bls")).is_answered()
    finally:
        worker.resume()
    assert stuck.is_answered()


@pytest.mark.parametrize("model", RUNTIMES)
def test_a_reload_loses_neither_the_old_loads_requests_nor_new_ones(server, model):
    (old := worker_of(server, model)).suspend()
    load = [Sent(server, *each) for each in errands_by_every_way(server, model)]
    wait_until_it_has(server, model, len(load))
    server.repository.touch(model, "changed")
    with ThreadPoolExecutor() as pool:
        loading = pool.submit(server.client().load_model, model)
        try:
            wait_until_it_has(server, model, 0)  # the new load has taken over
            load += [Sent(server, *each) for each in errands_by_every_way(server, model)]
        finally:
            old.resume()
        assert [sent.outcome() for sent in load] == [sent.errand.y for sent in load]
        loading.result()
    eventually(lambda: is_gone(old), "the old worker to end")


def errands_by_every_way(server, model):
    routes = [*ROUTES, "ensemble"]
    return [(way, Errand(server, model, route)) for way, route in zip(WAYS, routes, strict=True)]
