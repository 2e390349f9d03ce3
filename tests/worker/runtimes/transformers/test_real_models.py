"""Two published models of each task, from different families, agree with their libraries."""

import json

import numpy as np
import pytest

from tests.support.clients import infer
from tests.support.models import Repository
from tests.support.server import Server
from tests.worker.runtimes.transformers.calling import (
    TEXTS,
    Library,
    add,
    column,
    generate,
    generate_all,
)

pytestmark = [pytest.mark.external, pytest.mark.timeout(600)]

MODELS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "mpnet": "sentence-transformers/all-mpnet-base-v2",
    "marco": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "sst": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "smollm": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "distilbert/distilgpt2",
}
PROMPTS = [
    "The capital of France is",
    "",
    "猫が眠っている。",
    "Привет, как",
    "One more line. " * 100,
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    from huggingface_hub import snapshot_download

    repository = Repository(tmp_path_factory.mktemp("models"))
    for model, name in MODELS.items():
        patterns = ["*.json", "*.txt", "model.safetensors"]
        add(repository, model).rmdir()
        (repository.path / model / "1").symlink_to(snapshot_download(name, allow_patterns=patterns))
    with Server(repository.path) as server:
        yield server.ready()


@pytest.mark.parametrize("model", ["minilm", "mpnet"])
def test_embeddings(client, model):
    from sentence_transformers import SentenceTransformer

    got = infer(client, model, {"TEXT": column(TEXTS)})["EMBEDDING"]
    expected = SentenceTransformer(MODELS[model]).encode(TEXTS, batch_size=1)
    np.testing.assert_allclose(got, expected, atol=1e-5)


def test_reranking(client):
    from sentence_transformers import CrossEncoder

    inputs = {"QUERY": column(["Who is asleep?"] * len(TEXTS)), "DOCUMENT": column(TEXTS)}
    pairs = [("Who is asleep?", text) for text in TEXTS]
    expected = CrossEncoder(MODELS["marco"]).predict(pairs, batch_size=1)
    np.testing.assert_allclose(infer(client, "marco", inputs)["SCORE"][:, 0], expected, atol=1e-4)


def test_classification(client):
    from transformers import pipeline

    got = infer(client, "sst", {"TEXT": column(TEXTS)})
    expected = pipeline("text-classification", MODELS["sst"])(TEXTS, truncation=True)
    assert got["LABEL"][:, 0].tolist() == [each["label"].encode() for each in expected]
    np.testing.assert_allclose(got["SCORE"][:, 0], [each["score"] for each in expected], atol=1e-5)


@pytest.mark.parametrize("model", ["smollm", "gpt2"])
def test_generation(server, model):
    library = Library(MODELS[model])
    requests = [(prompt, {"temperature": 0, "max_tokens": 12}) for prompt in PROMPTS]
    answers = generate_all(server, model, requests, stream=True)
    assert [answer.text for answer in answers] == [library.text(prompt, 12) for prompt in PROMPTS]
    assert not any("\ufffd" in piece for answer in answers for piece in answer.pieces[:-1])


def test_chat(server):
    library, messages = Library(MODELS["smollm"]), [{"role": "user", "content": "Say hello."}]
    prompt = library.tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    sampling = {"temperature": 0, "max_tokens": 24}
    answer = generate(server, "smollm", json.dumps(messages), sampling, apply_chat_template=True)
    assert answer.text == library.text(prompt, 24)
