"""Text models agree with the library on the same device, in float32 and in bfloat16."""

import string
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from inferlane.worker.devices.registry import Devices
from tests.support import text_models as tiny
from tests.support.clients import infer, infer_later
from tests.support.models import Repository
from tests.support.server import Server
from tests.worker.devices import simulated
from tests.worker.runtimes.transformers.calling import TEXTS, add, column, generate_all

DEVICES = [
    pytest.param("cpu", marks=pytest.mark.slow),
    pytest.param("cuda:0", marks=pytest.mark.gpu),
]
# As a share of a vector's length, or of the spread of the logits. Rounding depends on the batch.
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1}
GENERATORS = {"llama": {}, "mistral": {"sliding_window": 6}}
PROMPTS = ["Once upon a time", "a", "猫が眠っている。😴", "many words " * 9, "<s>tags</s>"]

dtypes = pytest.mark.parametrize("dtype", TOLERANCES)


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module")
def server(device, tmp_path_factory):
    repository = Repository(tmp_path_factory.mktemp("models"))
    placed = f"instance_group {{ kind: {'KIND_CPU' if device == 'cpu' else 'KIND_GPU gpus: 0'} }}\n"
    for dtype in TOLERANCES:
        tiny.write_embedder(add(repository, f"embed-{dtype}", placed, dtype=dtype))
        tiny.write_reranker(add(repository, f"rerank-{dtype}", placed, dtype=dtype))
        for family, settings in GENERATORS.items():
            folder = add(repository, f"{family}-{dtype}", placed, dtype=dtype, max_batch_tokens=16)
            tiny.write_generator(folder, family, **settings)
    with Server(repository.path) as server:
        server.repository = repository
        assert server.ready().log.count(f", on {device}\n") == len(list(repository.path.iterdir()))
        yield server


def library(server, name, auto_class, device, dtype):
    """The model and its tokenizer."""
    import transformers

    folder = server.repository.path / f"{name}-{dtype}" / "1"
    model = getattr(transformers, auto_class).from_pretrained(folder, dtype=dtype)
    return model.to(device).requires_grad_(False), transformers.AutoTokenizer.from_pretrained(
        folder
    )


def encode(tokenizer, device, *texts):
    return tokenizer(*([text] for text in texts), truncation=True, return_tensors="pt").to(device)


@dtypes
def test_embeddings_agree(server, client, device, dtype):
    model, tokenizer = library(server, "embed", "AutoModel", device, dtype)
    states = [model(**encode(tokenizer, device, text)).last_hidden_state[0] for text in TEXTS]
    expected = np.stack([each.float().mean(0).cpu().numpy() for each in states])
    requests = [TEXTS, *([text] for text in TEXTS)]
    futures = [infer_later(client, f"embed-{dtype}", {"TEXT": column(each)}) for each in requests]
    together, *singly = (future.result(60)["EMBEDDING"] for future in futures)
    for got in (together, np.concatenate(singly)):
        errors = np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)
        assert errors.max() < TOLERANCES[dtype]


def test_the_setting_chooses_the_type(client):
    exact, rounded = (infer(client, f"embed-{d}", {"TEXT": column(TEXTS)}) for d in TOLERANCES)
    assert not np.allclose(exact["EMBEDDING"], rounded["EMBEDDING"], atol=1e-3)


@dtypes
def test_scores_agree(server, client, device, dtype):
    auto_class = "AutoModelForSequenceClassification"
    model, tokenizer = library(server, "rerank", auto_class, device, dtype)
    pairs = [(query, document) for query in ("Who sleeps?", "long " * 40) for document in TEXTS]
    logits = [model(**encode(tokenizer, device, *pair)).logits for pair in pairs]
    expected = np.array([each.float().sigmoid().item() for each in logits])
    inputs = dict(zip(("QUERY", "DOCUMENT"), map(column, zip(*pairs, strict=True)), strict=True))
    got = infer(client, f"rerank-{dtype}", inputs)["SCORE"][:, 0]
    np.testing.assert_allclose(got, expected, rtol=0, atol=TOLERANCES[dtype] * np.ptp(expected))


@dtypes
@pytest.mark.parametrize("family", GENERATORS)
def test_each_greedy_token_is_the_librarys_best(server, device, family, dtype):
    """Or ties with it within rounding. Only letters are allowed, so the text shows the tokens."""
    model, tokenizer = library(server, family, "AutoModelForCausalLM", device, dtype)
    letters = tokenizer.convert_tokens_to_ids(list(string.ascii_letters))
    greedy = {"temperature": 0, "logit_bias": dict.fromkeys(letters, 100)}
    # Limits differ, so that requests leave while others run.
    requests = [(prompt, {**greedy, "max_tokens": 24 - 3 * n}) for n, prompt in enumerate(PROMPTS)]
    answers = generate_all(server, f"{family}-{dtype}", requests, stream=True)
    for (prompt, sampling), answer in zip(requests, answers, strict=True):
        assert len(answer.text) == sampling["max_tokens"]
        ids = encode(tokenizer, device, prompt + answer.text).input_ids
        logits = model(ids).logits[0, -len(answer.text) - 1 : -1, letters].float().cpu().numpy()
        chosen = logits[range(len(logits)), [*map(string.ascii_letters.index, answer.text)]]
        assert np.all(logits.max(1) - chosen <= TOLERANCES[dtype] * np.ptp(logits, axis=1))


def test_a_seed_decides_what_is_sampled(server):
    rules = {"top_k": 50, "top_p": 0.95, "repetition_penalty": 1.2, "frequency_penalty": 0.5}
    requests = [("Once", {**rules, "seed": seed}) for seed in (1, 2, 1)]
    first, other, again = (each.text for each in generate_all(server, "llama-float32", requests))
    assert first == again != other


@pytest.mark.slow
def test_a_model_for_a_gpu_loads_with_it_current_and_without_cudnn_attention(tmp_path, monkeypatch):
    """The library cannot run on the simulated device, so this stops where the weights are read."""
    import torch

    from inferlane.worker.runtimes.transformers import runtime
    from inferlane.worker.runtimes.transformers.encoding import encoder
    from inferlane.worker.runtimes.transformers.generation import runner

    def load(folder, auto_class, settings, device):
        raise LookupError(str(device), simulated.current_device(), cudnn_attention[-1])

    monkeypatch.setattr(encoder, "load_pretrained", load)
    monkeypatch.setattr(runner, "load_pretrained", load)
    services = SimpleNamespace(devices=Devices(simulated.Platform()))
    for write in (tiny.write_embedder, tiny.write_generator):
        cudnn_attention = [True]
        monkeypatch.setattr(torch.backends.cuda, "enable_cudnn_sdp", cudnn_attention.append)
        file = write(tmp_path / write.__name__) / "config.json"
        instance = SimpleNamespace(file=file, name="", kind="GPU", device_id=1, user_set_threads=1)
        with ThreadPoolExecutor(1) as lane:
            loading = lane.submit(
                runtime.TransformersRuntime(instance, services).complete, {"parameters": {}}
            )
        assert loading.exception().args == ("cuda:1", 1, False)
