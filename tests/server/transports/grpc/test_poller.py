"""A stream's backlog pins gRPC's polling thread, and only that, and only while it lasts."""

import contextlib
import os

import psutil
import pytest

from tests.support.clients import to_inputs
from tests.support.gates import ONE, wait_for_line
from tests.support.models import DECOUPLED, X_TO_Y
from tests.support.server import eventually

BURSTS = """
class TritonPythonModel:
    def execute(self, requests):
        sender = requests[0].get_response_sender()
        while not sender.is_cancelled():
            sender.send(reply(Y=get(requests[0], "X")))
        sender.send(flags=FINAL)
        print("the stream has ended")
"""


def pinned_threads(server):
    """Of the server and all of its children."""
    main, pinned = psutil.Process(server.process.pid), {}
    for process in (main, *main.children()):
        with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
            for thread in process.threads():
                if os.sched_getaffinity(thread.id) != os.sched_getaffinity(0):
                    pinned[thread.id] = process.pid
    return pinned


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="pinning shows only on several cores")
def test_one_thread_is_pinned_during_a_backlog_and_none_after_it(serve, repository):
    repository.add("bursts", BURSTS, X_TO_Y + DECOUPLED)
    server = serve()
    client = server.client()
    client.start_stream(lambda result, error: None)
    client.async_stream_infer("bursts", to_inputs(ONE))
    [(thread, process)] = eventually(lambda: pinned_threads(server), "a pinned thread").items()
    assert thread != process, "the event loop's thread is pinned"
    client.stop_stream(cancel_requests=True)
    wait_for_line(server, "the stream has ended")
    eventually(lambda: not pinned_threads(server), "the thread to be set free")
