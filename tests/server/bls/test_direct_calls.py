"""A BLS call that goes straight to its callee's worker behaves like one through the front end."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from tritonclient.utils import InferenceServerException

from inferlane.ipc.links import HAS_LINKS
from tests.support.clients import floats, infer, infer_later
from tests.support.gates import ONE, unique, wait_for_line
from tests.support.metrics import counts, enqueue, metric, pending, statistics
from tests.support.models import X_TO_Y, inp, out, parameter
from tests.support.server import PATIENCE, eventually, label_of

pytestmark = pytest.mark.skipif(not HAS_LINKS, reason="direct calls need Linux")

FLAGS = ("--model-control-mode=explicit", "--load-model=*", "--strict-outputs")
WARM = 12  # a new caller has its lease after fewer calls than this
MANY = 600  # and so has one that has been refused many times

# Calls `callee` plainly `calls` times. Then, if there is an `act`, once more with its own id.
CALLER = """
def call(callee, x, name="", outputs=("Y",), input="X", **parameters):
    return pb_utils.InferenceRequest(
        model_name=callee,
        request_id=name,
        inputs=[pb_utils.Tensor(input, x)],
        requested_output_names=list(outputs),
        parameters=parameters,
    ).exec()

MISTAKES = {
    "datatype": lambda x: {"x": x.astype(np.int32)},
    "shape": lambda x: {"x": x[None, None]},
    "input": lambda x: {"input": "Z"},
    "output": lambda x: {"outputs": ["Z"]},
    "rows": lambda x: {"x": np.ones((5, 1), np.float32)},
    "no outputs": lambda x: {"outputs": []},
    "large input": lambda x: {"x": np.full(20_000, x[0])},
}

class TritonPythonModel:
    def execute(self, requests):
        request = requests[0]
        options, x, name = json.loads(request.parameters()), get(request, "X"), request.request_id()
        if "callee" not in options:
            return [reply(Y=x)]
        callee, act = options["callee"], options.get("act")
        for _ in range(options["calls"]):
            response = call(callee, x.reshape(1, 1) if "rows" in callee else x)
            if response.has_error():
                return [response]
            x = response.output_tensors()[0].as_numpy().ravel()
        if act == "pause":
            print(f"{name} paused.")
            wait_for_file(name)
        if act == "alarm":
            import signal
            signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
            print(f"{name} has the pid {os.getpid()}.")
            try:
                call(callee, x + 100, name, act="hold")
            except ZeroDivisionError:
                print(f"{name} was interrupted.")
            act = "plain"
        if not act:
            return [reply(Y=x)]
        arguments = {"x": x, **(MISTAKES[act](x) if act in MISTAKES else {})}
        arguments.update(back=options["back"], pid=os.getpid())
        response = call(callee, name=name, act=act, **arguments)
        print(f"{name} got {response.error().message() if response.has_error() else 'its answer'}.")
        return [response]
"""
CALLEE = """
import ctypes

class TritonPythonModel:
    def initialize(self, args):
        self.step = int((HERE / "step").read_text()) if (HERE / "step").exists() else 1

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        options, name = json.loads(request.parameters()), request.request_id()
        act, y = options.get("act"), get(request, "X") + self.step
        if act:
            print(f"{name} began in {os.getpid()} for {options.get('pid')}.")
        told = False
        while act == "hold" and not (HERE / name).exists():
            if request.is_cancelled() and not told:
                told = True
                print(f"{name} was cancelled.")
            time.sleep(0.005)
        if act == "freeze":  # with the GIL, so that no other thread of the worker runs
            while ctypes.PyDLL(None).access(bytes(HERE / name), 0):
                ctypes.PyDLL(None).usleep(5000)
        if act == "pause":
            (HERE / f"{name}-done").touch()
        if act == "raise":
            raise ValueError("no luck")
        if act == "error":
            error = pb_utils.TritonError("no luck", pb_utils.TritonError.NOT_FOUND)
            return pb_utils.InferenceResponse(error=error)
        if act == "drop":
            return None
        if act == "later":
            sender = request.get_response_sender()
            threading.Timer(0.01, sender.send, [reply(Y=y), FINAL]).start()
            return None
        if act == "back":
            response = pb_utils.InferenceRequest(
                model_name=options["back"], inputs=request.inputs(), requested_output_names=["Y"]
            ).exec()
            print(f"{name} called back: {response.error().message()}")
            return response
        changed = {"large output": np.full(20_000, y.flat[0]), "wrong output": y.astype(np.int32)}
        return reply(Y=changed.get(act, y))
"""
ROWS = "max_batch_size: 4\n" + X_TO_Y
WITH_DECISIONS = {
    "rows_batched": ROWS + "dynamic_batching { }",
    "rows_ranked": ROWS + "dynamic_batching { priority_levels: 2 default_priority_level: 1 }",
    "timed": X_TO_Y + parameter("inferlane.execute_timeout_secs", 60),
    "bounded": X_TO_Y + parameter("inferlane.max_queue_bytes", 1000),
    "reshaped": inp("X", dims=[1], extra="reshape { shape: [1] }") + out("Y"),
}


def build(repository):
    for name in ("caller", "other_caller"):
        repository.add(name, CALLER)
    repository.add("callee", CALLEE)
    repository.add("rows", CALLEE, ROWS)
    repository.add("pair", CALLEE, X_TO_Y + "instance_group { count: 2 kind: KIND_CPU }")
    for name, config in WITH_DECISIONS.items():
        repository.add(name, CALLEE, config)


def run(client, calls, act="", callee="callee", caller="caller", send=infer, name=""):
    parameters = {"callee": callee, "calls": calls, "act": act, "back": caller}
    return send(client, caller, {"X": floats(0)}, parameters=parameters, request_id=name)


def direct(server, model="callee"):
    return metric(server, "inferlane_direct_calls_total", model=model)


def lease(server, client, callee="callee", caller="caller"):
    """Call until the caller holds a lease. Returns the number of direct calls so far."""
    for _ in range(MANY // WARM):
        before = direct(server, callee)
        run(client, WARM, callee=callee, caller=caller)
        if (after := direct(server, callee)) == before + WARM:
            return after
    raise AssertionError("the calls never became direct")


class Open:
    """A direct call that its callee has begun."""

    def __init__(self, server, client, act="hold", callee="callee", caller="caller"):
        self.name, self._server, self._callee = unique("call"), server, callee
        self._before = lease(server, client, callee, caller)
        self.counts = counts(client, callee)
        self.future = run(client, 0, act, callee, caller, infer_later, self.name)
        pids = server.wait_for_log(rf"{self.name} began in (\d+) for (\d+)\.")
        self.callee_pid, self.caller_pid = int(pids[1]), int(pids[2])

    def release(self):
        self._server.repository.touch(self._callee, self.name)

    def was_direct(self):
        return direct(self._server, self._callee) == self._before + 1


def failures(server, reason, model="callee"):
    return metric(server, "nv_inference_request_failure", model=model, reason=reason)


def test_a_call_under_a_lease_needs_no_front_end(server, client):
    lease(server, client)
    name = unique("call")
    answer = run(client, 0, "pause", send=infer_later, name=name)
    wait_for_line(server, f"{name} paused.")
    done = server.repository.path / "callee" / "1" / f"{name}-done"
    server.process.send_signal(signal.SIGSTOP)
    try:
        server.repository.touch("caller", name)
        eventually(done.exists, "the call")
    finally:
        server.process.send_signal(signal.SIGCONT)
    assert answer.result(PATIENCE)["Y"] == 1


@pytest.mark.parametrize("callee", ["callee", "rows"])
def test_statistics_are_exact_once_the_client_has_its_answer(server, client, callee):
    before, totals = lease(server, client, callee), statistics(client, callee)
    for calls in (1, 70, 3):
        assert run(client, calls, callee=callee)["Y"] == calls
        now = statistics(client, callee)
        assert now.inference_count - totals.inference_count == calls
        assert now.execution_count - totals.execution_count == calls
        for field in ("success", "queue", "compute_infer", "compute_output"):
            new, old = getattr(now.inference_stats, field), getattr(totals.inference_stats, field)
            assert (new.count - old.count, new.ns > old.ns) == (calls, True)
        totals = now
    assert direct(server, callee) == before + 74


@pytest.mark.parametrize("ending", ["read", "killed"])
def test_calls_count_while_their_caller_is_still_running_or_has_died(server, client, ending):
    call, name = Open(server, client, "plain"), unique("call")
    call.future.result(PATIENCE)
    before, successes = direct(server), counts(client, "callee")["success"]
    answer = run(client, 5, "pause", send=infer_later, name=name)
    wait_for_line(server, f"{name} paused.")
    if ending == "killed":
        os.kill(call.caller_pid, signal.SIGKILL)
        assert answer.exception(PATIENCE)
    assert counts(client, "callee")["success"] == successes + 5
    assert direct(server) == before + 5
    server.repository.touch("caller", name)
    answer.exception(PATIENCE)


def test_an_open_call_counts_among_the_queued_bytes(server, client):
    def queued():
        return metric(server, "inferlane_queued_bytes", model="callee")

    call = Open(server, client)
    parameters = {"act": "hold", "back": "caller", "pid": call.caller_pid}
    size = 4 + len(call.name) + sum(len(f"{key}{value}") for key, value in parameters.items())
    assert (queued(), pending(server, "callee")) == (size, 0)
    other = enqueue(server, "callee", ONE)  # the lease ends
    assert queued() == size + 4
    call.release()
    other.result(PATIENCE)
    assert queued() == 0
    assert call.was_direct()


def test_more_calls_than_a_ledger_holds_need_no_reader(server, client):
    before = lease(server, client)
    assert run(client, MANY)["Y"] == MANY
    assert direct(server) == before + MANY


@pytest.mark.parametrize("callee", WITH_DECISIONS)
def test_a_callee_with_something_to_decide_is_never_leased(server, client, callee):
    assert run(client, 3 * WARM, callee=callee)["Y"] == 3 * WARM
    assert direct(server, callee) == 0


@pytest.mark.parametrize(
    ("callee", "act", "message"),
    [
        ("callee", "datatype", "data-type is 'INT32', but model 'callee' expects 'FP32'"),
        ("callee", "shape", "unexpected shape for input 'X'"),
        ("callee", "input", "unexpected inference input 'Z'"),
        ("callee", "output", "unexpected inference output 'Z'"),
        ("rows", "rows", "batch-size must be <= 4"),
    ],
)
def test_a_malformed_call_is_refused_in_the_usual_words(server, client, callee, act, message):
    before = lease(server, client, callee)
    with pytest.raises(InferenceServerException, match=message):
        run(client, 0, act, callee)
    assert direct(server, callee) == before


@pytest.mark.parametrize(
    ("act", "message", "status"),
    [
        ("raise", "ValueError: no luck", "INTERNAL"),
        ("error", "no luck", "NOT_FOUND"),
        ("drop", "dropped a request", "INTERNAL"),
        ("wrong output", "returned output 'Y' as INT32", "INTERNAL"),
    ],
)
def test_a_failure_reaches_the_caller_and_is_counted_once(server, client, act, message, status):
    before, failed = lease(server, client), failures(server, "BACKEND")
    with pytest.raises(InferenceServerException, match=message) as failure:
        run(client, 0, act)
    assert failure.value.status() == f"StatusCode.{status}"
    assert (direct(server), failures(server, "BACKEND")) == (before + 1, failed + 1)


@pytest.mark.parametrize(
    ("act", "size", "is_direct"),
    [
        ("later", 1, 1),
        ("no outputs", 1, 1),
        ("large output", 20_000, 1),
        ("large input", 20_000, 0),
    ],
)
def test_an_unusual_call_is_answered_and_counted_once(server, client, act, size, is_direct):
    before, totals = lease(server, client), statistics(client, "callee")
    assert np.array_equal(run(client, 0, act)["Y"], np.ones(size))
    assert direct(server) == before + is_direct
    assert statistics(client, "callee").inference_count == totals.inference_count + 1
    eventually(lambda: statistics(client, "callee").execution_count == totals.execution_count + 1)


def test_another_client_waits_only_for_the_open_call(server, client):
    call = Open(server, client)
    other = enqueue(server, "callee", ONE)
    eventually(call.was_direct)
    assert pending(server, "callee") == 1
    call.release()
    assert (call.future.result(PATIENCE)["Y"], other.result(PATIENCE)["Y"]) == (1, 2)
    assert counts(client, "callee")["success"] == call.counts["success"] + 2


def test_a_call_that_outlasts_its_lease_has_its_time_in_the_batch_statistics(server, client):
    def nanoseconds():
        now = statistics(client, "callee")
        return np.array([now.inference_stats.compute_infer.ns, now.batch_stats[0].compute_infer.ns])

    call = Open(server, client)
    before, other = nanoseconds(), enqueue(server, "callee", ONE)
    time.sleep(0.2)  # so that the call takes far longer than the other request
    call.release()
    other.result(PATIENCE)
    of_requests, of_batches = nanoseconds() - before
    assert of_batches > of_requests / 2


def test_a_holder_that_is_stopped_keeps_nobody_waiting(server, client):
    call = Open(server, client, "plain")
    call.future.result(PATIENCE)
    os.kill(call.caller_pid, signal.SIGSTOP)
    try:
        assert infer(client, "callee", ONE)["Y"] == 2
    finally:
        os.kill(call.caller_pid, signal.SIGCONT)
    assert call.was_direct()
    assert counts(client, "callee")["success"] == call.counts["success"] + 2


def test_each_caller_may_lease_an_instance_and_others_still_get_the_idle_one(server, client):
    lease(server, client, "pair", "other_caller")
    call = Open(server, client, callee="pair")
    assert infer(client, "pair", ONE)["Y"] == 2
    eventually(call.was_direct)
    call.release()
    assert call.future.result(PATIENCE)["Y"] == 1


@pytest.mark.parametrize("act", ["hold", "freeze"])
def test_a_cancellation_frees_the_caller_whatever_the_callee_does(server, client, act):
    cancelled, call = failures(server, "CANCELED"), Open(server, client, act)
    call.future.call.cancel()
    wait_for_line(server, f"{call.name} got Request was cancelled.")
    if act == "hold":
        wait_for_line(server, f"{call.name} was cancelled.")
    assert call.was_direct()
    assert failures(server, "CANCELED") == cancelled + 1
    call.release()
    assert run(client, 2)["Y"] == 2


def test_a_deadline_cancels_the_call(server, client):
    before, name = lease(server, client), unique("call")
    parameters = {"callee": "callee", "calls": 0, "act": "hold", "back": ""}
    with pytest.raises(InferenceServerException, match="Deadline"):
        infer(client, "caller", ONE, parameters=parameters, request_id=name, client_timeout=1)
    wait_for_line(server, f"{name} was cancelled.")
    server.repository.touch("callee", name)
    eventually(lambda: direct(server) == before + 1)


def test_a_call_that_a_signal_interrupts_does_not_answer_the_next(server, client):
    before, name = lease(server, client), unique("call")
    answer = run(client, 0, "alarm", send=infer_later, name=name)
    pid = int(server.wait_for_log(rf"{name} has the pid (\d+)")[1])
    wait_for_line(server, f"{name} began")
    os.kill(pid, signal.SIGALRM)
    wait_for_line(server, f"{name} was interrupted.")
    server.repository.touch("callee", name)
    assert answer.result(PATIENCE)["Y"] == 1
    assert direct(server) == before + 1


def test_a_cycle_through_a_direct_call_is_refused_where_it_closes(server, client):
    call = Open(server, client, "back")
    assert "would deadlock" in str(call.future.exception(PATIENCE))
    wait_for_line(server, f"{call.name} called back: Model caller - Error")
    assert call.was_direct()
    # A model that has made a call is not lent again, until it is loaded anew.
    assert run(client, MANY)["Y"] == MANY
    assert call.was_direct()
    client.unload_model("callee")
    client.load_model("callee")


def test_the_death_of_the_callee_fails_the_open_call_and_no_other(server, client):
    lost, call = failures(server, "OTHER"), Open(server, client)
    waiting = enqueue(server, "callee", ONE)
    os.kill(call.callee_pid, signal.SIGKILL)
    assert "was killed by SIGKILL" in str(call.future.exception(PATIENCE))
    assert waiting.result(PATIENCE)["Y"] == 2
    assert call.was_direct()

    call = Open(server, client)  # and now with nothing that has revoked the lease
    os.kill(call.callee_pid, signal.SIGKILL)
    assert "was killed by SIGKILL" in str(call.future.exception(PATIENCE))
    assert call.was_direct()
    assert failures(server, "OTHER") == lost + 2


def test_the_death_of_an_idle_callee_fails_nothing(server, client):
    lost, call = failures(server, "OTHER"), Open(server, client, "plain")
    call.future.result(PATIENCE)
    restarts = metric(server, "inferlane_worker_restarts_total", model="callee")
    os.kill(call.callee_pid, signal.SIGKILL)
    eventually(lambda: metric(server, "inferlane_worker_restarts_total", model="callee") > restarts)
    assert run(client, 2)["Y"] == 2
    assert failures(server, "OTHER") == lost


def test_the_death_of_the_caller_cancels_the_open_call(server, client):
    call = Open(server, client)
    os.kill(call.caller_pid, signal.SIGKILL)
    assert "was killed by SIGKILL" in str(call.future.exception(PATIENCE))
    wait_for_line(server, f"{call.name} was cancelled.")
    eventually(call.was_direct)
    call.release()
    assert run(client, 2)["Y"] == 2


def test_a_reload_lets_the_open_call_finish_and_takes_the_next(server, client):
    call, step = Open(server, client), server.repository.path / "callee" / "1" / "step"
    step.write_text("10")
    client.load_model("callee")
    assert run(client, 1, caller="other_caller")["Y"] == 10
    eventually(call.was_direct)
    call.release()
    assert call.future.result(PATIENCE)["Y"] == 1

    lease(server, client)
    step.unlink()
    client.load_model("callee")
    assert run(client, 1)["Y"] == 1


def test_an_unload_ends_the_lease_at_once(server, client):
    lease(server, client)
    client.unload_model("callee")
    with pytest.raises(InferenceServerException, match="'callee' is not ready"):
        run(client, 1)
    client.load_model("callee")


def test_every_call_counts_once_while_leases_come_and_go(server, client):
    before, totals = lease(server, client), statistics(client, "callee")

    def contend(caller):
        own = server.client()
        for calls in range(1, 40):
            assert run(own, calls, caller=caller)["Y"] == calls
            assert infer(own, "callee", ONE)["Y"] == 2

    with ThreadPoolExecutor() as threads:
        list(threads.map(contend, ["caller", "other_caller"]))
    now, expected = statistics(client, "callee"), 2 * (sum(range(40)) + 39)
    assert now.inference_count - totals.inference_count == expected
    assert now.execution_count - totals.execution_count == expected
    assert now.inference_stats.fail.count == totals.inference_stats.fail.count
    assert direct(server) > before


@pytest.fixture
def small(repository):
    repository.add("caller", CALLER, X_TO_Y + parameter("inferlane.execute_timeout_secs", 2))
    repository.add("callee", CALLEE)
    return repository


@pytest.mark.slow
def test_a_caller_that_hangs_in_a_call_is_replaced_and_a_stop_waits_for_one(small, serve):
    server = serve()
    server.repository, client = small, server.client()
    call = Open(server, client)
    assert "gave nothing for 2 s" in str(call.future.exception(PATIENCE))
    wait_for_line(server, f"{call.name} was cancelled.")
    eventually(call.was_direct)
    call.release()

    call = Open(server, client)
    server.process.terminate()
    wait_for_line(server, "stopping; accepted requests finish first")
    call.release()
    assert call.future.result(PATIENCE)["Y"] == 1
    assert server.wait() == 0


@pytest.fixture
def stuck(repository, serve):
    """A server, its client, a suspended callee, and a request whose call has just leased that."""
    repository.add("caller", CALLER)
    repository.add("callee", CALLEE)
    client = (server := serve()).client()
    run(client, 8)  # the next call asks
    [worker] = eventually(lambda: [each for each in server.workers() if label_of(each) == "callee"])
    worker.suspend()
    eventually(lambda: worker.status() == psutil.STATUS_STOPPED)
    answer = run(client, 0, "plain", send=infer_later, name="stuck")
    eventually(lambda: metric(server, "inferlane_queued_bytes", model="callee"), "the call")
    return server, client, worker, answer


def test_a_call_that_leases_a_stuck_callee_is_counted_and_can_be_cancelled(stuck):
    server, client, worker, answer = stuck
    answer.call.cancel()
    wait_for_line(server, "stuck got Request was cancelled.")
    assert direct(server) == 1
    worker.resume()
    assert run(client, 2)["Y"] == 2


def test_a_callee_with_no_descriptor_for_its_link_says_so_and_serves_on(stuck):
    server, client, worker, answer = stuck
    limits = worker.rlimit(psutil.RLIMIT_NOFILE)
    worker.rlimit(psutil.RLIMIT_NOFILE, (3, limits[1]))
    worker.resume()
    assert "has too many open files" in str(answer.exception(PATIENCE))
    assert run(client, 2)["Y"] == 2
    worker.rlimit(psutil.RLIMIT_NOFILE, limits)
    assert lease(server, client) > WARM


def test_calls_for_a_traced_request_go_through_the_front_end(repository, serve):
    repository.add("caller", CALLER)
    repository.add("callee", CALLEE)
    server = serve("--log-requests")
    assert run(server.client(), 3 * WARM)["Y"] == 3 * WARM
    assert direct(server) == 0
