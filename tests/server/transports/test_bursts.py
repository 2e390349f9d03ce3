"""Requests and responses that travel together all arrive, with nothing more to push them."""

import numpy as np
import pytest

from tests.support.clients import Stream, floats
from tests.support.gates import receive_arrays
from tests.support.models import DECOUPLED, X_TO_Y

BURST = """
class TritonPythonModel:
    kept = []

    def execute(self, requests):
        sender, (count, size) = requests[0].get_response_sender(), get(requests[0], "X").astype(int)
        self.kept.append(sender)
        for n in range(count):
            sender.send(reply(Y=np.full(size, n, np.float32)))
"""


def build(repository):
    repository.add("burst", BURST, X_TO_Y + DECOUPLED)
    repository.add("plain")


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize(("count", "size"), [(2, 1), (33, 1), (500, 1), (70, 5000), (5, 100_000)])
def test_the_end_of_a_burst_arrives_while_its_stream_stays_open(client, count, size, compression):
    with Stream(client, compression_algorithm=compression) as stream:
        stream.send("burst", {"X": floats(count, size)})
        assert [outputs["Y"][-1] for outputs in receive_arrays(stream, count)] == list(range(count))


def test_the_last_requests_of_a_rush_are_answered(client):
    with Stream(client) as stream:
        for n in range(3001):
            stream.send("plain", {"X": floats(n)})
        got = np.concatenate([outputs["Y"] for outputs in receive_arrays(stream, 3001)])
    assert got.tolist() == list(range(1, 3002))
