"""Puts text models in a repository, and calls them."""

import json
from typing import NamedTuple

import numpy as np

from tests.support import wire
from tests.support.clients import Stream
from tests.support.models import parameter

TEXTS = [
    "A cat sleeps.",
    "",
    "  Spaces around, and CAPITALS  ",
    "猫が眠っている。Кошка спит 😴",
    "It holds <pad> and </s> as text.",
    "many words " * 2000,
    "a",
]


def add(repository, name, config="", **settings):
    """The folder for the model's files. All share a worker, so transformers is imported once."""
    folder = repository.path / name / "1"
    folder.mkdir(parents=True)
    lines = [parameter(f"inferlane.{key}", value) for key, value in settings.items()]
    lines += [config, parameter("inferlane.worker_group", "text")]
    (folder.parent / "config.pbtxt").write_text('backend: "transformers"\n' + "".join(lines))
    return folder


def column(texts):
    return np.array([[text.encode()] for text in texts], object)


def prompt_inputs(prompt, sampling, **flags):
    texts = {"text_input": prompt, "sampling_parameters": json.dumps(sampling)}
    inputs = {name: np.array([text.encode()], object) for name, text in texts.items()}
    return inputs | {name: np.array([value]) for name, value in flags.items()}


class Answer(NamedTuple):
    pieces: list[str]
    summary: dict

    @property
    def text(self):
        return "".join(self.pieces)


def receive_answers(stream, count):
    """By request id, in the order in which they end."""
    pieces, answers = {}, {}
    while len(answers) < count:
        result = stream.receive()
        response = result.get_response()
        pieces.setdefault(response.id, []).append(result.as_numpy("text_output")[0].decode())
        if (summary := wire.parameters(response))["triton_final_response"]:
            answers[response.id] = Answer(pieces[response.id], summary)
    return answers


def generate_all(server, model, requests, **flags):
    """Sends every (prompt, sampling parameters) at once, and returns their answers."""
    with Stream(server.client()) as stream:
        for number, (prompt, sampling) in enumerate(requests):
            stream.send(model, prompt_inputs(prompt, sampling, **flags), request_id=str(number))
        answers = receive_answers(stream, len(requests))
    return [answers[str(number)] for number in range(len(requests))]


def generate(server, model, prompt, sampling, **flags):
    return generate_all(server, model, [(prompt, sampling)], **flags)[0]


class Library:
    """The same model under transformers' own `generate`."""

    def __init__(self, name):
        import transformers

        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")

    def tokens(self, prompt, count, **options):
        ids = self.tokenizer(prompt or self.tokenizer.bos_token, return_tensors="pt").input_ids
        made = self.model.generate(
            ids, attention_mask=ids * 0 + 1, do_sample=False, max_new_tokens=count, **options
        )
        return made[0, ids.shape[1] :].tolist()

    def text(self, prompt, count, **options):
        return self.tokenizer.decode(
            self.tokens(prompt, count, **options), skip_special_tokens=True
        )
