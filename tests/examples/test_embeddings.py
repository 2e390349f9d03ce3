"""The MiniLM example agrees with onnxruntime called directly."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.clients import infer_later
from tests.support.server import Server

pytestmark = [pytest.mark.external, pytest.mark.timeout(600)]

EXAMPLE = Path(__file__).parents[2] / "examples" / "embeddings"
TEXTS = ["A cat sleeps.", "The kitten naps.", "Interest rates rose.", "", "naïve words " * 30]


def embed_directly(repository):
    """One text at a time and with no padding, unlike the server."""
    import onnxruntime
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(repository / "tokenize" / "1" / "tokenizer.json"))
    tokenizer.no_padding()
    session = onnxruntime.InferenceSession(repository / "minilm" / "1" / "model.onnx")
    for text in TEXTS:
        ids = np.array([tokenizer.encode(text).ids])
        feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        mean = session.run(None, feed)[0][0].mean(axis=0)
        yield mean / np.linalg.norm(mean)


def test_embeddings_agree_with_onnxruntime(tmp_path):
    repository = shutil.copytree(EXAMPLE, tmp_path / "models")
    subprocess.run([sys.executable, repository / "download.py"], check=True)
    expected = np.stack(list(embed_directly(repository)))
    assert expected[0] @ expected[1] > 0.5 > expected[0] @ expected[2]
    requests = [[0], [1, 2], [3], [4], [0, 4, 2]] * 4
    with Server(repository) as server:
        client, texts = server.ready().client(), np.array(TEXTS, object)[:, None]
        futures = [infer_later(client, "embed", {"TEXT": texts[rows]}) for rows in requests]
        for rows, future in zip(requests, futures, strict=True):
            np.testing.assert_allclose(future.result(60)["EMBEDDING"], expected[rows], atol=1e-5)
