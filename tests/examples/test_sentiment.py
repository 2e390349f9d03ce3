import json
import re

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.clients import infer, infer_later
from tests.support.examples import EXAMPLES, run_client
from tests.support.server import PATIENCE, Server, eventually

pytestmark = [pytest.mark.external, pytest.mark.timeout(600)]

CHECKPOINT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXTS = [
    "Superb.",
    "I left after ten minutes.",
    "It is a film.",
    "",
    "Café scenes, naïve charm, and 寿司 🍣: what's not to like?",
    "The first hour drags, the second is worse, and the ending explains what nobody had asked.",
    "Not bad, not good either.",
]


@pytest.fixture(scope="module")
def classify():
    from transformers import pipeline

    direct = pipeline("sentiment-analysis", CHECKPOINT, device="cpu")
    return lambda text: direct(text, truncation=True)[0]


@pytest.fixture(scope="module")
def server(classify):  # which has downloaded the weights by now
    with Server(EXAMPLES / "sentiment", "--log-verbose=1") as server:
        yield server.ready()


def rows(*texts):
    return {"TEXT": np.array([[text.encode()] for text in texts], object)}


def assert_agrees(outputs, texts, classify):
    expected = [classify(text) for text in texts]
    assert outputs["LABEL"].tolist() == [[answer["label"].encode()] for answer in expected]
    scores = [[answer["score"]] for answer in expected]
    np.testing.assert_allclose(outputs["SCORE"], scores, atol=1e-4)


def test_a_request_of_several_texts_agrees_with_transformers(client, classify):
    outputs = infer(client, "sentiment", rows(*TEXTS))
    assert_agrees(outputs, TEXTS, classify)
    assert set(outputs["LABEL"].flat) == {b"NEGATIVE", b"POSITIVE"}


def test_requests_of_different_lengths_share_a_pass_and_keep_their_answers(
    server, client, classify
):
    start = len(server.log)
    groups = [*([text] for text in TEXTS), TEXTS[1:4]] * 2
    futures = [infer_later(client, "sentiment", rows(*texts)) for texts in groups]
    for texts, future in zip(groups, futures, strict=True):
        assert_agrees(future.result(PATIENCE), texts, classify)

    def passes():
        return list(map(json.loads, re.findall(r"token counts (.*)", server.log[start:])))

    eventually(lambda: sum(map(len, passes())) >= len(groups), "every request to be in the log")
    assert any(len(set(token_counts)) > 1 for token_counts in passes())


def test_a_text_longer_than_the_model_reads_is_cut_as_transformers_cuts_it(client, classify):
    text = "Far longer than the model can read at once. " * 80
    assert_agrees(infer(client, "sentiment", rows(text)), [text], classify)


def test_bytes_that_are_not_text_fail_only_their_request(client):
    bad = infer_later(client, "sentiment", {"TEXT": np.array([[b"\xff"]], object)})
    good = infer_later(client, "sentiment", rows("Superb."))
    with pytest.raises(InferenceServerException, match=r"INVALID_ARGUMENT.*TEXT must be UTF-8"):
        bad.result(PATIENCE)
    assert good.result(PATIENCE)["LABEL"].item() == b"POSITIVE"


def test_the_client_prints_a_line_for_each_text(server):
    printed = run_client("sentiment", "--address", server.address, "Superb.", "Dreadful.")
    assert re.fullmatch(r"POSITIVE [\d.]+ Superb\.\nNEGATIVE [\d.]+ Dreadful\.\n", printed)
