"""A model that cannot be served fails its load with the cause, and remote code needs consent."""

import json

import numpy as np
import pytest

from tests.support import text_models as tiny
from tests.support.clients import infer
from tests.support.models import DECOUPLED, inp, out
from tests.worker.runtimes.transformers.calling import add, column, generate

pytestmark = pytest.mark.slow

FLAGS = ["--exit-on-error=false"]
OWN_CODE = """
from pathlib import Path

from transformers import BertConfig, BertModel

Path({marker!r}).touch()


class OwnConfig(BertConfig):
    model_type = "own"


class OwnModel(BertModel):
    config_class = OwnConfig

    def forward(self, **inputs):
        return (super().forward(**inputs).last_hidden_state * 0 + 7,)
"""
REASONS = {
    "translator": "the architecture T5ForConditionalGeneration is not supported",
    "tagger": "the architecture BertForTokenClassification is not supported",
    "seer": "the architecture ViTModel is not supported",
    "recurrent": "the architecture MambaForCausalLM is not supported: continuous batching cannot",
    "alibi": "the architecture BloomForCausalLM is not supported: continuous batching cannot",
    "sinks": "it has attention sinks",
    "future": "does not know the model_type 'future'",
    "untrusted": "--trust-remote-code",
    "headless": "the weights lack 2 of the tensors of BertForSequenceClassification",
    "mute": "has no tokenizer",
    "weightless": "no weights that transformers reads",
    "pointer": "Git LFS",
    "cut": "transformers cannot load the model",
    "broken": "sentence_bert_config.json is not valid JSON",
    "custom_stage": "the stage own.Stage in modules.json is not supported",
    "activation": "the activation os.getcwd is not a layer of torch.nn",
    "misnamed": "the config has input 'TXT', but the model's inputs are ['TEXT']",
    "mistyped": "output 'EMBEDDING' must be TYPE_FP32 with the dims [32]",
    "streaming": "a model whose task is embed cannot be decoupled",
    "batched": "max_batch_size must be 0",
    "cacheless": "inferlane.kv_cache_bytes is 100, but each token takes 256",
    "bad_task": "inferlane.task must be one of embed, rerank, classify, generate, got 'chat'",
    "bad_dtype": "inferlane.dtype must be one of float32, bfloat16, float16, auto, got 'int4'",
    "bad_budget": "inferlane.kv_cache_bytes must be a whole number above 0, got '2GB'",
}


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def build(repository):
    def embedder(name, config="", **settings):
        return tiny.write_embedder(add(repository, name, config, **settings))

    tokenizer = tiny.byte_tokenizer()
    tiny.write_model(add(repository, "translator"), "AutoModelForSeq2SeqLM", "t5", tokenizer)
    tagger = add(repository, "tagger")
    tiny.write_model(tagger, "AutoModelForTokenClassification", "bert", tokenizer)
    tiny.write_embedder(add(repository, "seer"), "vit")
    tiny.write_generator(add(repository, "recurrent"), "mamba")
    tiny.write_generator(add(repository, "alibi"), "bloom")
    experts = {"head_dim": 8, "num_local_experts": 2, "num_experts_per_tok": 1}
    tiny.write_generator(add(repository, "sinks", dtype="bfloat16"), "gpt_oss", **experts)
    edit_config(embedder("future"), model_type="future")
    for name, settings in {"untrusted": {}, "trusted": {"trust_remote_code": "True"}}.items():
        folder = embedder(name, **settings)
        (folder / "own.py").write_text(OWN_CODE.format(marker=str(repository.path / f".{name}")))
        classes = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}
        edit_config(folder, model_type="own", architectures=["OwnModel"], auto_map=classes)
    embedder("headless", task="classify")
    for file in embedder("mute").glob("tokenizer*"):
        file.unlink()
    (embedder("weightless") / "model.safetensors").unlink()
    pointer = "version https://git-lfs.github.com/spec/v1\n"
    (embedder("pointer") / "model.safetensors").write_text(pointer)
    weights = embedder("cut") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    (embedder("broken") / "sentence_bert_config.json").write_text("[{")
    stages = [("sentence_transformers.models.Transformer", ""), ("own.Stage", "1_Stage")]
    listed = [{"type": kind, "path": path} for kind, path in stages]
    (embedder("custom_stage") / "modules.json").write_text(json.dumps(listed))
    reranker = tiny.write_reranker(add(repository, "activation"))
    edit_config(reranker, sbert_ce_default_activation_function="os.getcwd")
    embedder("misnamed", inp("TXT", "BYTES", [1]))
    embedder("mistyped", out("EMBEDDING", "FP32", [384]))
    embedder("streaming", DECOUPLED)
    tiny.write_generator(add(repository, "batched", "max_batch_size: 8\n"))
    tiny.write_generator(add(repository, "cacheless", kv_cache_bytes=100))
    embedder("bad_task", task="chat")
    embedder("bad_dtype", dtype="int4")
    tiny.write_generator(add(repository, "bad_budget", kv_cache_bytes="2GB"))

    embedder("plain", "max_batch_size: 4\n" + inp("TEXT", "BYTES", [1]) + out("EMBEDDING"))
    embedder("half", dtype="BFloat16")
    edit_config(embedder("saved_as_half"), dtype="bfloat16")
    tiny.write_generator(add(repository, "two", "instance_group { count: 2 }\n", dtype="bfloat16"))
    tiny.write_generator(add(repository, "as_embedder", task="Embed"))


def embed(client, model):
    return infer(client, model, {"TEXT": column(["A cat sleeps."])})["EMBEDDING"]


@pytest.mark.parametrize("model", REASONS)
def test_the_load_fails_with_a_plain_message(server, client, model):
    [entry] = [each for each in client.get_model_repository_index().models if each.name == model]
    assert entry.state == "UNAVAILABLE"
    assert REASONS[model] in entry.reason
    assert "Traceback" not in server.log


def test_a_models_own_code_runs_only_when_it_is_trusted(server, client):
    assert (embed(client, "trusted") == 7).all()
    assert (server.repository.path / ".trusted").exists()
    assert not (server.repository.path / ".untrusted").exists()


def test_a_cpu_computes_in_float32_unless_told_otherwise(client):
    plain, half = embed(client, "plain"), embed(client, "half")
    # Two loads of the same weights can differ in float32's last bits, which is far below half's.
    np.testing.assert_allclose(embed(client, "saved_as_half"), plain, rtol=0, atol=5e-6)
    assert 5e-5 < np.abs(half - plain).max() < 0.1


def test_each_instance_generates(server):
    answers = [generate(server, "two", "Once", {"temperature": 0}).text for _ in range(2)]
    assert answers[0] == answers[1] != ""


def test_the_task_can_be_set(client):
    assert embed(client, "as_embedder").shape == (1, tiny.HIDDEN)
