"""Embedders, rerankers and classifiers agree with their libraries."""

import json
import shutil

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support import text_models as tiny
from tests.support import wire
from tests.support.clients import infer, infer_later, to_inputs
from tests.support.metrics import metric
from tests.support.models import inp, out, step
from tests.support.web import Web
from tests.worker.runtimes.transformers.calling import TEXTS, add, column

# RoBERTa's kin and MPNet number their positions from after the pad token's.
SPARE = {"max_position_embeddings": tiny.CONTEXT + 2}
PACKED = {
    "bert": {},
    "camembert": {**SPARE, "type_vocab_size": 2},
    "distilbert": {},
    "electra": {},
    "roberta": SPARE,
    "xlm-roberta": SPARE,
}
PADDED = {"mpnet": SPARE, "qwen3": {"num_key_value_heads": 2, "head_dim": 8}}
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
PROMPTS = {"query": "Question: ", "passage": "Passage: "}
RERANKERS = {"bert": {}, "xlm-roberta": SPARE}
CLASSIFIERS = {
    "distilbert": {},
    "roberta": {**SPARE, "problem_type": "multi_label_classification"},
    "electra": {"problem_type": "regression"},
    "gpt2": {"pad_token_id": None},
    # It fails on a batch whose rows differ in their number of end tokens, as those of TEXTS do.
    "bart": {"decoder_layers": 1, "decoder_attention_heads": 4, "decoder_ffn_dim": 32},
}


def edit_json(file, change):
    file.write_text(json.dumps(change(json.loads(file.read_text()))))


def build(repository):
    import torch
    from sentence_transformers import CrossEncoder, SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    for family, settings in (PACKED | PADDED).items():
        tiny.write_embedder(add(repository, family), family, **settings)
    t5 = {"d_kv": 8, "d_ff": 64}
    tiny.write_model(
        add(repository, "t5"), "AutoModelForTextEncoding", "t5", tiny.byte_tokenizer(), **t5
    )
    bert = str(repository.path / "bert" / "1")
    stages = [
        modules.Transformer(bert, max_seq_length=40),
        modules.Pooling(tiny.HIDDEN, MODES, include_prompt=False),
        modules.Dense(len(MODES) * tiny.HIDDEN, 16, use_residual=True),
        modules.Dense(16, 8, bias=False, activation_function=torch.nn.Identity()),
        modules.Normalize(),
    ]
    staged = add(repository, "staged", max_batch_tokens=64)
    SentenceTransformer(modules=stages, prompts=PROMPTS, default_prompt_name="query").save(
        str(staged), create_model_card=False
    )
    old = shutil.copytree(staged, add(repository, "old"), dirs_exist_ok=True)
    flags = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens")
    flags += ("weightedmean_tokens", "lasttoken")
    pooling = {f"pooling_mode_{flag}": True for flag in reversed(flags)}
    edit_json(old / "1_Pooling/config.json", lambda _: {"word_embedding_dimension": 32, **pooling})
    saved = {"max_seq_length": 24, "do_lower_case": True}
    edit_json(old / "sentence_bert_config.json", lambda _: saved)
    cut = shutil.copytree(staged, add(repository, "cut"), dirs_exist_ok=True)
    edit_json(cut / "config_sentence_transformers.json", lambda saved: saved | {"truncate_dim": 5})
    marked = shutil.copytree(old, add(repository, "marked"), dirs_exist_ok=True)
    for file in marked.rglob("*.json"):
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")

    for family, settings in RERANKERS.items():
        tiny.write_reranker(add(repository, f"rerank-{family}"), family, **settings)
    CrossEncoder(str(repository.path / "rerank-bert/1"), activation_fn=torch.nn.Tanh()).save(
        str(add(repository, "rerank-saved"))
    )
    for family, settings in CLASSIFIERS.items():
        tiny.write_classifier(add(repository, f"classify-{family}"), family, **settings)
    tensors = inp("WORDS", "BYTES", [1]) + out("VECTOR")
    embed = step("bert", {"TEXT": "WORDS"}, {"EMBEDDING": "VECTOR"})
    repository.add_ensemble("pipeline", "max_batch_size: 8\n" + tensors, embed)


def folder_of(server, model):
    return str(server.repository.path / model / "1")


def encode(server, model, texts, **options):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(folder_of(server, model)).encode(texts, batch_size=1, **options)


def embed(client, model, texts, **options):
    return infer(client, model, {"TEXT": column(texts)}, **options)["EMBEDDING"]


@pytest.mark.parametrize("model", [*PACKED, *PADDED, "t5", "staged", "old", "cut"])
def test_embeddings_agree_with_sentence_transformers(server, client, model):
    expected = encode(server, model, TEXTS)
    np.testing.assert_allclose(embed(client, model, TEXTS), expected, atol=2e-4)
    futures = [infer_later(client, model, {"TEXT": column([text])}) for text in TEXTS]
    singly = np.concatenate([future.result()["EMBEDDING"] for future in futures])
    np.testing.assert_allclose(singly, expected, atol=2e-4)


def test_every_packed_family_is_tested():
    from inferlane.worker.runtimes.transformers.encoding.packing import PACKABLE

    assert set(PACKABLE) == set(PACKED)


@pytest.mark.parametrize("given", [{"prompt_name": "passage"}, {"prompt": "Own: "}, {"prompt": ""}])
def test_a_request_chooses_its_prompt(server, client, given):
    got = embed(client, "staged", TEXTS, parameters=given)
    np.testing.assert_allclose(got, encode(server, "staged", TEXTS, **given), atol=2e-4)
    assert not np.allclose(got, embed(client, "staged", TEXTS), atol=1e-2)


def test_files_with_byte_order_marks_give_the_same_vectors(client):
    marked, clean = embed(client, "marked", TEXTS), embed(client, "old", TEXTS)
    np.testing.assert_allclose(marked, clean, rtol=0, atol=5e-6)  # float32's last bits may differ


def test_a_text_of_many_megabytes_is_cut_like_a_long_one(client):
    huge, long = embed(client, "bert", ["many words " * 3_000_000, "many words " * 20])
    np.testing.assert_allclose(huge, long, atol=1e-5)


@pytest.mark.parametrize("model", ["rerank-bert", "rerank-xlm-roberta", "rerank-saved"])
def test_scores_agree_with_the_cross_encoder(server, client, model):
    from sentence_transformers import CrossEncoder

    pairs = [(query, document) for query in ("Who sleeps?", "", "long " * 40) for document in TEXTS]
    inputs = dict(zip(("QUERY", "DOCUMENT"), map(column, zip(*pairs, strict=True)), strict=True))
    expected = CrossEncoder(folder_of(server, model)).predict(pairs, batch_size=1)
    np.testing.assert_allclose(infer(client, model, inputs)["SCORE"][:, 0], expected, atol=2e-4)


@pytest.mark.parametrize("has_pairs", [False, True])
@pytest.mark.parametrize("family", CLASSIFIERS)
def test_classes_agree_with_the_pipeline(server, client, family, has_pairs):
    from transformers import pipeline

    inputs, given = {"TEXT": column(TEXTS)}, TEXTS
    if has_pairs:
        inputs["TEXT_PAIR"] = column(["The other side."] * len(TEXTS))
        given = [{"text": text, "text_pair": "The other side."} for text in TEXTS]
    classify = pipeline("text-classification", folder_of(server, f"classify-{family}"))
    ranked = classify(given, top_k=None, truncation=True)
    got = infer(client, f"classify-{family}", inputs)
    assert got["LABEL"][:, 0].tolist() == [row[0]["label"].encode() for row in ranked]
    np.testing.assert_allclose(got["SCORE"][:, 0], [row[0]["score"] for row in ranked], atol=2e-4)
    by_label = [{each["label"]: each["score"] for each in row} for row in ranked]
    expected = [[row[label] for label in ("no", "maybe", "yes")] for row in by_label]
    np.testing.assert_allclose(got["SCORES"], expected, atol=2e-4)


def test_a_bad_request_fails_alone(client):
    good, bad = {"TEXT": column(["fine"])}, {"TEXT": np.array([[b"\xff"]], object)}
    futures = [infer_later(client, "bert", inputs) for inputs in (good, bad, good)]
    unknown = infer_later(client, "staged", good, parameters={"prompt_name": "pasage"})
    assert "input 'TEXT' must hold UTF-8 text" in str(futures[1].exception())
    assert "query, document, passage" in str(unknown.exception())
    assert unknown.exception().status() == "StatusCode.INVALID_ARGUMENT"
    assert futures[0].result()["EMBEDDING"].shape == futures[2].result()["EMBEDDING"].shape
    with pytest.raises(InferenceServerException, match="batch-size must be <= 256"):
        embed(client, "bert", ["a"] * 257)


@pytest.mark.parametrize("prompt", ["\ud800", "x" * 40_000], ids=["surrogate", "long"])
def test_a_prompt_that_cannot_be_used_is_refused(server, prompt):
    text = {"name": "TEXT", "datatype": "BYTES", "shape": [1, 1], "data": ["a"]}
    body = {"inputs": [text], "parameters": {"prompt": prompt}}
    reply = Web(server.http_address).post("/v2/models/bert/infer", body)
    assert reply.status == 400
    assert "'prompt' must be valid Unicode of up to 32768 characters" in reply.json()["error"]


def test_it_is_a_step_of_an_ensemble(client):
    got = infer(client, "pipeline", {"WORDS": column(TEXTS)})["VECTOR"]
    np.testing.assert_array_equal(got, embed(client, "bert", TEXTS))


def test_its_metadata_has_the_size_of_its_vectors(client):
    metadata = client.get_model_metadata("staged")
    tensors = [(t.name, t.datatype, list(t.shape)) for t in (*metadata.inputs, *metadata.outputs)]
    assert tensors == [("TEXT", "BYTES", [-1, 1]), ("EMBEDDING", "FP32", [-1, 8])]


@pytest.mark.parametrize(("model", "padding"), [("bert", 0), ("mpnet", 3)])
def test_tokens_and_padding_are_counted(server, client, model, padding):
    def counts():
        names = ("inferlane_prompt_tokens_total", "inferlane_padding_tokens_total")
        return np.array([metric(server, name, model=model) for name in names])

    before = counts()
    # With the two special tokens they have 3, 6 and 102, and the last is too long to join.
    result = client.infer(model, to_inputs({"TEXT": column(["a", "x" * 100, "abcd"])}))
    assert wire.parameters(result.get_response())["prompt_tokens"] == 111
    read, padded = counts()
    assert (counts() - before).tolist() == [111, padding]
    share = metric(server, "inferlane_padding_ratio", model=model)
    assert share == pytest.approx(padded / (read + padded))
