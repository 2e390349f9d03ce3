"""The texts that are sent, and the direct calls that give their right answers."""

import random
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

NEW_TOKENS = 32
# Each is one token, so that no text passes MiniLM's 256 and no server has to truncate.
_WORDS = (
    *("train", "garden", "letter", "cold", "bridge", "teacher", "night", "bread", "island"),
    *("walk", "old", "window", "price", "storm", "friend", "blue", "city", "horse", "find"),
)


class Direct(NamedTuple):
    answers: Callable[[list[str], int], list[Any]]  # to texts, in batches of that size
    tokens: Callable[[list[str]], int]  # that are read when embedding, and written when generating


class Task(NamedTuple):
    name: str
    label: str
    model: str
    callers: int
    requests: int  # in a round, with that many callers
    batch: int  # of the direct calls
    texts: Callable[[int, int], list[str]]
    load_direct: Callable[[str], Direct]
    check: Callable[[Sequence[Any], Sequence[Any]], None]


def _phrases(count: int, seed: int, median: int, longest: int) -> list[str]:
    """The lengths are a log-normal's quantiles, so each round has new words but the same work."""
    draw, logarithm = random.Random(seed), statistics.NormalDist(np.log(median), 1)
    lengths = [np.exp(logarithm.inv_cdf((rank + 0.5) / count)) for rank in range(count)]
    draw.shuffle(lengths)
    return [" ".join(draw.choices(_WORDS, k=min(int(each) + 1, longest))) for each in lengths]


def _passages(count: int, seed: int) -> list[str]:
    return _phrases(count, seed, median=20, longest=250)


def _prompts(count: int, seed: int) -> list[str]:
    topics = _phrases(count, seed, median=8, longest=40)
    return [f"Topics: {each}. Once upon a time" for each in topics]


def _embedder(name: str) -> Direct:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(name, device="cpu")
    return Direct(
        lambda texts, batch: list(model.encode(texts, batch_size=batch)),  # it sorts by length
        lambda texts: sum(map(len, model.tokenizer(texts)["input_ids"])),
    )


def _generator(name: str) -> Direct:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    greedy = {"do_sample": False, "min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}

    def answers(texts: list[str], batch: int) -> list[str]:
        waiting, found = sorted(texts, key=len), {}
        while waiting:
            prompts, waiting = waiting[:batch], waiting[batch:]
            inputs = tokenizer(prompts, padding=True, return_tensors="pt")
            for prompt, ids in zip(prompts, model.generate(**inputs, **greedy), strict=True):
                found[prompt] = tokenizer.decode(ids[-NEW_TOKENS:], skip_special_tokens=True)
        return [found[text] for text in texts]

    return Direct(answers, lambda texts: NEW_TOKENS * len(texts))


def _check_vectors(got: Sequence[Any], expected: Sequence[Any]) -> None:
    np.testing.assert_allclose(got, expected, atol=1e-3)


def _check_texts(got: Sequence[str], expected: Sequence[str]) -> None:
    """One in eight may differ, since another order of sums can turn a near tie between tokens."""
    wrong = [pair for pair in zip(got, expected, strict=True) if pair[0] != pair[1]]
    if len(wrong) > len(expected) // 8:
        raise AssertionError(f"{len(wrong)} of {len(expected)} texts differ, such as {wrong[0]}")


EMBED = Task(
    name="embed",
    label="MiniLM",
    model="sentence-transformers/all-MiniLM-L6-v2",
    callers=32,
    requests=320,
    batch=16,  # larger batches pad more, and are slower on a CPU
    texts=_passages,
    load_direct=_embedder,
    check=_check_vectors,
)
GENERATE = Task(
    name="generate",
    label="SmolLM2",
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    callers=8,
    requests=16,
    batch=8,
    texts=_prompts,
    load_direct=_generator,
    check=_check_texts,
)
