"""The flags on the size of gRPC messages and windows."""

import numpy as np

from tests.support.clients import infer
from tests.support.gates import failure

FLAGS = ("--grpc-max-input-size=1000000", "--grpc-bdp-probe")


def build(repository):
    repository.add("m")


def test_a_message_below_the_limit_is_served_with_window_probing(client):
    assert infer(client, "m", {"X": np.zeros(200_000, np.float32)})["Y"].sum() == 200_000


def test_the_limit_holds_for_a_message_once_decompressed(client):
    arrays = {"X": np.zeros(300_000, np.float32)}
    for compression in (None, "gzip"):
        status, _ = failure(infer, client, "m", arrays, compression_algorithm=compression)
        assert status == "RESOURCE_EXHAUSTED"
