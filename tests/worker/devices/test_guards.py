"""Every wait and lifetime guard is needed: without any one of them, some answer is wrong."""

import contextlib
import functools
import textwrap
from collections.abc import Callable
from typing import NamedTuple

import pytest
from tritonclient.utils import InferenceServerException

from tests.worker.devices import guards
from tests.worker.devices.rig import KINDS, Rig
from tests.worker.devices.scenarios import runs_onnx

ROUNDS = 8


class Check(NamedTuple):
    name: str
    finds_a_wrong_answer: Callable[[], object]
    reaches: set[str]
    wrong: object  # what it found with every guard in place


@pytest.fixture(scope="module")
def switches(tmp_path_factory):
    return guards.Switches(tmp_path_factory.mktemp("switches"))


@pytest.fixture(scope="module", params=KINDS)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def checks(kind, switches, tmp_path_factory):
    """Starts a server for each file of scenarios, and learns which guards each check comes to."""
    with contextlib.ExitStack() as servers:
        checks = []
        for suite in guards.SUITES:
            rig = Rig(kind, tmp_path_factory.mktemp("models"))
            suite.build(rig)
            simulation = {"seed": 1, **getattr(suite, "SIMULATION", {})}
            with pytest.MonkeyPatch.context() as patch:
                for name, value in switches.environment.items():
                    patch.setenv(name, value)
                server = rig.serve(*getattr(suite, "FLAGS", ()), **simulation)
            client = servers.enter_context(server).ready().client()
            for name, check in suite.CHECKS.items():
                run = functools.partial(check, server, client)
                switches.take_reached()
                wrong = run()
                checks.append(Check(name, run, switches.take_reached(), wrong))
        yield checks


def test_the_search_finds_device_guards_in_any_file_and_no_other_waits(tmp_path):
    source = """
        changed = threading.Condition()
        async def outer(stream, arrived):
            changed.wait(1)
            await arrived.wait()
            stream.wait(first)
            stream.wait(second)
            def inner():
                waiter.hold(stream.record().synchronize(), memory)
    """
    (tmp_path / "new").mkdir()
    (tmp_path / "new" / "file.py").write_text(textwrap.dedent(source))
    names = ["outer.wait", "outer.wait#2", "inner.hold", "inner.synchronize"]
    assert list(guards.find(tmp_path)) == [f"new.file.{name}" for name in names]


@pytest.mark.slow
def test_with_every_guard_no_order_gives_a_wrong_answer(checks):
    assert {check.name: check.wrong for check in checks if check.wrong} == {}
    assert [check.name for check in checks if check.finds_a_wrong_answer()] == []


@pytest.mark.slow
@pytest.mark.parametrize("guard", guards.find())
def test_without_the_guard_an_answer_is_wrong(kind, checks, switches, guard):
    if guard.startswith("runtimes.onnx.") and not runs_onnx(kind):
        pytest.skip("this ONNX Runtime is a CPU build; install onnxruntime-gpu")
    reaching = [check for check in checks if guard in check.reaches]
    assert reaching, "no scenario comes to this guard; guards.py says how to add one"
    with switches.without(guard):
        caught = next((c for c in reaching * ROUNDS if c.finds_a_wrong_answer()), None)
    assert caught, f"it was not missed by {[check.name for check in reaching]}"
    # The server is shared, so a wrong answer counts only if the guard's return cures it.
    assert any(answers_rightly(caught) for _ in range(ROUNDS))


def answers_rightly(check):
    """Work that was queued without a guard may spoil the next answers, or crash their worker."""
    try:
        return not check.finds_a_wrong_answer()
    except InferenceServerException:
        return False
