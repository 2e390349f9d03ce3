"""A sequence that ends without END: with its stream, and how the model is told."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.clients import Stream, infer
from tests.support.commands import run
from tests.support.control import EXPLICIT
from tests.support.gates import failure, wait_for_line
from tests.support.metrics import wait_for_pending
from tests.support.models import DECOUPLED, Repository, parameter, step
from tests.support.sequences import (
    SUMMER,
    SUMMER_TENSORS,
    Sequence,
    number,
    seen,
    sequence_batching,
)

FLAGS = [EXPLICIT, "--load-model=*"]
TIED = parameter("inferlane.end_sequence_with_stream", "true")
TENSORS = "max_batch_size: 4\n" + SUMMER_TENSORS
# Its state for a sequence goes at END, or else in the hook.
TIDY = (
    SUMMER.replace("        return reply(", "        self.tidy(request)\n        return reply(")
    + """
    def tidy(self, request):
        if request.flags() & 2 or not request.correlation_id():  # which fills an idle slot
            del self.sums[request.correlation_id()]

    def on_sequence_abort(self, sequence_id, reason):
        del self.sums[sequence_id]
        say(f"{self.name} lost {sequence_id!r}: {reason}, and holds {len(self.sums)}.")
        if sequence_id == "raise":
            raise ValueError("as told")
"""
)
# Its calls run on an event loop, and this one takes a while to reach its state.
OVERLAPPING = """
class TritonPythonModel:
    held = set()

    async def execute(self, requests):
        print("overlapping began.")
        while not requests[0].is_cancelled():
            time.sleep(0.005)
        time.sleep(0.2)
        self.held.add(requests[0].correlation_id())
        requests[0].get_response_sender().send(flags=FINAL)

    def on_sequence_abort(self, sequence_id, reason):
        print(f"overlapping held it: {sequence_id in self.held}.")
"""
# It starts a sequence and says so, and then waits to be killed.
CALLER = """
import sys, numpy as np
from inferlane_client import RemoteModel
session = RemoteModel(f"grpc://{sys.argv[1]}/tied").session()
session.submit({"X": np.int32([[1]])}, {"sequence_id": "phone", "sequence_start": True})
next(session)
print("begun", flush=True)
input()
"""


def build(repository):
    for name in ("tied", "crowded"):
        repository.add(name, TIDY, TENSORS + sequence_batching() + TIED)
    for name in ("untied", "unloaded"):
        repository.add(name, TIDY, TENSORS + sequence_batching())
    repository.add("brief", TIDY, TENSORS + sequence_batching(idle=50_000))
    repository.add("overlapping", OVERLAPPING, TENSORS + sequence_batching() + TIED + DECOUPLED)
    repository.add_ensemble("around", TENSORS, step("tied", {"X": "X"}, {"SEEN": "SEEN"}))


def start(stream, model, sequence_id, **options):
    stream.send(model, number(1), sequence_id=sequence_id, sequence_start=True, **options)


def go_on(client, model, sequence_id, **options):
    outputs = infer(client, model, number(1), sequence_id=sequence_id, **options)
    return json.loads(outputs["SEEN"].item())["sum"]


def test_a_hundred_callers_that_are_cut_off_leave_no_slot_and_no_state(server):
    def call(sequence_id):
        with Stream(server.client()) as stream:
            start(stream, "crowded", sequence_id)
            stream.receive()
            for _ in range(sequence_id % 3):  # so that some leave requests queued or running
                stream.send("crowded", number(1), sequence_id=sequence_id)

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(call, range(1, 101)))
    assert server.wait_for_log(r"crowded lost \d+: (\w+), and holds (\d+)", 100)[2] == "0"
    fresh = [Sequence(server, "crowded") for _ in range(4)]
    assert [sequence.step(1)["sum"] for sequence in fresh] == [1] * 4
    assert server.log.count("crowded lost") == 100


def test_a_caller_whose_process_dies(server):
    command = [sys.executable, "-c", CALLER, server.address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as caller:
        assert caller.stdout.readline() == b"begun\n"
        caller.kill()
    wait_for_line(server, "tied lost 'phone': disconnect")


@pytest.mark.parametrize(("model", "sequence_id"), [("tied", 1), ("around", 2)])
def test_a_stream_that_closes_in_good_order_ends_its_sequence_too(
    server, client, model, sequence_id
):
    with Stream(client) as stream:
        start(stream, model, sequence_id)
        stream.receive()
        assert go_on(client, model, sequence_id) == 2
        client.stop_stream()
    wait_for_line(server, f"tied lost {sequence_id}: disconnect")
    message = failure(go_on, client, model, sequence_id)[1]
    assert message.endswith("it was ended because the stream that started it has ended")


def test_by_default_a_sequence_outlives_its_stream(client):
    with Stream(client) as stream:
        start(stream, "untied", 3)
        stream.receive()
        client.stop_stream()
    assert go_on(client, "untied", 3, sequence_end=True) == 2


def test_a_caller_that_starts_again_on_a_new_stream_is_not_ended_by_the_old(server, client):
    with Stream(client) as old, Stream(server.client()) as new:
        for stream in (old, new):
            start(stream, "tied", 4)
            stream.receive()
        wait_for_line(server, "tied lost 4: restart")
        client.stop_stream()
        assert go_on(client, "tied", 4, sequence_end=True) == 2


def test_the_hook_waits_for_the_running_request_and_skips_a_sequence_that_never_ran(server, client):
    with Stream(client) as stream:
        start(stream, "tied", 5, request_id="hold-5")
        wait_for_line(server, "tied began hold-5.")
        start(stream, "tied", 6)
        wait_for_pending(server, "tied", 1)
    wait_for_line(server, "tied lost 5: disconnect, and holds 0.")
    assert Sequence(server, "tied").end(1)["sum"] == 1
    assert "KeyError" not in server.log


def test_the_hook_does_not_overtake_an_async_execute(server, client):
    with Stream(client) as stream:
        start(stream, "overlapping", 11)
        wait_for_line(server, "overlapping began.")
    assert server.wait_for_log(r"overlapping held it: (\w+)")[1] == "True"


def test_the_model_hears_of_the_idle_timeout_a_cancel_and_an_unload(server, client):
    Sequence(server, "brief", 7).step()
    wait_for_line(server, "brief lost 7: idle")
    Sequence(server, "untied", 8).hold().call.cancel()
    wait_for_line(server, "untied lost 8: cancel")
    Sequence(server, "unloaded", 9).step()
    client.unload_model("unloaded")
    server.wait_for_log(r"unloaded lost 9: unload.*\n(.*\n)*.*unloaded finalized")


def test_a_sequence_with_an_end_is_not_reported_and_a_hook_that_raises_is_logged(server):
    ended = Sequence(server, "brief", 10)
    assert seen(ended.send(1, end=True))["sum"] == 1
    Sequence(server, "brief", "raise").step()
    server.wait_for_log(r"on_sequence_abort failed:\n(.*\n)*.*ValueError: as told")
    assert "brief lost 10" not in server.log
    assert Sequence(server, "brief").end(2)["sum"] == 2


def test_check_says_when_the_setting_does_nothing(tmp_path):
    Repository(tmp_path).add("plain", config=TENSORS + TIED + "dynamic_batching { }")
    assert "has no effect without sequence_batching" in run("check", tmp_path).stdout
