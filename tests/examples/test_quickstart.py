import numpy as np
import pytest

from tests.support.clients import Stream, infer
from tests.support.examples import EXAMPLES, QUICKSTART_LINES, run_client
from tests.support.server import Server


@pytest.fixture(scope="module")
def server():
    with Server(EXAMPLES / "quickstart") as server:
        yield server.ready()


def text(*strings):
    return {"TEXT": np.array([string.encode() for string in strings], object)}


def test_the_plain_model_counts_letters_and_not_bytes(client):
    outputs = infer(client, "count_letters", text("naïve!", "", "1 2"))
    assert outputs["LETTERS"].tolist() == [5, 0, 0]


@pytest.mark.parametrize(
    ("model", "output", "expected"),
    [("split_words", "WORD", [b"to", b"be,", b"perhaps"]), ("word_lengths", "LETTERS", [2, 2, 7])],
)
def test_there_is_a_response_for_each_word(client, model, output, expected):
    with Stream(client) as stream:
        stream.send(model, text("to be,  perhaps"))
        assert [response[output].item() for response in stream.collect()] == expected
        stream.send(model, text(""))
        assert stream.collect() == []


def test_the_client_calls_every_model(server):
    assert run_client("quickstart", server.address).splitlines() == QUICKSTART_LINES


def test_start_up_warns_of_nothing(server):
    assert "WARNING" not in server.log
