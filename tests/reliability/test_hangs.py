"""Models that hang, spin, lose a sender or call themselves."""

import pytest

from tests.support.clients import Stream, floats, infer, infer_later
from tests.support.gates import ONE, failure
from tests.support.models import DECOUPLED, X_TO_Y, parameter
from tests.support.web import Web, tensor

pytestmark = pytest.mark.slow

TIMEOUT = parameter("inferlane.execute_timeout_secs", "1")
STUCK_TIMEOUT = parameter("inferlane.stuck_timeout_secs", "0.5")
FLAGS = ["--exit-timeout-secs=2"]

# X says what to do: 1 answers, 2 sleeps, 3 spins in native code that keeps the interpreter.
STUCK = """
import re

def the_stuck_function(how):
    print(f"began {how}")  # in one write, since a pause between two splits the line
    if how == 2:
        time.sleep(3600)
    if how == 3:
        re.match("(a+)+b", "a" * 64)

class TritonPythonModel:
    def execute(self, requests):
        the_stuck_function(get(requests[0], "X")[0])
        return [reply(Y=get(requests[0], "X"))]

    def is_ready(self):
        return True
"""
STREAMS = """
class TritonPythonModel:
    async def execute(self, requests):
        sender, (count, pause) = requests[0].get_response_sender(), get(requests[0], "X")
        for n in range(int(count)):
            time.sleep(float(pause))
            sender.send(reply(Y=np.float32([n])))
        sender.send(flags=FINAL)
"""
LOSER = """
import gc
from concurrent.futures import ThreadPoolExecutor

def work(sender):
    raise KeyError("in the thread")

class TritonPythonModel:
    kept = []

    def execute(self, requests):
        sender = requests[0].get_response_sender()
        if get(requests[0], "X")[0] == 1:
            self.kept.append(sender)
            threading.Thread(target=work, args=(sender,)).start()
        elif get(requests[0], "X")[0] == 3:
            self.kept.append(ThreadPoolExecutor().submit(work, sender))
        elif get(requests[0], "X")[0] == 4:  # the cycle is old when it becomes garbage
            cycle = [sender]
            cycle.append(cycle)
            gc.collect()
        else:
            gc.disable()
            cycle = [sender]
            cycle.append(cycle)
"""
THROUGH_A_THREAD = """
from concurrent.futures import ThreadPoolExecutor

class TritonPythonModel:
    def execute(self, requests):
        how, found = get(requests[0], "X")[0], []
        call = pb_utils.InferenceRequest(
            model_name="circular", inputs=requests[0].inputs(), requested_output_names=["Y"]
        )
        if how == 1:
            with ThreadPoolExecutor() as pool:
                found.append(pool.submit(call.exec).result())
        else:
            thread = threading.Thread(target=lambda: found.append(call.exec()))
            thread.start()
            thread.join()
        return [pb_utils.InferenceResponse(error=found[0].error())]
"""
# A pool's thread calls the model, while `execute` waits for a future of another task.
IN_THE_BACKGROUND = """
from concurrent.futures import ThreadPoolExecutor

class TritonPythonModel:
    pool = ThreadPoolExecutor(2)

    def execute(self, requests):
        how = get(requests[0], "X")[0]
        if how == 1:
            x = pb_utils.Tensor("X", np.float32([0]))
            call = pb_utils.InferenceRequest("", 0, [x], ["Y"], "background")
            self.pool.submit(lambda: print(f"its error: {call.exec().error()}"))
            self.pool.submit(time.sleep, 0.3).result()
        return [reply(Y=np.float32([how]))]
"""


def build(repository):
    repository.add("stuck", STUCK, X_TO_Y + TIMEOUT)
    repository.add("streams", STREAMS, X_TO_Y + DECOUPLED + TIMEOUT)
    repository.add("loser", LOSER, X_TO_Y + DECOUPLED + STUCK_TIMEOUT)
    repository.add("circular", THROUGH_A_THREAD, X_TO_Y + STUCK_TIMEOUT)
    repository.add("background", IN_THE_BACKGROUND)


@pytest.mark.parametrize("how", [2, 3])
def test_a_stuck_worker_is_replaced_and_its_stack_logged(server, client, how):
    stacks = server.log.count("in the_stuck_function")
    stuck = infer_later(client, "stuck", {"X": floats(how)})
    server.wait_for_log(f"began {how}")
    queued = infer_later(client, "stuck", ONE)
    status, message = failure(stuck.result)
    assert status == "DEADLINE_EXCEEDED"
    assert "inferlane.execute_timeout_secs" in message
    assert queued.result()["Y"] == 1
    server.wait_for_log(r"\[stuck\].*model.py.*in the_stuck_function", stacks + 1)


def test_over_http_it_is_a_504(server):
    reply = Web(server.http_address).infer("stuck", {"inputs": [tensor("X", "FP32", [1], [2])]})
    assert reply.status == 504


def test_the_timeout_counts_from_the_last_response_and_covers_async_models(client):
    with Stream(client) as stream:
        stream.send("streams", {"X": floats(25, 0.1)})
        assert len(stream.collect()) == 25
        stream.send("streams", {"X": floats(1, 3600)})
        assert "execute_timeout_secs" in failure(stream.receive)[1]


def test_health_does_not_wait_for_the_hook_of_a_model_that_spins(serve, repository):
    repository.add("stuck", STUCK)
    repository.add("other")
    server = serve("--exit-timeout-secs=0.5")
    client = server.client()
    infer_later(client, "stuck", {"X": floats(3)})
    server.wait_for_log("began 3")
    assert client.is_server_ready()  # the hook's last answer; waiting for it would give False
    assert infer(client, "other", ONE)["Y"] == 2


def test_a_timeout_that_is_no_number_is_refused(serve, repository):
    repository.add("m", config=X_TO_Y + parameter("inferlane.execute_timeout_secs", "soon"))
    serve(wait=False).wait_for_log("must be a number of seconds, got 'soon'")


@pytest.mark.parametrize(
    ("how", "phrase"),
    [(1, "KeyError: 'in the thread'"), (2, "dropped"), (3, "KeyError"), (4, "dropped")],
)
def test_a_sender_that_is_lost_but_not_freed_fails_its_request(client, how, phrase):
    with Stream(client) as stream:
        stream.send("loser", {"X": floats(how)})
        assert phrase in failure(stream.receive)[1]


@pytest.mark.parametrize("how", [1, 2])
def test_a_cycle_through_a_thread_that_execute_waits_for_is_refused(client, how):
    assert "would deadlock" in failure(infer, client, "circular", {"X": floats(how)})[1]


def test_a_threads_call_to_its_own_model_runs_once_execute_has_returned(server, client):
    assert infer(client, "background", ONE)["Y"] == 1
    assert server.wait_for_log("its error: (.*)")[1] == "None"
