"""A worker that dies again and again."""

import itertools
import re
from datetime import datetime

import pytest

from tests.support.clients import floats, infer
from tests.support.models import DECOUPLED, X_TO_Y, step
from tests.support.web import Web

pytestmark = pytest.mark.slow

CRASHER = """
class TritonPythonModel:
    def initialize(self, args):
        if (HERE / "crash").exists():
            os.abort()

    def execute(self, requests):
        for request in requests:
            if get(request, "X")[0] < 0:
                os._exit(7)
        return [reply(Y=get(request, "X")) for request in requests]
"""
DIES_MIDWAY = """
class TritonPythonModel:
    def execute(self, requests):
        for number in range(3):
            requests[0].get_response_sender().send(reply(Y=get(requests[0], "X") + number))
        os._exit(7)
"""


def test_restarts_back_off_while_it_is_not_ready_and_then_it_serves_again(serve, repository):
    folder = repository.add("crasher", CRASHER)
    repository.add("sound")
    repository.add_ensemble("outer", X_TO_Y, step("crasher", {"X": "X"}, {"Y": "Y"}))
    server = serve()
    web = Web(server.http_address)
    (folder / "crash").touch()
    assert "exited with status 7" in web.post("/v2/models/outer/generate", {"X": -1}).refusal()[1]

    server.wait_for_log("cannot restart", 5)
    for path in ("health/ready", "models/crasher/ready", "models/outer/ready"):
        assert web.get(f"/v2/{path}").status != 200
    status, message = web.post("/v2/models/outer/generate", {"X": 1}).refusal()
    assert (status, "SIGABRT" in message) == (503, True)
    assert infer(server.client(), "sound", {"X": floats(1)})["Y"] == [2]
    stamps = re.findall(r"^(\S+ \S+) .*cannot restart", server.log, re.MULTILINE)[:5]
    times = itertools.pairwise(map(datetime.fromisoformat, stamps))
    gaps = [(later - earlier).total_seconds() for earlier, later in times]
    assert all(gap >= least for gap, least in zip(gaps, [0.1, 0.2, 0.4, 0.8], strict=True)), gaps

    (folder / "crash").unlink()
    server.wait_for_log("restarted 'crasher_0'")
    assert web.get("/v2/health/ready").status == 200
    assert web.post("/v2/models/outer/generate", {"X": 1}).json()["Y"] == 1


def test_an_event_stream_gets_what_was_sent_and_then_the_cause(serve, repository):
    repository.add("streamer", DIES_MIDWAY, X_TO_Y + DECOUPLED)
    repository.add("later")
    steps = step("streamer", {"X": "X"}, {"Y": "T"}), step("later", {"X": "T"}, {"Y": "Y"})
    repository.add_ensemble("outer", X_TO_Y, *steps)
    web = Web(serve().http_address)
    for model, expected in (("streamer", [0, 1, 2]), ("outer", [1, 2, 3])):
        *events, last = web.post(f"/v2/models/{model}/generate_stream", {"X": 0}).events()
        assert [event["Y"] for event in events] == expected
        assert "exited with status 7" in last["error"]
