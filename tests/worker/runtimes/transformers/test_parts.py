"""The decisions of the transformers runtime that need no model."""

import collections
import functools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inferlane.core.errors import InferenceError
from inferlane.worker.runtimes.transformers.generation.detokenizer import Detokenizer, StopFinder
from inferlane.worker.runtimes.transformers.generation.parameters import SamplingParameters
from inferlane.worker.runtimes.transformers.generation.scheduler import Scheduler
from inferlane.worker.runtimes.transformers.lengths import group_by_length
from inferlane.worker.runtimes.transformers.texts import shorten


@given(st.lists(st.integers(1, 300)), st.integers(0, 600), st.integers(0, 64))
def test_groups_keep_to_the_budget_and_have_little_padding(lengths, budget, cost):
    groups = group_by_length(lengths, budget, cost)
    assert sorted(index for group in groups for index in group) == list(range(len(lengths)))
    for group in groups:
        sizes = [lengths[index] for index in group]
        assert sizes[0] == max(sizes)
        assert len(sizes) == 1 or sizes[0] * len(sizes) <= budget
        assert sizes[0] * len(sizes) - sum(sizes) <= cost


def test_a_huge_text_with_hardly_any_tokens_is_refused_without_being_read():
    lengths = []

    def by_words(text):
        lengths.append(len(text))
        return {"input_ids": text.split()}

    sparse = " " * 200_000 + "word"
    assert shorten(by_words, sparse, 256) == sparse
    with pytest.raises(InferenceError, match=r"has 10000000 characters, .* at most 2097152"):
        shorten(by_words, "x" * 10_000_000, 256)
    assert max(lengths) == 2_097_152


class Request:
    """Its tokens are unlike any other's, so that a slot's owner can be told from its content."""

    def __init__(self, number, prompt_length, max_length):
        self.tokens = [number * 10_000 + position for position in range(prompt_length)]
        self.max_length = max_length


@settings(max_examples=15)
@given(st.integers(0, 1 << 32))
def test_every_request_ends_and_reads_only_its_own_slots(seed):
    draw, capacity, max_running, budget = random.Random(seed), 900, 4, 50
    scheduler, cache = Scheduler(capacity, max_running, budget), {}
    unsent = [Request(n, draw.randint(1, 150), draw.randint(151, 700)) for n in range(7)]
    while unsent or list(scheduler):
        if unsent and draw.random() < 0.05:
            scheduler.add(unsent.pop())
        if list(scheduler) and draw.random() < 0.001:
            scheduler.remove(draw.choice(list(scheduler)))
        chunks = scheduler.next_step()
        assert bool(chunks) == bool(list(scheduler))
        assert len(chunks) <= max_running
        assert sum(len(c.tokens) for c in chunks.values() if len(c.tokens) > 1) <= budget
        for chunk in chunks.values():
            cache.update(zip(chunk.slots[-len(chunk.tokens) :].tolist(), chunk.tokens, strict=True))
        for request, chunk in chunks.items():
            read = [cache[slot] for slot in chunk.slots.tolist()]
            assert read == request.tokens[: len(read)]
            if chunk.is_last:
                request.tokens.append(request.tokens[-1] + 1)
                if len(request.tokens) == request.max_length:
                    scheduler.remove(request)
    assert scheduler.used == 0
    assert max(cache) < capacity


@functools.cache
def tokenizers():
    """One whose tokens are bytes, and one in Llama's manner, with spaces and a byte fallback."""
    from tokenizers import Tokenizer, decoders, models, normalizers

    from tests.support.text_models import byte_tokenizer

    pieces = ["▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    llama = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    llama.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    llama.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return byte_tokenizer(is_encoder=False).backend_tokenizer, llama


WORDS = st.text("ab é猫😴\n", max_size=12)


@given(st.integers(0, 1), WORDS, WORDS)
def test_pieces_are_whole_characters_and_add_up(which, prompt, answer):
    tokenizer = tokenizers()[which]
    detokenizer = Detokenizer(tokenizer.decode, tokenizer.encode("b" + prompt).ids)
    pieces = [detokenizer.add(token) for token in tokenizer.encode(answer).ids]
    assert "".join(pieces) == answer
    assert detokenizer.rest() == ""


@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=4)))
def test_no_part_of_a_stop_string_is_ever_sent(pieces, stops):
    finder, sent, seen = StopFinder(stops, includes_stop=False), "", ""
    for piece in pieces:
        seen += piece
        sent += finder.add(piece, may_stop=True)
        if starts := [seen.index(stop) for stop in stops if stop in seen]:
            assert (finder.has_stopped, sent) == (True, seen[: min(starts)])
            return
        assert (finder.has_stopped, sent + finder.held) == (False, seen)
        assert not finder.held or any(stop.startswith(finder.held) for stop in stops)


def choices(logits, count, **sampling):
    import torch

    from inferlane.worker.runtimes.transformers.generation.sampler import Sampler

    sampler = Sampler(SamplingParameters(seed=0, **sampling), [], [])
    return [sampler.choose(torch.tensor(logits)) for _ in range(count)]


@pytest.mark.parametrize(
    "sampling",
    [{}, {"top_k": 3}, {"top_p": 0.8}, {"top_p": 0}, {"min_p": 0.3}, {"top_k": 4, "top_p": 0.9}],
    ids=str,
)
def test_draws_follow_the_distribution_that_transformers_gives(sampling):
    import torch
    import transformers as t

    logits, count = [0.0, 2.0, -3.0, 1.0, 1.5, -1.0], 1500
    kinds = {"top_k": t.TopKLogitsWarper, "top_p": t.TopPLogitsWarper, "min_p": t.MinPLogitsWarper}
    scores = torch.tensor([logits]) / 1.5
    for name, value in sampling.items():
        scores = kinds[name](value)(None, scores)
    expected = scores.softmax(-1)[0].tolist()
    drawn = collections.Counter(choices(logits, count, temperature=1.5, **sampling))
    assert set(drawn) == {token for token, share in enumerate(expected) if share}
    assert [drawn[token] / count for token in range(6)] == pytest.approx(expected, abs=0.04)


def test_only_a_weight_that_loses_nothing_is_halved():
    import torch

    from inferlane.worker.runtimes.transformers.weights import HalvedLinear, halve_weights

    torch.manual_seed(0)
    layers = torch.nn.ModuleDict({f"{name}_proj": torch.nn.Linear(64, 48) for name in "qkv"})
    layers.requires_grad_(False)
    layers.q_proj.bfloat16().float()
    layers.k_proj.bfloat16().float().weight[0, 0] = 2.0**20  # past the range of float16
    rows = torch.randn(1, 3, 64)
    expected = layers.q_proj(rows)
    halve_weights(layers)
    has_fbgemm = "fbgemm" in torch.backends.quantized.supported_engines
    assert [type(layer) is HalvedLinear for layer in layers.values()] == [has_fbgemm, False, False]
    torch.testing.assert_close(layers.q_proj(rows), expected)


def test_penalties_count_the_tokens_so_far():
    logits = [3.0, 2.2, 0.5]
    assert choices(logits, 4, temperature=0, presence_penalty=1.0) == [0, 1, 0, 0]
    assert choices(logits, 6, temperature=0, frequency_penalty=1.0) == [0, 1, 0, 1, 0, 2]
