"""A request fails if its model has lost the sender, and never while the model may still answer."""

import contextlib

import pytest

from tests.support.clients import Stream, to_arrays
from tests.support.gates import ONE, failure
from tests.support.models import DECOUPLED, X_TO_Y, parameter

# The request's id names the method that handles it. A retry waits for the file `go`.
MODEL = """
import asyncio, gc, queue
from concurrent.futures import ThreadPoolExecutor

def fail(sender):
    raise ConnectionError("busy")

async def fail_async(sender):
    fail(sender)

def answer(sender):
    sender.send(reply(Y=np.float32([42])), FINAL)

def answer_later(sender):
    wait_for_file("go")
    answer(sender)

def start(target, *arguments):
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread

async def until_go():
    while not (HERE / "go").exists():
        await asyncio.sleep(0.005)

def drain():
    wait_for_file("go")
    while True:
        answer(QUEUE.get())

QUEUE = queue.Queue()

class TritonPythonModel:
    def initialize(self, args):
        self.pool, self.kept, self.parked = ThreadPoolExecutor(8), [], []
        self.full_collections = 0
        if args["model_name"] == "threads":
            start(drain)
        if args["model_name"] == "never":
            self.large_heap = [[] for _ in range(400_000)]
        gc.disable()
        gc.callbacks.append(self.count)

    def count(self, phase, info):
        self.full_collections += info["generation"] == 2

    def execute(self, requests):
        return getattr(self, requests[0].request_id())(requests[0].get_response_sender())

    def submit(self, sender):
        self.kept.append(self.pool.submit(fail, sender))
        return self.kept[-1]

    def supervised_thread(self, sender):
        start(lambda: start(fail, sender).join() or answer_later(sender))

    def blind_callback(self, sender):
        self.submit(sender).add_done_callback(lambda _: self.pool.submit(answer_later, sender))

    def requeued(self, sender):
        def work(sender):
            QUEUE.put(sender)
            fail(sender)

        start(work, sender)

    async def waiting_task(self, sender):
        task = asyncio.create_task(fail_async(sender))
        await asyncio.wait([task])
        await until_go()
        answer(sender)

    # No thread or task has a parked sender. A later request answers it.
    def read_exception(self, sender):
        self.submit(sender).exception()
        self.parked.append(sender)

    def caught_result(self, sender):
        try:
            self.submit(sender).result()
        except ConnectionError:
            self.parked.append(sender)

    def reading_callback(self, sender):
        future = self.submit(sender)
        future.add_done_callback(lambda _: future.exception() and self.parked.append(sender))

    async def awaited_task(self, sender):
        self.kept.append(task := asyncio.create_task(fail_async(sender)))
        try:
            await task
        except ConnectionError:
            self.parked.append(sender)

    def used_again(self, sender):
        start(fail, sender).join()
        sender.is_cancelled()
        self.parked.append(sender)

    def silent(self, sender):
        self.parked.append(sender)

    def lost_thread(self, sender):
        start(fail, sender).join()
        self.parked.append(sender)

    def release(self, sender):
        for each in [*self.parked, sender]:
            answer(each)

    def lost_future(self, sender):
        self.submit(sender)

    async def lost_task(self, sender):
        self.kept.append(asyncio.create_task(fail_async(sender)))

    def cycle(self, sender):
        cycle = [sender]
        cycle.append(cycle)

    def report(self, sender):
        sender.send(reply(Y=np.float32([self.full_collections])), FINAL)
"""
WORKING = ["supervised_thread", "blind_callback", "requeued", "waiting_task"]
PARKED = ["read_exception", "caught_result", "reading_callback", "awaited_task"]
PARKED += ["used_again", "silent"]
HEALTHY = [*(("threads", how) for how in WORKING), *(("parking", how) for how in PARKED)]
HEALTHY += [("never", "lost_thread")]


def build(repository):
    for name, seconds in {"threads": 0.1, "parking": 0.1, "loser": 0.1, "never": 0}.items():
        timeout = parameter("inferlane.stuck_timeout_secs", seconds)
        repository.add(name, MODEL, X_TO_Y + DECOUPLED + timeout)


def ask(server, model, how):
    with Stream(server.client()) as stream:
        stream.send(model, ONE, request_id=how)
        return to_arrays(stream.receive())["Y"]


@pytest.fixture(scope="module")
def waiting(server):
    """A stream for each healthy request, once it has been silent for several timeouts."""
    with contextlib.ExitStack() as stack:
        streams = {case: stack.enter_context(Stream(server.client())) for case in HEALTHY}
        for (model, how), stream in streams.items():
            stream.send(model, ONE, request_id=how)
        for _ in range(2):  # each takes a timeout to fail
            failure(ask, server, "loser", "lost_task")
        server.repository.touch("threads", "go")
        for model in ("parking", "never"):
            ask(server, model, "release")
        yield streams


@pytest.mark.parametrize("case", HEALTHY, ids="-".join)
def test_a_request_that_the_model_may_still_answer_is_not_failed(waiting, case):
    assert waiting[case].collect() == [{"Y": 42}]


@pytest.mark.parametrize("how", ["lost_thread", "lost_future", "lost_task"])
def test_an_exception_that_nobody_retrieves_fails_the_request_after_the_timeout(server, how):
    message = failure(ask, server, "loser", how)[1]
    assert "ConnectionError: busy" in message
    assert "inferlane.stuck_timeout_secs" in message


def test_a_sender_in_a_garbage_cycle_is_found_without_scanning_a_large_heap(server):
    assert "dropped a request" in failure(ask, server, "never", "cycle")[1]
    assert ask(server, "never", "report") == 0
